"""Text in Python's tables and arrays: pandas, Polars, Arrow, NumPy and `datasets`.

They are known by their methods, so that none of these libraries is imported for it.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Protocol, cast

import numpy as np

from tallylm.errors import InputError
from tallylm.text.records import RecordError, is_null, outer_field, text_field

_ROWS_AT_ONCE = 4096
_LISTING_METHODS = ("to_pylist", "to_list", "tolist")


class Table(Protocol):
    @property
    def columns(self) -> Any: ...


def is_table(value: Any) -> bool:
    return _column_names(value) is not None


def values_of(inputs: Any, field: str) -> Iterable[Any]:
    """The items of any input. A table gives the texts of its column, never its columns' names."""
    if isinstance(inputs, str | bytes | os.PathLike):
        return [inputs]
    if isinstance(inputs, Mapping):
        raise InputError(
            "texts must be strings, paths, records or a table, not a mapping; pass one of its "
            f"values ({', '.join(map(repr, list(inputs)[:5]))}), or put a record in a list"
        )
    if (names := _column_names(inputs)) is not None:
        return _texts_of(inputs, names, field)
    if not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise _not_text(inputs)
    return _items_of(inputs)


def as_text(item: Any, field: str) -> str:
    """A string, the field of a record, or a blank for a missing value."""
    if hasattr(item, "as_py"):
        item = item.as_py()
    if isinstance(item, str):
        return item
    if is_null(item):
        return ""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        try:
            return text_field(item, field, null_is_blank=True)
        except RecordError as error:
            raise InputError(f"a record cannot be read: {error}; choose with field=") from None
    if isinstance(item, list | tuple | np.ndarray) or hasattr(item, "to_list"):
        raise InputError(
            "each text must be one string, not a list of tokens; "
            'join each first: [" ".join(tokens) for tokens in texts]'
        )
    raise _not_text(item)


def _not_text(item: Any) -> InputError:
    kind = type(item).__name__
    return InputError(f"texts must be strings, paths, records or a table, not {kind}")


def _column_names(table: Any) -> list[Any] | None:
    kind = type(table)  # a pandas Series has its labels as attributes, but its type has not
    if hasattr(kind, "collect_schema"):
        return list(table.collect_schema().names())
    if hasattr(kind, "column_names"):
        return None if table.column_names is None else list(table.column_names)
    if hasattr(kind, "columns"):
        return list(table.columns)
    if hasattr(kind, "to_batches"):
        return list(table.schema.names)
    names = table.dtype.names if isinstance(table, np.ndarray) else None
    return list(names) if names else None


def _texts_of(table: Any, names: list[Any], field: str) -> Iterator[str]:
    labels = list(map(str, names))
    try:
        label, inner = outer_field(labels, str(field))
    except RecordError as error:
        raise InputError(f"the table has {error}; choose one with field=") from None
    if labels.count(label) > 1:
        raise InputError(f"the table has several columns named {label!r}")
    for row, value in enumerate(_column(table, names[labels.index(label)])):
        try:
            if isinstance(value, str) and inner is None:
                yield value
            else:
                yield "" if is_null(value) else text_field({label: value}, str(field), True)
        except RecordError as error:
            raise InputError(f"row {row} of the table: {error}") from None


def _column(table: Any, name: Any) -> Iterable[Any]:
    kind = type(table)
    if hasattr(kind, "collect_schema"):  # Polars, which may be lazy
        return _items_of(table.lazy().select(name).collect()[name])
    if hasattr(kind, "with_format"):  # `datasets`, which would decode every column of a row
        parts = table.select_columns([name]).with_format("arrow").iter(_ROWS_AT_ONCE)
    elif hasattr(kind, "to_batches"):
        parts = table.to_batches()
    elif hasattr(kind, "__getitem__") and isinstance(column := table[name], Iterable):
        return _items_of(column)
    else:
        raise InputError(f"cannot read a {kind.__name__}; convert it to a pandas or Arrow table")
    return chain.from_iterable(_items_of(part[name]) for part in parts)


def _items_of(values: Any) -> Iterable[Any]:
    """Arrays become Python values a slice at a time, which is far faster than one by one."""
    method = next((name for name in _LISTING_METHODS if hasattr(type(values), name)), None)
    if method is None:
        return cast(Iterable[Any], values)
    by_position = values.iloc if hasattr(type(values), "iloc") else values
    starts = range(0, len(values), _ROWS_AT_ONCE)
    parts = (by_position[start : start + _ROWS_AT_ONCE] for start in starts)
    return chain.from_iterable(getattr(part, method)() for part in parts)
