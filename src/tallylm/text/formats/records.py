"""What readers are told and what they give: batches of records, and the fields in them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError, OptionError, require
from tallylm.text.documents import Texts, normalised, without_line_ends
from tallylm.text.formats.sources import (
    BUILT_IN_FORMATS,
    Source,
    plug_in_format,
    undecodable,
)

DOCS = ("file", "line", "paragraph")
CHOOSING = "choose one with --field, or narrow a folder with --include"

_LINE_BREAK = re.compile(rb"[\r\n]\s*")
_LISTS = (list, tuple, np.ndarray)
_POSITION = re.compile(r"-?[0-9]{1,18}")


class RecordError(Exception):
    """Why one record cannot be used."""


class _Gathered(list[Any]):
    """A value from each item of a list, such as each message's content."""


def match_name(names: Iterable[str], field: str) -> str | None:
    """The name itself, or the only one that differs from it in letter case or padding."""
    alike = [name for name in names if name.strip().lower() == field.strip().lower()]
    return field if field in alike else alike[0] if len(alike) == 1 else None


def missing_field(names: Iterable[str], field: str) -> RecordError:
    return RecordError(f"no field {field!r} ({_present(names)})")


def outer_field(names: Collection[str], field: str) -> tuple[str, str | None]:
    """The name that a field begins with, and what follows its dot."""
    if (name := match_name(names, field)) is not None:
        return name, None
    outer, _, inner = field.partition(".")
    if (name := match_name(names, outer)) is None:
        raise missing_field(names, field)
    return name, inner


def find_field(record: Mapping[str, Any], field: str) -> Any:
    """The value of a field. Dots in its name reach into nested records and lists."""
    if field in record:
        return record[field]
    name, inner = outer_field(record, field)
    value = record[name]
    if inner is not None and not (isinstance(value, (Mapping, *_LISTS)) or value is None):
        raise missing_field(record, field)
    return value if inner is None else _reach(value, inner)


def _reach(value: Any, field: str) -> Any:
    """In a list, a number picks one item, and `*` or a name takes from all that have it."""
    if isinstance(value, Mapping):
        return find_field(value, field)
    if value is None:
        return None
    if not isinstance(value, _LISTS):
        raise missing_field((), field)
    outer, _, inner = field.partition(".")
    if _POSITION.fullmatch(outer):
        if not -len(value) <= int(outer) < len(value):
            raise RecordError(f"no item {outer} in a list of {len(value)}")
        return _reach(value[int(outer)], inner) if inner else value[int(outer)]
    field = inner if outer == "*" else field
    gathered, errors = _Gathered(), []
    for item in value:
        try:
            gathered.append(_reach(item, field) if field else item)
        except RecordError as error:
            errors.append(error)
    if errors and not gathered:
        raise errors[0]
    return gathered


def text_field(record: Mapping[str, Any], field: str, null_is_blank: bool = False) -> str:
    """The text of a field. Several texts, as in a chat, are joined as lines."""
    value = find_field(record, field)
    if isinstance(value, str):
        return value
    if null_is_blank and is_null(value):
        return ""
    if isinstance(value, bytes):
        return _decoded(value, field)
    if isinstance(value, _LISTS) and (parts := _texts_in(value, field)) is not None:
        are_words = len(parts) > 1 and all(len(part.split(None, 1)) < 2 for part in parts)
        if are_words and not isinstance(value, _Gathered):
            raise RecordError(
                f"field {field!r} holds a list of tokens, not text; join them with spaces, "
                f"or give --field '{field}.*' to read each as a line"
            )
        return "\n".join(parts)
    shown, advice = json.dumps(value, default=str)[:40], _present(record)
    first = value[0] if isinstance(value, _LISTS) and len(value) else None
    if isinstance(first, Mapping) and first:
        advice = f"try --field {field}.{'content' if 'content' in first else [*first][-1]}"
    raise RecordError(f"field {field!r} holds {shown}, not text ({advice})")


def _texts_in(values: Iterable[Any], field: str) -> list[str] | None:
    """None if any is not text. A chat's tool calls and images have none, and are passed over."""
    texts = []
    for value in values:
        if isinstance(value, Mapping) and "type" in value and "content" not in value:
            value = value.get("text")
        if isinstance(value, str | bytes):
            texts.append(value if isinstance(value, str) else _decoded(value, field))
        elif isinstance(value, _LISTS) and (inner := _texts_in(value, field)) is not None:
            texts += inner
        elif value is not None:
            return None
    return texts


def _decoded(data: bytes, field: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise RecordError(f"field {field!r} holds bytes that are not UTF-8") from None


def is_null(value: Any) -> bool:
    """None, NaN, or pandas' own marks of a missing value."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def plain_value(value: Any) -> Any:
    """As Python has it. A whole number loses the point that pandas adds in a column with gaps."""
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def encode_text(text: str) -> bytes:
    """UTF-8, with U+FFFD for half of a surrogate pair, which is what cutting an emoji leaves."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _present(names: Iterable[str]) -> str:
    return "fields present: " + (", ".join(repr(name[:40]) for name in list(names)[:20]) or "none")


@dataclass(frozen=True)
class BadRecord:
    source: Source
    line: int
    reason: str
    raw: bytes


def _refuse(record: BadRecord) -> None:
    raise InputError(
        f"{record.source.name}, line {record.line}: {record.reason}; "
        "--rejects FILE sets such records aside"
    )


def _ignore(record: BadRecord) -> None:
    """For a pass whose bad records are listed by another."""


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
    on_bad_record: Callable[[BadRecord], None] = _refuse
    follow_links: bool = False
    whole_files: bool = False  # a bad line costs its whole file, where that is the document
    string_bytes: int = 3 << 16  # in a batch of strings from Python
    keeps_line_ends: bool = False  # a string's last newline is text, and not its end marker
    quiet: bool = False  # another pass follows, and will say what is left out

    @property
    def sets_aside(self) -> bool:
        return self.on_bad_record is not _refuse

    def without_rejects(self) -> "Reading":
        """The same records are read or refused, and none is listed. This one can be pickled."""
        return replace(self, on_bad_record=_ignore if self.sets_aside else _refuse)

    def __post_init__(self) -> None:
        require(self.docs in DOCS, f"--docs takes {', '.join(DOCS)}, not {self.docs!r}")
        if self.format and self.format not in BUILT_IN_FORMATS:
            plug_in_format(self.format)
        try:
            "".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise OptionError(f"--encoding does not know {self.encoding!r}") from None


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
    preamble: Sequence[bytes] = ()  # records before these that are no documents, as in a WET file

    def fields(self) -> list[dict[str, Any]]:
        """Each record's fields. Plain text has `file`, `line` and `text`."""
        if self.records:
            return self.records()
        assert self.source
        assert self.lines is not None
        name = self.source.name
        numbered = zip(self.lines.tolist(), self.texts.strings(), strict=True)
        return [{"file": name, "line": line, "text": text} for line, text in numbered]

    def check_copyable(self) -> None:
        """Refuse to write rows whose values would change on the way."""
        if self.storage and self.storage.unwritable:
            raise InputError(self.storage.unwritable)

    def where(self, record: int) -> str:
        """A record's file and line, for a message."""
        assert self.source
        assert self.lines is not None
        return f"{self.source.name}, line {self.lines[record]}"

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


def parsed_batch(
    raw: Texts, lines: Array, source: Source, reading: Reading, parse: Callable[[bytes], Any]
) -> Batch:
    """The records that `parse` accepts and that have a text. Blank ones are no records."""
    kept, texts = [], []
    for index, data in enumerate(raw):
        try:
            if not data.isspace():
                record = parse(data)
                for field in reading.other_fields:
                    find_field(record, field)
                texts.append(encode_text(text_field(record, reading.field)))
                kept.append(index)
        except (RecordError, UnicodeDecodeError) as error:
            reason = str(error) if isinstance(error, RecordError) else undecodable(reading.encoding)
            reading.on_bad_record(BadRecord(source, int(lines[index]), reason, data))
    chosen = np.array(kept, np.int64)
    found = without_line_ends(normalised(Texts.of_bytes(texts)))
    records = partial(_parsed_again, parse, raw[chosen])
    return Batch(found, True, source, lines[chosen], raw[chosen], records=records)


def _parsed_again(parse: Callable[[bytes], Any], raw: Texts) -> list[dict[str, Any]]:
    return list(map(parse, raw))


def _selected(records: Callable[[], list[dict[str, Any]]], chosen: Array) -> list[dict[str, Any]]:
    return list(compress(records(), chosen))


def on_one_line(record: bytes) -> bytes:
    """A JSON string cannot hold a bare line break, so none of these is part of a value."""
    return _LINE_BREAK.sub(b" ", record.strip())
