"""Which files to read, in what format, and their bytes as valid UTF-8."""

import codecs
import lzma
import mimetypes
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from tallylm import progress, store
from tallylm.errors import InputError, OptionError
from tallylm.files import replacing
from tallylm.text.lines import count_newlines

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

STANDARD_INPUT = Path("-")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
FORMATS = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
CHUNK_BYTES = 1 << 19
MAX_RECORD_BYTES = 1 << 30

_HEAD_BYTES = 1 << 13
_BROKEN_ARCHIVE = (EOFError, OSError, lzma.LZMAError, zlib.error, ZstdError)
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ARPA_HEADER = re.compile(rb"^(\xef\xbb\xbf)?\\data\\[ \t\r]*\n\s*ngram\s+1\s*=\s*\d", re.MULTILINE)
_JSON_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\n]*\S")
_CONTROL = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b\b"))


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    relative: Path  # its place in an output folder
    copy: Path | None = None  # where a stream that must be read twice was saved
    base: Path = field(default_factory=Path.cwd)  # a cluster's workers start elsewhere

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
        return stream.read(_HEAD_BYTES)


def find_sources(
    path: Path, include: Sequence[str], forced_format: str | None, encoding: str
) -> list[Source]:
    """The file itself, or the text files under a folder in sorted order."""

    def source(file: Path, relative: Path) -> Source:
        return Source(file, forced_format or format_of(file) or "text", relative)

    if path == STANDARD_INPUT or not path.is_dir():
        if path != STANDARD_INPUT and not path.exists():
            raise InputError(f"there is no file {path}")
        return [source(path, Path(path.name))]
    found, skipped = [], Counter[str]()
    for file in _walk(path, skipped):
        relative = file.relative_to(path)
        names = (relative.as_posix().lower(), file.name.lower())
        if include and not any(fnmatch(name, glob.lower()) for glob in include for name in names):
            continue
        if reason := _reason_to_skip(file, encoding):
            skipped[reason] += 1
        else:
            found.append(source(file, relative))
    if skipped:
        reasons = ", ".join(f"{count} {reason}" for reason, count in sorted(skipped.items()))
        progress.notice(f"Skipped {skipped.total()} in {path}: {reasons}.")
    if not found:
        raise InputError(f"{path} holds no text files" + " that match --include" * bool(include))
    return found


def _walk(folder: Path, skipped: Counter[str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # a link back up the tree
        return
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            skipped["hidden"] += 1
        elif entry.is_dir():
            yield from _walk(entry, skipped, (*above, folder.resolve()))
        else:
            yield entry


def _reason_to_skip(file: Path, encoding: str) -> str | None:
    if not file.is_file():
        return "not text"
    head = head_of(file)
    if is_model(head):
        return "model"
    if without_compression(file).suffix.lower() == ".json" and not _JSON_LINE.match(head):
        return "JSON that is not JSON Lines"
    if format_of(file) or head.startswith(_WIDE_MARKS) or "\n".encode(encoding).count(0):
        return None
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
        suspect = False
    except UnicodeDecodeError:
        suspect = True
    controls = len(head) - len(head.translate(None, _CONTROL))
    media = mimetypes.guess_type(file.name)[0] or ""
    known = media.startswith(("image/", "audio/", "video/", "font/"))
    binary = (
        controls > len(head) / 10 or bytes(16) in head or (suspect and (known or b"\0" in head))
    )
    return "not text" if binary or head.startswith(b"%PDF-") or media == "image/svg+xml" else None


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


@contextmanager
def write_bytes(path: Path) -> Iterator[BinaryIO]:
    """A file that appears only when whole, compressed as its suffix says."""
    with replacing(path) as file:
        if path.suffix.lower() not in COMPRESSIONS:
            yield file
            return
        # xopen closes what it is given, so it gets a second handle.
        with (
            open(file.fileno(), "wb", closefd=False) as handle,
            xopen(handle, "wb", threads=0, format=path.suffix.lower()[1:]) as stream,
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


def read_chunks(source: Source, encoding: str, keep_mark: bool = False) -> Iterator[bytes]:
    """The file in UTF-8, in chunks that end at line ends. Even an empty file gives one."""
    decoder = codecs.getincrementaldecoder(encoding)()
    held: list[bytes] = []
    lines = unended = 0
    with open_bytes(source.file, not (source.base / source.path).is_file(), source.name) as stream:
        block = stream.read(CHUNK_BYTES)
        if is_model(block[:_HEAD_BYTES]):
            raise InputError(f"{source.name} is a model file, not text")
        if (
            len(block) > 16
            and block[:_HEAD_BYTES].count(0) > len(block[:_HEAD_BYTES]) / 3
            and encoding == "utf-8"
        ):
            raise _undecodable(source, encoding, UnicodeError(), 0)  # UTF-16 with no mark
        if not block:
            yield block
        first, by_returns = True, False
        while block:
            following = stream.read(CHUNK_BYTES)
            try:
                text = decoder.decode(block, final=not following)
            except UnicodeError as error:
                raise _undecodable(source, encoding, error, lines) from None
            data = (text.removeprefix("\ufeff") if first and not keep_mark else text).encode()
            by_returns |= first and b"\n" not in data and b"\r" in data[:-1]  # as old Macs save
            data = data.replace(b"\r", b"\n") if by_returns else data
            unended += data.find(b"\n") + 1 or len(data)
            check_record_size(unended, source, lines + 1, "line")
            lines += count_newlines(data)
            cut = data.rfind(b"\n") + 1 if following else len(data)
            if cut or not following:
                yield b"".join([*held, data[:cut]])
                held, unended = [], len(data) - cut
            held.append(data[cut:])
            block, first = following, False


def _undecodable(source: Source, encoding: str, error: UnicodeError, lines: int) -> InputError:
    if isinstance(error, UnicodeDecodeError):
        lines += error.object[: error.start].count(b"\n")
    return InputError(
        f"{source.name}, line {lines + 1}: the bytes are not {encoding}; "
        "name the file's encoding with --encoding"
    )
