"""Progress on standard error, and results as aligned text or JSON."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

import click

import tallylm

Step = TypeVar("Step")


class Terminal:
    """Bars appear only on a terminal, and vanish when they are done."""

    def __init__(self) -> None:
        self._bars: Any = None

    def notice(self, message: str) -> None:
        print(message, file=sys.stderr)

    def track(
        self, steps: Iterable[Step], label: str, total: int | None, size: Callable[[Step], int]
    ) -> Iterator[Step]:
        if not sys.stderr.isatty():
            yield from steps
            return
        from rich.console import Console
        from rich.progress import Progress

        bars = self._bars = self._bars or Progress(
            console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        task = bars.add_task(label, total=total)
        bars.start()
        try:
            for step in steps:
                yield step
                bars.advance(task, size(step))
        finally:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()


def show(facts: Mapping[str, Any], as_json: bool = False) -> None:
    """Print facts as aligned lines. Of the processes that train a network, only the first does."""
    from tallylm._io.files import is_follower

    if is_follower() and "torch" in sys.modules:
        return
    if as_json:
        print(json.dumps(facts))
        return
    facts = {name: value for name, value in facts.items() if name != "curve"}
    width = max(map(len, facts))
    for name, value in facts.items():
        is_prose = isinstance(value, list) and any(" " in v for v in value if isinstance(v, str))
        text = f"\n{'':{width}}  ".join(map(_readable, value)) if is_prose else _readable(value)
        print(f"{name.replace('_', ' '):{width}}  {text}")


def show_completions(words: "list[tallylm.Completion]", as_json: bool) -> None:
    """A word has only letters and digits, so it is safe on a terminal."""
    if as_json:
        show({"completions": [word._asdict() for word in words]}, as_json)
        return
    for word in words:
        print(f"{word.text}\t{word.log_prob:.3f}")


def show_evaluation(result: dict[str, Any], as_json: bool) -> None:
    """Print the totals, and for a classifier a table of its labels."""
    labels = None if as_json else result.pop("labels", None)
    show({n: v for n, v in result.items() if v is not None} if labels else result, as_json)
    if labels:
        from tallylm.analysis.pages import aligned

        rows = [
            [
                name,
                f"{each['records']:,}",
                *(f"{each[n]:.3f}" for n in ("precision", "recall", "f1")),
            ]
            for name, each in labels.items()
        ]
        print("", *aligned([["label", "records", "precision", "recall", "f1"], *rows]), sep="\n")


def show_filter_report(report: dict[str, Any], as_json: bool) -> None:
    """Print the totals, and a line for each group."""
    groups = None if as_json else report.pop("groups")
    show(report, as_json)
    for name, group in (groups or {}).items():
        facts = {fact: group[fact] for fact in ("records", "kept", "share_kept", "cut_off")}
        print(f"{json.dumps(name, ensure_ascii=False)}: {_readable(facts)}")


def show_explanation(explanation: Any, as_json: bool, color: bool | None, page: str | None) -> None:
    """Print JSON, a summary if a page was written, or else the text itself."""
    from tallylm.analysis.explanation_page import explanation_text

    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR") if color is None else color
    if isinstance(explanation, tallylm.Attribution):
        if as_json or page:
            show(explanation.facts(by_word=as_json), as_json)
        else:
            click.echo("".join(explanation.lines(color)), nl=False, color=color)
    elif as_json:
        # The tokens are printed as they come, since a long text's take gigabytes as objects.
        print(json.dumps(explanation.facts(records=False))[:-1], end=', "by_token": [')
        for number, record in enumerate(explanation.records()):
            sys.stdout.write(", " * bool(number) + json.dumps(record))
        print("]}")
    elif page:
        show(explanation.facts(by_token=False))
    else:
        click.echo("".join(explanation_text(explanation, color)), nl=False, color=color)


def show_comparison(comparison: "tallylm.Comparison", as_json: bool) -> None:
    print(json.dumps(asdict(comparison)) if as_json else comparison)


def show_task(result: dict[str, Any], as_json: bool) -> None:
    """Print a task's facts, and its figures as a table of splits."""
    if as_json:
        show(result, True)
        return
    table, detail = result.pop("table"), result.pop("detail")
    plain = {name: value for name, value in detail.items() if not isinstance(value, dict | list)}
    columns = list(dict.fromkeys(name for row in table.values() for name in row))

    def line(cells: Iterable[str]) -> str:
        return "  ".join(map(str.rjust, cells, (max(len(name), 6) for name in columns)))

    rows = {
        name: line(f"{row[column]:.1%}" if column in row else "" for column in columns)
        for name, row in table.items()
    }
    show(result | plain | {" ": "", "": line(columns)} | {f"{n} ": row for n, row in rows.items()})
    programs = detail.get("programs")
    if isinstance(programs, dict) and len(programs) == 1:  # several would bury the table
        print("\nThe first seed's program:", *next(iter(programs.values())), sep="\n  ")


def _readable(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name.replace('_', ' ')} {_readable(v)}" for name, v in value.items())
    if isinstance(value, list | tuple):
        return " ".join(map(_readable, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    from tallylm.analysis.pages import visible  # a label could steer the terminal

    return "none" if value is None else visible(str(value))
