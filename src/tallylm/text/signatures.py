"""Telling from a file's first bytes that it is not the text that it was taken for."""

import codecs
import mimetypes
import re
from pathlib import Path

WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
WEB_ARCHIVE = "a web archive (WARC, WET or WAT)"

_EXPORT, _UNPACK = "save it as plain text or CSV", "unpack it first"
_CONVERT = "convert it to JSON Lines or Parquet"
# What each opens with, what it is, and what to do. None is a likely start for prose.
_SIGNATURES = [
    (rb"(?:\xef\xbb\xbf)?\s*WARC/\d+\.\d+\r?\n[\w-]+:", WEB_ARCHIVE, _CONVERT),
    (rb"PAR1[\0-\x08\x0e-\x1f]", "Parquet", "give --format parquet"),
    (rb"ARROW1\0\0|\xff{4}..\0\0", "Arrow", "give --format arrow"),
    (rb"PK(?:\x03\x04|\x05\x06)", "a ZIP archive", _UNPACK),
    (rb"\xd0\xcf\x11\xe0", "a Microsoft Office document", _EXPORT),
    (rb"%PDF-\d", "a PDF document", _EXPORT),
    (rb"\{\\rtf\d", "an RTF document", _EXPORT),
    (rb".{257}ustar[\0 ][0 ][0\0]", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "packed with LZ4", _UNPACK),
    (rb"\x1f\x8b\x08", "packed with gzip", "end its name in .gz"),
    (rb"BZh\d1AY&SY", "packed with bzip2", "end its name in .bz2"),
    (rb"\xfd7zXZ\0", "packed with xz", "end its name in .xz"),
    (rb"\x28\xb5\x2f\xfd", "packed with Zstandard", "end its name in .zst"),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\0", "a DuckDB database", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC[\0-\x08\x11]|ORC\n[\0-\x08]|ORC..\0", "an ORC file", _CONVERT),
    (rb"FEA1\0", "a Feather file of version 1", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"\x89PNG", "a PNG image", "give text"),
    (rb"\xff\xd8\xff", "a JPEG image", "give text"),
    (rb"GIF8[79]a.{0,9}[\0-\x08]", "a GIF image", "give text"),
    (rb"\x7fELF", "a compiled program", "give text"),
]
_SIGNATURE = re.compile(b"|".join(b"(%b)" % row[0] for row in _SIGNATURES), re.DOTALL)
_ZIPPED_DOCUMENTS = {
    suffix: name
    for name, suffixes in {
        "an Excel workbook": ".xlsx .xlsm .xlsb .xls",
        "a Word document": ".docx .doc",
        "a PowerPoint presentation": ".pptx .ppt",
        "an OpenDocument file": ".odt .ods .odp",
        "an iWork document": ".pages .numbers",
        "an EPUB book": ".epub",
    }.items()
    for suffix in suffixes.split()
}
_JSON_RECORD = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_CONTROL = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1b\b"))


def foreign_format(head: bytes, path: Path) -> tuple[str, str] | None:
    """What the file is and what to do with it, if it has a known format that is not text."""
    suffix = path.suffix.lower()
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) and suffix in _ZIPPED_DOCUMENTS:
        return f"{_ZIPPED_DOCUMENTS[suffix]} ({suffix})", _EXPORT
    if match := _SIGNATURE.match(head):
        assert match.lastindex
        return _SIGNATURES[match.lastindex - 1][1:]
    if not head.startswith(WIDE_MARKS) and not _opens_as_utf8(head):
        media = mimetypes.guess_type(path.name)[0] or ""
        if media.startswith(("image/", "audio/", "video/", "font/")) and _control_bytes(head):
            return f"a media file ({media})", "give text"
    return None


def is_binary(head: bytes) -> bool:
    if _control_bytes(head) > len(head) / 10 or bytes(16) in head:
        return True
    return b"\0" in head and not _opens_as_utf8(head)


def record_format(head: bytes, field: str) -> str | None:
    """The format that would read this as records, if it opens with one or with their header."""
    if _JSON_RECORD.match(head):
        return "jsonl"
    header = head.removeprefix(codecs.BOM_UTF8).partition(b"\n")[0].rstrip(b"\r").lower()
    for separator, form in ((b",", "csv"), (b";", "csv"), (b"\t", "tsv")):
        names = [name.strip(b'"') for name in header.split(separator)]
        is_header = len(names) > 1 and field.lower().encode(errors="replace") in names
        if is_header and all(re.fullmatch(rb"[\w.-]*", name) for name in names):
            return form
    return None


def _control_bytes(head: bytes) -> int:
    return len(head) - len(head.translate(None, _CONTROL))


def _opens_as_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True
