"""What readers are told, and what they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tallylm.arrays import Array
from tallylm.errors import InputError, require
from tallylm.text.documents import Texts
from tallylm.text.sources import FORMATS, Source, check_encoding

DOCS = ("file", "line", "paragraph")


@dataclass(frozen=True)
class BadRecord:
    source: Source
    line: int
    reason: str
    raw: bytes


def refuse(record: BadRecord) -> None:
    raise InputError(
        f"{record.source.name}, line {record.line}: {record.reason}; "
        "--rejects FILE sets such records aside"
    )


@dataclass(frozen=True)
class Reading:
    """How to read inputs."""

    docs: str
    field: str = "text"
    encoding: str = "utf-8"
    include: Sequence[str] = ()
    format: str | None = None
    other_fields: Sequence[str] = ()  # a JSON record that lacks one is bad
    in_pieces: bool = False  # a long file may come as several batches
    on_bad_record: Callable[[BadRecord], None] = refuse

    def __post_init__(self) -> None:
        require(self.docs in DOCS, f"--docs takes {', '.join(DOCS)}, not {self.docs!r}")
        formats = [*dict.fromkeys(FORMATS.values()), "rawtsv"]
        require(
            self.format is None or self.format in formats,
            f"--format takes {', '.join(formats)}, not {self.format!r}",
        )
        check_encoding(self.encoding)


@dataclass(frozen=True)
class Header:
    """The top of a CSV or TSV file."""

    raw: bytes  # with any byte-order mark and title
    names: tuple[str, ...]
    separator: str


@dataclass(frozen=True)
class Batch:
    """Some documents in a row from one input."""

    texts: Texts
    closed: bool  # they are lines, paragraphs or records, which end in an end marker
    source: Source | None = None  # none for strings from Python
    lines: Array | None = None  # where each starts in its file
    raw: Texts | None = None  # each as the file has it, line end included
    one_line_each: bool = False
    records: Callable[[], list[dict[str, Any]]] | None = None  # the fields of each
    header: Header | None = None
    table: Any = None  # the rows of a Parquet file, as an Arrow record batch
    continues: bool = False  # its one text goes on from the batch before
