"""Finding fields in records, whatever format they came in."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

CHOOSING = "choose one with --field, or narrow a folder with --include"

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
    if not isinstance(value, _LISTS):
        if value is None:
            return None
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


def encode_text(text: str) -> bytes:
    """UTF-8, with U+FFFD for half of a surrogate pair, which is what cutting an emoji leaves."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _present(names: Iterable[str]) -> str:
    return "fields present: " + (", ".join(repr(name[:40]) for name in list(names)[:20]) or "none")
