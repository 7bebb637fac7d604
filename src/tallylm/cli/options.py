"""Arguments and options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

import tallylm
from tallylm._base.options import setting_of

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path, readable=False)


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


model = together(
    click.argument("model"),
    click.option("--tokens", metavar="T", help="For an ARPA file: how to cut text. [word]"),
)
device = click.option("--device", metavar="NAME", help="Networks: auto, cpu, cuda or mps. [auto]")
running = together(
    click.option("--loops", metavar="N", type=int, help="looped: how many loops. [as trained]"),
    device,
)
own_settings = click.option(
    "--set",
    "own",
    metavar="NAME=VALUE",
    type=setting_of,
    multiple=True,
    help="Any other setting of the model kind. Repeatable.",
)
vocabulary = together(
    click.option("--tokens", metavar="T", help="char, byte, char+byte, word, bpe:SIZE or hf:NAME."),
    click.option(
        "--vocab-from", metavar="FILE", type=PATH, help="Take the vocabulary from this text alone."
    ),
    click.option(
        "--vocab-size", metavar="N", type=int, help="Keep the N commonest words or characters."
    ),
)
gates = together(
    click.option("--profile", metavar="NAME", help="working, conservative or literal. [working]"),
    click.option(
        "--gates", metavar="A,B,...", help="Some of wri, wai, way, wdt, wtf, or none. [all]"
    ),
    click.option(
        "--gate",
        "gate_settings",
        metavar="NAME=VALUE",
        type=setting_of,
        multiple=True,
        help="Any other setting of the regulators. Repeatable.",
    ),
)
effort = click.option(
    "--effort",
    type=click.Choice(["fast", "default", "max"]),
    help="ram: speed or quality. [default]",
)
training = together(
    click.option("--preset", metavar="NAME", help="gpt, looped: a named design. [default]"),
    click.option("--steps", metavar="N", type=int, help="gpt, looped: train for N steps."),
    click.option("--seconds", metavar="X", type=float, help="gpt, looped: train for so long."),
    click.option("--loops", metavar="N", type=int, help="looped: the loops to train with. [4]"),
    device,
    own_settings,
)
files = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
reading = together(
    click.option("--docs", metavar="file|line|paragraph", help="What a document is in plain text."),
    click.option("--field", metavar="NAME", help="The text column, with dots for nesting. [text]"),
    click.option("--encoding", metavar="NAME", help="The encoding of the input. [utf-8]"),
    click.option("--include", metavar="GLOB", multiple=True, help="Narrow a folder. Repeatable."),
    click.option(
        "--follow-links", is_flag=True, default=None, help="Follow links that leave a folder."
    ),
    click.option("--format", metavar="NAME", help="text, jsonl, csv, tsv, rawtsv, parquet, arrow."),
    click.option("--rejects", metavar="FILE", help="Set bad records aside here, and carry on."),
    click.option("--threads", metavar="N", type=int, help="How many threads. [all cores]"),
)
cluster = click.option("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
resources = together(
    click.option("--memory", metavar="SIZE", help="Such as 4G. [75% of the machine's]"),
    click.option("--scratch", metavar="FOLDER", type=PATH, help="Spill here. [by the model file]"),
    cluster,
)
page_output = click.option("-o", "--output", metavar="X.html", type=PATH, help="Write a page.")
model_output = click.option(
    "-o", "--output", metavar="MODEL", type=PATH, required=True, help="X.tally, or X.arpa for kn."
)


def recency(default: str) -> Decorator:
    text = f"Let ram learn from the document as it reads. [{default}]"
    return click.option("--recency/--no-recency", default=None, help=text)


def load(model: str, options: dict[str, Any]) -> "tallylm.Model":
    """The model that MODEL names. This takes its own options out of the rest."""
    loaded = tallylm.load(model, tokens=options.pop("tokens"), threads=options.get("threads"))
    settings = {name: options.pop(name, None) for name in ("loops", "device")}
    return loaded.with_options(**given(settings))


def load_rival(model: str, options: dict[str, Any]) -> "tallylm.Model":
    """A second model, which shares the device, and for an ARPA file the tokens."""
    from tallylm.api.model import load_among

    return load_among(model, options["tokens"]).with_options(device=options["device"])


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user gave. The library holds the defaults of the rest."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def with_own(own: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The given options and those of `--set`, which is only for what has no flag."""
    for name, _ in own:
        if name in options or name in ("texts", "name"):
            raise click.UsageError(f"--set cannot take {name}, which has its own place")
    return dict(own) | given(options)


def gate_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Take the regulators' settings out of the options."""
    flags = ("profile", "gates", "embedder", "checker", "good_text")
    return dict(options.pop("gate_settings")) | given(
        {key: options.pop(key, None) for key in flags}
    )


def regulation(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the regulators' settings as the value of `regulate`."""
    settings = gate_settings(options)
    if settings and not options["regulate"]:
        raise click.UsageError(f"--{min(settings).replace('_', '-')} needs --regulate")
    return options | {"regulate": settings if options["regulate"] else None}


def text_in(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise click.BadParameter(f"{path} is not UTF-8 text") from None


def numbers(text: str) -> list[int]:
    """`1,2,3` or `1 2 3`."""
    try:
        return list(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not whole numbers such as 0,1,2") from None


def fractions(text: str) -> list[float]:
    try:
        return list(map(float, text.replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not numbers such as 0.8,0.2") from None
