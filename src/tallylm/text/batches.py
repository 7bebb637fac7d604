"""What readers are told, and what they give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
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
    follow_links: bool = False
    whole_files: bool = False  # a bad line costs its whole file, where that is the document
    quiet: bool = False  # another pass follows, and will say what is left out

    @property
    def sets_aside(self) -> bool:
        return self.on_bad_record is not refuse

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
    is_spaced: bool = False  # a space follows each separator, and is no part of the cell


@dataclass(frozen=True)
class Storage:
    """How a Parquet or Arrow file holds its rows, so that they can be written alike."""

    schema: Any  # with any views, which the batches have as plain strings
    is_stream: bool = False  # Arrow's streaming format, which `datasets` uses
    int96: bool = False  # all its timestamps have Spark's type
    unwritable: str = ""  # why its values could not be copied exactly

    def check_writable(self) -> None:
        if self.unwritable:
            raise InputError(self.unwritable)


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
    table: Any = None  # the rows of a Parquet or Arrow file, as an Arrow record batch
    continues: bool = False  # its one text goes on from the batch before
    in_array: bool = False  # they are elements of a JSON array, and `raw` has no line ends
    storage: Storage | None = None

    def select(self, chosen: Array) -> "Batch":
        """The documents under a mask. No byte of the others stays among their texts."""
        return replace(
            self,
            texts=Texts.of_bytes(list(self.texts[chosen])),
            lines=None if self.lines is None else self.lines[chosen],
            raw=None if self.raw is None else self.raw[chosen],
            records=self.records and partial(_selected, self.records, chosen),
            table=None if self.table is None else self.table.filter(chosen),
        )


def _selected(records: Callable[[], list[dict[str, Any]]], chosen: Array) -> list[dict[str, Any]]:
    return list(compress(records(), chosen))
