"""Models side by side on one text."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from tallylm import progress
from tallylm.api.fitting import fit
from tallylm.api.model import Model, load
from tallylm.api.options import ReadOptions, paths_among, reading_with
from tallylm.api.saving import names_arpa, size_of
from tallylm.corpus.outputs import Output
from tallylm.errors import require
from tallylm.evaluation.comparing import Course, Measured
from tallylm.evaluation.intervals import paired, ratio
from tallylm.interface import BUILT_IN_KINDS, Adjustable, find_kind
from tallylm.kernels.jit import compile_seconds
from tallylm.reports.comparison import Comparison, Standing, comparison_page
from tallylm.reports.pages import check_page_destination, write_page
from tallylm.settings import setting_of
from tallylm.text.readers import Inputs, read_inputs
from tallylm.text.sources import STANDARD_INPUT
from tallylm.text.windows import check_window

Entrant = Model | str | os.PathLike[str] | type
"""A model, its file or `hf:` name, or with `train` a kind such as `kn,order=3`."""


class _Entry(NamedTuple):
    name: str
    model: Model
    fit_seconds: float | None = None


def compare(
    models: Iterable[Entrant] | Mapping[str, Entrant],
    on: Inputs,
    *,
    train: Inputs | None = None,
    output: Output | None = None,
    window: int | None = None,
    recency: bool | None = None,
    tokens: str | None = None,
    device: str | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Comparison:
    """Score the same bytes with each model, and write a page if there is an `output`.

    `window` is in bytes. `tokens` is for the kinds that are fitted here, and for ARPA files.
    """
    require(not isinstance(models, str | Model), "give a list of models")
    named = list(models.items()) if isinstance(models, Mapping) else [(None, m) for m in models]
    require(named, "give at least one model")
    check_window(window, None)
    if not (train is None or isinstance(train, str | os.PathLike)):
        train = list(train)
    require(STANDARD_INPUT not in paths_among(train), "--train is read several times; name a file")
    if output is not None:
        check_page_destination(Path(output), paths_among(on) + paths_among(train))
    kinds = [_kind_of(entrant, train is not None) for _, entrant in named]
    with reading_with(options, "file", on) as reading:
        batches = list(read_inputs(on, reading))
        fitting = {**options, "rejects": None, "seed": seed, "tokens": tokens}
        entries, chosen = [], {"recency": recency, "device": device}
        for (name, entrant), kind in zip(named, kinds, strict=True):
            entry = _fitted(entrant, kind, train, fitting) if kind else _loaded(entrant, tokens)
            running = entry.model.with_options(
                **{name: x for name, x in chosen.items() if x is not None}
            )
            entries.append(entry._replace(name=name or entry.name, model=running))
        at_spaces = not all(entry.model.tokenizer.by_letters for entry in entries)
        course = Course(batches, window, at_spaces)
        standings, same_tokens = _standings(entries, course)
    protocol = {
        "docs": "record" if reading.docs == "file" and batches[0].closed else reading.docs,
        "window": window,
        "cut_at": window and ("white space" if at_spaces else "characters"),
        "blocks": len(course.block_sizes),
        "same_tokens": same_tokens,
    }
    comparison = Comparison(standings, course.size, protocol)
    if output is not None:
        write_page(Path(output), comparison_page(comparison))
    return comparison


def _kind_of(entrant: Entrant, may_fit: bool) -> tuple[Any, dict[str, Any]] | None:
    """Its kind and settings, if it is to be fitted. Every name is checked before any work."""
    if isinstance(entrant, type):
        require(may_fit, f"{entrant.__name__} is a model kind; give --train to fit it")
        return entrant, {}
    if not isinstance(entrant, str) or entrant.startswith("hf:"):
        return None
    kind, *settings = entrant.split(",")
    is_file = Path(entrant).is_file()
    require(may_fit or is_file or kind not in BUILT_IN_KINDS, f"give --train to fit {kind}")
    if not may_fit or (is_file and entrant not in BUILT_IN_KINDS):
        return None
    find_kind(kind)
    return kind, dict(map(setting_of, settings))


def _fitted(
    entrant: Entrant, kind: tuple[Any, dict[str, Any]], train: Any, options: dict[str, Any]
) -> _Entry:
    name = getattr(entrant, "__name__", str(entrant))
    progress.notice(f"Fitting {name}.")
    started = time.monotonic()
    model = fit(train, kind[0], **options | kind[1])
    return _Entry(name, model, time.monotonic() - started - compile_seconds(started))


def _loaded(entrant: Any, tokens: str | None) -> _Entry:
    if isinstance(entrant, Model):
        return _Entry(entrant.name, entrant)
    return _Entry(str(entrant), load(entrant, tokens=tokens if names_arpa(Path(entrant)) else None))


def _standings(entries: list[_Entry], course: Course) -> tuple[list[Standing], bool]:
    cores = [entry.model.running for entry in entries]
    results = [course.measure(core) for core in progress.track(cores, "Scoring", len(cores))]
    first, best = cores[0].tokenizer, min(results, key=lambda own: own.bits.sum())
    same_tokens = len({own.tokens for own in results}) == 1
    same_tokens &= all(core.tokenizer.has_tokens_of(first) for core in cores[1:])

    def standing(entry: _Entry, core: Any, own: Measured) -> Standing:
        facts, sizes = entry.model.info(), course.block_sizes
        rate, gap = (
            paired(bits, sizes, compare=ratio) for bits in (own.bits, own.bits - best.bits)
        )
        tokens = max(own.tokens, 1)
        return Standing(
            name=entry.name,
            kind=entry.model.kind,
            tokenizer=facts["tokenizer"],
            bits_per_byte=rate["value"],
            interval=(rate["low"], rate["high"]),
            behind_best=gap["value"],
            behind_interval=(gap["low"], gap["high"]),
            perplexity=math.exp(min(own.nats / tokens, 700)) if same_tokens else None,
            accuracy=own.hits / tokens,
            tokens=own.tokens,
            oov=own.oov,
            model_bytes=size_of(core, entry.model.origin),
            bytes_per_second=course.speed(core),
            fit_seconds=entry.fit_seconds,
            context=facts.get("context"),
            recency=core.options.get("recency") if isinstance(core, Adjustable) else None,
            training_tokens=facts["training_tokens"],
            training_bytes=facts["training_bytes"],
            seen=course.seen(entry.model.origin.sketch),
        )

    standings = map(standing, entries, cores, results)
    return sorted(standings, key=lambda own: own.bits_per_byte), same_tokens
