"""Typed options: frozen dataclasses whose fields carry their default, help and range.

The command line, the Python signatures and the reference are all made from these classes.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class UnigramOptions(Options):
    ...     added: Annotated[float, Help("What is added to each count.", least=0)] = 1.0
    >>> UnigramOptions.of(added=0.5)
    UnigramOptions(added=0.5)
"""

import json
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Self, Union, get_args, get_origin

from tallylm._base.errors import OptionError, require

_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Mapping: "a dictionary",
    list: "a list",
}


class Help(NamedTuple):
    """What an option does and which numbers it takes. It goes in the field's `Annotated`."""

    text: str
    metavar: str | None = None  # the value's name in `--help`; by default from its type
    least: float | None = None
    most: float | None = None
    default: str | None = None  # in words, where the default is None
    flag: str | None = None  # if it is not the field's name; "" if only `--set` reaches it


class Option(NamedTuple):
    """A field of an `Options` class."""

    name: str
    type: Any
    default: Any  # `MISSING` if it is required
    help: Help
    is_keyword_only: bool

    @property
    def flag(self) -> str:
        """`--top-k` for `top_k`, or "" if it has none."""
        return "--" + self.name.replace("_", "-") if self.help.flag is None else self.help.flag

    def check(self, value: Any) -> None:
        """Raise `OptionError` for a value of the wrong type, or a number out of range."""
        name, least, most = self.flag or self.name, self.help.least, self.help.most
        if not _has_type(value, self.type):
            raise OptionError(f"{name} takes {_type_in_words(self.type)}, not {_shown(value)}")
        if least is None or not isinstance(value, Real):
            return
        if most is not None:
            require(least <= float(value) <= most, f"{name} must be from {least:,} to {most:,}")
        elif not least <= float(value) < math.inf:
            raise OptionError(f"{name} must be {f'at least {least}' if least else '0 or more'}")


@dataclass(frozen=True)
class Options:
    """The base of the options of a model kind or a command.

    Making one checks each field's type and range. Override `check` for any other rule.
    """

    def __post_init__(self) -> None:
        values = vars(self)
        for name, option in options_of(type(self)).items():
            if values[name] is not option.default:
                option.check(values[name])
        self.check()

    def check(self) -> None:
        """Raise `OptionError` if the values do not suit each other."""

    @classmethod
    def of(cls, /, **keywords: Any) -> Self:
        """Like calling the class, but an unknown keyword is an `OptionError`.

        A class that has a `settings` field gathers unknown keywords there instead.
        """
        known = options_of(cls)
        if others := {name: keywords.pop(name) for name in list(keywords) if name not in known}:
            require("settings" in known, f"there is no option {min(others)!r}")
            keywords["settings"] = {**(keywords.get("settings") or {}), **others}
        return cls(**keywords)


@cache
def options_of(cls: type) -> dict[str, Option]:
    """The fields of an `Options` class, by name."""
    options = {}
    for field in fields(cls):
        annotated = get_origin(field.type) is Annotated
        annotation, about = get_args(field.type) if annotated else (field.type, Help(""))
        is_keyword_only = field.kw_only is not MISSING and field.kw_only
        options[field.name] = Option(field.name, annotation, field.default, about, is_keyword_only)
    return options


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union but None, or else the type itself."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return tuple(member for member in members if member is not NoneType)


def _has_type(value: Any, annotation: Any) -> bool:
    """NumPy's numbers and arrays count as Python's. A type that is named in quotes takes all."""
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in get_args(annotation))
    if origin is Literal:
        return isinstance(value, str) and value in get_args(annotation)
    if origin in (Sequence, Collection):
        listed = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
        return listed and all(_has_type(item, get_args(annotation)[0]) for item in value)
    if origin is bool:
        return type(value).__name__ == "bool"  # NumPy's has the same name
    if origin in (int, float):
        return isinstance(value, Integral if origin is int else Real) and type(value) is not bool
    return origin is Any or not isinstance(origin, type) or isinstance(value, origin)


def _type_in_words(annotation: Any) -> str:
    words: list[str] = []
    for member in alternatives(annotation):
        origin = get_origin(member) or member
        if origin is Literal:
            words += get_args(member)
        elif origin in (Sequence, Collection):
            item = _type_in_words(get_args(member)[0])
            words.append("a list of " + ("them" if item in words else f"{item[2:]}s"))
        else:
            words.append(_TYPE_NAMES.get(origin) or f"a {origin.__name__}")
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"this {type(value).__name__}"


def setting_of(pair: str) -> tuple[str, Any]:
    """`NAME=VALUE`, where a value that is neither JSON nor numbers like `0,0,1` is a string."""
    name, _, value = pair.partition("=")
    value = f"[{value}]" if re.fullmatch(r"\d+(,\d+)+", value) else value
    try:
        return name.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return name.replace("-", "_"), value
