"""Finding fields in records, whatever format they came in."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

CHOOSING = "choose one with --field, or narrow a folder with --include"


class RecordError(Exception):
    """Why one record cannot be used."""


def match_name(names: Iterable[str], field: str) -> str | None:
    """The name itself, or the only one that differs from it in letter case or padding."""
    alike = [name for name in names if name.strip().lower() == field.strip().lower()]
    return field if field in alike else alike[0] if len(alike) == 1 else None


def missing_field(names: Iterable[str], field: str) -> RecordError:
    return RecordError(f"no field {field!r} ({_present(names)})")


def find_field(record: Mapping[str, Any], field: str) -> Any:
    """The value of a field. Dots in its name reach into nested records."""
    name = field if field in record else match_name(record, field)
    if name is not None:
        return record[name]
    outer, _, inner = field.partition(".")
    name = match_name(record, outer)
    if name is not None and isinstance(record[name], Mapping):
        return find_field(record[name], inner)
    raise missing_field(record, field)


def text_field(record: Mapping[str, Any], field: str) -> bytes:
    text = find_field(record, field)
    if not isinstance(text, str):
        shown = json.dumps(text, default=str)[:40]
        raise RecordError(f"field {field!r} holds {shown}, not text ({_present(record)})")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise RecordError(f"field {field!r} holds half of a surrogate pair") from None


def _present(names: Iterable[str]) -> str:
    return "fields present: " + (", ".join(repr(name[:40]) for name in list(names)[:20]) or "none")
