"""Typed options: frozen dataclasses that hold each option's type, default, range and help.

The command line, the Python signatures and the reference are all made from these classes.
"""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields
from inspect import Parameter, Signature, cleandoc, get_annotations
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeAlias,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
)

from tallylm._base.errors import OptionError, require

P = ParamSpec("P")
T = TypeVar("T")
_Decorator: TypeAlias = "Callable[[Callable[..., T]], Callable[P, T]]"
_MethodDecorator: TypeAlias = "Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]"

_HELP_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Mapping: "a dictionary",
    list: "a list",
    Any: "a value",
}
_fields_by_class: dict[type, dict[str, "Option"]] = {}


class Range(NamedTuple):
    """The numbers that an option takes, as in `order: Annotated[int, Range(1, 64)] = 5`."""

    least: float | None = None
    most: float | None = None


class Setting(Range):
    """A `Range` for an option with no flag, which the command line sets as `NAME=VALUE`."""


class Option(NamedTuple):
    """A field of an `Options` class."""

    name: str
    type: Any
    default: Any  # `MISSING` if it is required
    range: Range
    is_keyword_only: bool

    @property
    def flag(self) -> str | None:
        """`--top-k` for `top_k`."""
        return None if isinstance(self.range, Setting) else "--" + self.name.replace("_", "-")

    @property
    def none_is_default(self) -> bool:
        """Whether None stands for the default, as it does unless it is a value of its own."""
        return self.default is None or not (self.default is MISSING or _has_type(None, self.type))

    @property
    def parameter(self) -> Parameter:
        kind = Parameter.KEYWORD_ONLY if self.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD
        default = Parameter.empty if self.default is MISSING else self.default
        return Parameter(self.name, kind, default=default, annotation=self.type)

    def check(self, value: Any) -> None:
        """Raise `OptionError` for a value of the wrong type, or a number out of range."""
        name, (least, most) = self.flag or self.name, self.range
        if not _has_type(value, self.type):
            raise OptionError(f"{name} takes {_type_in_words(self.type)}, not {_shown(value)}")
        if not isinstance(value, Real):
            return
        if least is None:
            require(most is None or float(value) <= most, f"{name} must be at most {most}")
        elif most is not None:
            require(least <= float(value) <= most, f"{name} must be from {least:,} to {most:,}")
        elif not least <= float(value) < math.inf:
            raise OptionError(f"{name} must be {f'at least {least}' if least else '0 or more'}")


class _OptionsType(type):
    def __call__(cls: type[T], /, *args: Any, **keywords: Any) -> T:
        """Gather unknown keywords in `settings`, or refuse them if there is no such field."""
        known, passed_on = options_of(cls), cast(Any, cls).passed_on
        for name in keywords.keys() & known.keys():
            if keywords[name] is None and known[name].none_is_default:
                del keywords[name]
        if others := [name for name in keywords if name not in known or name in passed_on]:
            require("settings" in known, f"there is no option {min(others)!r}")
            known["settings"].check(settings := keywords.get("settings"))
            keywords["settings"] = {**(settings or {}), **{n: keywords.pop(n) for n in others}}
        return cast(T, type.__call__(cls, *args, **keywords))

    @property
    def __signature__(cls) -> Signature:
        """The fields, in the order of their help."""
        order = list(help_of(cls))
        parameters = [option.parameter for option in options_of(cls).values()]
        keywords = [each for each in parameters if each.kind is Parameter.KEYWORD_ONLY]
        keywords.sort(key=lambda each: [*order, each.name].index(each.name))
        return Signature([*(each for each in parameters if each not in keywords), *keywords])


class Options(metaclass=_OptionsType):
    """The base of the options of a model kind or a command.

    A subclass is a frozen dataclass. Its docstring has each field's help under `Attributes:`.
    Making one checks each field's type and `Range`. Override `check` for any other rule.
    An unknown keyword is an `OptionError`, unless there is a field `settings` to gather it in.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True, kw_only=True)
        ... class UnigramOptions(Options):
        ...     added: Annotated[float, Range(0)] = 1.0
        >>> UnigramOptions(added=-1)
        Traceback (most recent call last):
        tallylm._base.errors.OptionError: added must be 0 or more
    """

    passed_on: ClassVar[Collection[str]] = ()
    """Fields that are shown here, but gathered in `settings` for another class to check."""

    def __post_init__(self) -> None:
        values = vars(self)
        for name, option in options_of(type(self)).items():
            if values[name] is not option.default:
                option.check(values[name])
        self.check()

    def check(self) -> None:
        """Raise `OptionError` if the values do not suit each other."""

    def values_of(self, base: type, **changes: Any) -> dict[str, Any]:
        """The values of the fields that another dataclass has, such as a base class."""
        return {name: getattr(self, name) for name in options_of(base)} | changes


def options_of(cls: Any) -> dict[str, Option]:
    """The fields of an `Options` class, by name."""
    if cls in _fields_by_class:
        return _fields_by_class[cls]
    options = {}
    unlimited = Range() if cls.__module__.startswith("tallylm.") else Setting()  # has no flags
    for field in fields(cls):
        kind, notes = _without_notes(_evaluated(field.type, cls, field.name))
        limits = next((note for note in notes if isinstance(note, Range)), unlimited)
        options[field.name] = Option(field.name, kind, field.default, limits, field.kw_only is True)
    return _fields_by_class.setdefault(cls, options)


def _evaluated(annotation: Any, cls: type, name: str) -> Any:
    """A field's type, even in quotes. One that only a type checker can see stays a string."""
    if isinstance(annotation, str):
        owner = next(base for base in cls.__mro__ if name in get_annotations(base))
        with suppress(NameError):
            return eval(annotation, vars(sys.modules[owner.__module__]))
    return annotation


def _without_notes(annotation: Any) -> tuple[Any, list[Any]]:
    """The type and the notes of `Annotated[T, ...]` or `Annotated[T, ...] | None`."""
    first, *others = alternatives(annotation) or [None]
    if others or get_origin(first) is not Annotated:
        return annotation, []
    kind, *notes = get_args(first)
    return kind if first is annotation else kind | None, notes


def help_of(cls: Any) -> dict[str, str]:
    """Each field's help. A class's docstring comes before its bases', and overrides them."""
    helps: dict[str, str] = {}
    for base in cls.__mro__:
        for name, text in _HELP_ENTRY.findall(
            cleandoc(base.__doc__ or "").partition("Attributes:")[2]
        ):
            helps.setdefault(name, " ".join(text.split()))
    return helps


def takes(cls: Callable[P, Options]) -> "_Decorator[T, P]":
    """Give `f(texts, **keywords)` the parameters of an `Options` class, and their help.

    Type checkers read them from this decorator. Jedi reads them from the function's first line,
    which is `options = cls(texts=texts, **keywords)`.
    """
    return lambda function: _documented(function, cls)


def method_takes(cls: Callable[P, Options]) -> "_MethodDecorator[T, P]":
    """`takes`, for a method."""
    first = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    return lambda method: _documented(method, cls, first)


def _documented(function: T, cls: Any, *first: Parameter) -> T:
    """Set the function's signature, and put an `Args:` section before its docstring's examples."""
    parameters, helps = cls.__signature__.parameters, help_of(cls)
    returned = function.__annotations__["return"]
    signature = Signature([*first, *parameters.values()], return_annotation=returned)
    vars(function)["__signature__"] = signature
    section = "".join(f"    {name}: {helps[name]}\n" for name in parameters if name in helps)
    text = cleandoc(function.__doc__ or "")
    function.__doc__ = text.replace("Examples:", f"Args:\n{section}\nExamples:")
    return function


@contextmanager
def refusing_unknown(keywords: Collection[str], owner: str) -> Iterator[None]:
    """For a call of a plain function: turn an unknown keyword into an `OptionError`."""
    try:
        yield
    except TypeError as error:
        refuse_unknown(
            [n for n in keywords if f"unexpected keyword argument {n!r}" in str(error)], owner
        )
        raise


def refuse_unknown(names: Collection[str], owner: str) -> None:
    """Raise `OptionError` if there are any of these unknown options."""
    require(not names, f"--{min(names, default='').replace('_', '-')} is not an option of {owner}")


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
        return isinstance(value, str | int) and value in get_args(annotation)
    if origin in (Sequence, Collection):
        listed = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
        return listed and all(_has_type(item, _item_type(annotation)) for item in value)
    if origin is bool:
        return type(value).__name__ == "bool"  # NumPy's has the same name
    if origin in (int, float):
        return type(value) is not bool and isinstance(value, Integral if origin is int else Real)
    return origin is Any or not isinstance(origin, type) or isinstance(value, origin)


def _item_type(annotation: Any) -> Any:
    return (*get_args(annotation), Any)[0]


def _type_in_words(annotation: Any) -> str:
    words: list[str] = []
    for member in alternatives(annotation):
        origin = get_origin(member) or member
        if origin is Literal:
            words += map(str, get_args(member))
        elif origin in (Sequence, Collection):
            item = _type_in_words(_item_type(member))
            words.append("a list of " + ("them" if item in words else f"{item[2:]}s"))
        else:
            words.append(_TYPE_NAMES.get(origin) or f"a {origin.__name__}")
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"this {type(value).__name__}"


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, which leaves the rest to their defaults."""
    unset = [n for n, v in options.items() if v is None or (isinstance(v, tuple) and not v)]
    return {name: value for name, value in options.items() if name not in unset}


def setting_of(pair: str) -> tuple[str, Any]:
    """`NAME=VALUE`, where a value that is neither JSON nor numbers like `0,0,1` is a string."""
    name, _, value = pair.partition("=")
    value = f"[{value}]" if re.fullmatch(r"\d+(,\d+)+", value) else value
    try:
        return name.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return name.replace("-", "_"), value
