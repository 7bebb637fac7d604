"""Input files: their formats, their compression, and their bytes as UTF-8."""

import codecs
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

from xopen import xopen

from tallylm import store
from tallylm.errors import InputError, OptionError
from tallylm.files import replacing
from tallylm.text.lines import count_newlines
from tallylm.text.signatures import WIDE_MARKS, foreign_format

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

STANDARD_INPUT = Path("-")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
FORMATS = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
}
COLUMNAR = ("parquet", "arrow")
HEAD_BYTES = 1 << 13
CHUNK_BYTES = 1 << 19
MAX_RECORD_BYTES = 1 << 30

_BROKEN_ARCHIVE = (EOFError, OSError, lzma.LZMAError, zlib.error, ZstdError)
_ARPA_HEADER = re.compile(rb"^(\xef\xbb\xbf)?\\data\\[ \t\r]*\n\s*ngram\s+1\s*=\s*\d", re.MULTILINE)

# Bytes that another encoding cannot decode become one that UTF-8 cannot either.
codecs.register_error(
    "tallylm.invalid", lambda error: ("\udcff", cast(UnicodeDecodeError, error).end)
)


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    relative: Path  # its place in an output folder
    copy: Path | None = None  # where a stream that must be read twice was saved
    base: Path = field(default_factory=Path.cwd)  # a cluster's workers start elsewhere
    format_is_named: bool = True  # by its suffix or by an option
    is_linked: bool = False  # a link in a folder led to it
    may_hold_secrets: bool = False  # it is in a folder, and was too large to search ahead

    @property
    def file(self) -> Path:
        """Where to read it."""
        return self.copy or (self.path if self.path == STANDARD_INPUT else self.base / self.path)

    @property
    def name(self) -> str:
        # A file name need not be valid Unicode, and this one goes into messages and output.
        return os.fsencode(self.path).decode(errors="replace")

    @property
    def is_shared(self) -> bool:
        """Whether another process would find the same bytes under its name."""
        return self.file.is_file() and self.file.parts[1:2] not in (("dev",), ("proc",))

    @property
    def is_plain_file(self) -> bool:
        return self.path.is_file() and self.path.suffix.lower() not in COMPRESSIONS


def format_of(path: Path) -> str | None:
    """The format that a name's suffix gives, under any compression."""
    return FORMATS.get(without_compression(path).suffix.lower())


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def head_of(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(HEAD_BYTES)


def is_model(head: bytes) -> bool:
    return (
        store.is_model_file(head)
        or head.startswith(store.KENLM_MAGIC)
        or bool(_ARPA_HEADER.search(head))
    )


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise InputError("standard input is closed")
    return sys.stdin.buffer


@contextmanager
def open_bytes(path: Path, copy_of_pipe: bool = False, name: str = "") -> Iterator[BinaryIO]:
    """The file or standard input, decompressed. Only a pipe's content can say that it is packed."""
    try:
        if path == STANDARD_INPUT:
            yield xopen(standard_input(), "rb", threads=0)
            return
        with path.open("rb") as file:
            packed = path.suffix.lower() in COMPRESSIONS or copy_of_pipe
            with xopen(file, "rb", threads=0) if packed else nullcontext(file) as stream:
                yield stream
    except _BROKEN_ARCHIVE as error:
        reason = getattr(error, "strerror", "") or error
        raise InputError(f"cannot read {name or path}: {reason}") from None


def open_source(source: Source) -> AbstractContextManager[BinaryIO]:
    return open_bytes(source.file, not (source.base / source.path).is_file(), source.name)


@contextmanager
def write_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file that appears only when whole, compressed as its suffix says."""
    with replacing(path) as file:
        if path.suffix.lower() not in COMPRESSIONS:
            yield file
            return
        compression = path.suffix.lower()[1:].replace("zstd", "zst")
        # xopen closes what it is given, so it gets a second handle.
        with (
            open(file.fileno(), "wb", closefd=False) as handle,
            xopen(handle, "wb", threads=0, format=compression) as stream,
        ):
            yield stream


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise OptionError(f"--encoding does not know {encoding!r}") from None


def check_record_size(size: int, source: Source, line: int, what: str) -> None:
    if size > MAX_RECORD_BYTES:
        limit = f"{MAX_RECORD_BYTES:,} bytes"
        raise InputError(f"{source.name}, line {line}: this {what} passes the limit of {limit}")


def refuse_foreign(source: Source, head: bytes) -> None:
    if is_model(head):
        raise InputError(f"{source.name} is a model file, not text")
    if foreign := foreign_format(head, without_compression(source.path)):
        raise InputError(f"{source.name} is {foreign[0]}, and cannot be read as text; {foreign[1]}")


def read_blocks(
    source: Source, encoding: str, keep_mark: bool = False, lenient: bool = False
) -> Iterator[bytes]:
    """The file in UTF-8, in blocks of whole characters.

    If `lenient`, undecodable bytes come through as invalid UTF-8, for the reader to set aside.
    """
    as_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    errors = "strict" if not lenient else "surrogateescape" if as_utf8 else "tallylm.invalid"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    lines = 0
    with open_source(source) as stream:
        block = stream.read(CHUNK_BYTES)
        head = block[:HEAD_BYTES]
        refuse_foreign(source, head)
        is_wide = head.startswith(WIDE_MARKS) or (len(head) > 16 and head.count(0) > len(head) / 3)
        if as_utf8 and is_wide:
            raise InputError(f"{source.name}, line 1: {undecodable(encoding)}")
        first, by_returns = True, False
        while block:
            following = stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(block, final=not following)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    lines += error.object[: error.start].count(b"\n")
                raise InputError(
                    f"{source.name}, line {lines + 1}: {undecodable(encoding)}"
                    + ", or set such records aside with --rejects FILE" * (not lenient)
                ) from None
            text = text.removeprefix("\ufeff") if first and not keep_mark else text
            data = text.encode(errors="surrogateescape")
            by_returns |= first and b"\n" not in data and b"\r" in data[:-1]  # as old Macs save
            data = data.replace(b"\r", b"\n") if by_returns else data
            yield data
            lines += count_newlines(data) if following else 0
            block, first = following, False


def read_chunks(
    source: Source, encoding: str, keep_mark: bool = False, lenient: bool = False
) -> Iterator[bytes]:
    return at_line_ends(read_blocks(source, encoding, keep_mark, lenient), source)


def at_line_ends(blocks: Iterator[bytes], source: Source) -> Iterator[bytes]:
    """The same bytes in chunks that end at line ends. Even an empty file gives one."""
    held: list[bytes] = []
    lines = unended = 0
    data = next(blocks, b"")
    for following in chain(blocks, [None]):
        unended += data.find(b"\n") + 1 or len(data)
        check_record_size(unended, source, lines + 1, "line")
        if following is None:
            yield b"".join([*held, data])
            return
        if cut := data.rfind(b"\n") + 1:
            yield b"".join([*held, data[:cut]])
            lines += count_newlines(data)
            held, unended = [], len(data) - cut
        held.append(data[cut:])
        data = following


def undecodable(encoding: str) -> str:
    return f"the bytes are not {encoding}; name the file's encoding with --encoding"


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
