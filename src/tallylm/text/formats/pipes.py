"""Reading a pipe as its lines arrive, in blocks that are as large as the writer's speed allows.

A thread does the reading, since only so can every system tell that a pipe has run dry.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from queue import Empty, Queue
from threading import Event, Thread

PAUSE = b""
"""The block that says: answer what you have, since the next may be long in coming."""

_READS_AHEAD = 32
_REST_OF_LINE_SECONDS = 0.02  # a writer that stops inside a line is buffering, and has more


def live_blocks(pipe: BufferedReader, size: int) -> Iterator[bytes]:
    """Blocks of about `size` bytes, or else what has come once that holds a line's end."""
    held = [pipe.read1(size)]  # this empties Python's buffer, which the thread goes past
    reads: Queue[bytes | OSError] = Queue(_READS_AHEAD)
    unwanted = Event()
    if held[0]:
        Thread(
            target=_pump, args=(os.dup(pipe.fileno()), size, reads, unwanted), daemon=True
        ).start()
    try:
        data = held[0]
        filled, has_line = len(held[0]), b"\n" in held[0]
        is_answered = True
        while data:
            if filled >= size:
                yield b"".join(held)
                held, filled, has_line, is_answered = [], 0, False, False
            try:
                read = reads.get(timeout=0 if data.endswith(b"\n") else _REST_OF_LINE_SECONDS)
            except Empty:
                if has_line:
                    yield b"".join(held)
                    held, filled, has_line, is_answered = [], 0, False, False
                if not is_answered:
                    yield PAUSE
                read, is_answered = reads.get(), True
            if isinstance(read, OSError):
                raise read
            held.append(data := read)
            filled, has_line = filled + len(data), has_line or b"\n" in data
        if filled:
            yield b"".join(held)
    finally:
        unwanted.set()
        with suppress(Empty):
            reads.get_nowait()  # the thread may be waiting for room


def _pump(descriptor: int, size: int, reads: "Queue[bytes | OSError]", unwanted: Event) -> None:
    """It holds none of Python's locks while it waits, so the process can end at any time."""
    try:
        while not unwanted.is_set():
            reads.put(data := os.read(descriptor, size))
            if not data:
                return
    except OSError as error:
        reads.put(error)
    finally:
        os.close(descriptor)
