"""Each `--effort`, `eval --adapt` and the weightless models, on the test texts."""

import math
import time
from functools import partial

import tallylm
from benchmarks.tools import GPT2, WINDOW, row, seconds, shakespeare, table, wikitext

EFFORTS = ("fast", "default", "max")


def run(options, folder):
    train, test = shakespeare()
    for effort in EFFORTS:  # leaves out compiling
        tallylm.fit(train[:200_000], tokens="word", effort=effort).evaluate(test[:500], adapt=True)
    tallylm.fit(train, "kn", tokens="char", order=7, docs="file")
    letters(train, test, folder, options.repeats)
    words(folder, options.repeats)
    subwords(folder)
    fast_against_default(options.repeats)


def timed_fit(folder, *arguments, **options):
    started = time.perf_counter()
    model = tallylm.fit(*arguments, output=folder / "model.tally", **options)
    size = (folder / "model.tally").stat().st_size
    return model, f"{time.perf_counter() - started:.1f}", f"{size / 1e6:,.0f}"


def speed(model, lines, repeats):
    (taken,) = seconds(repeats, lambda: model.score(lines))
    return f"{sum(map(len, lines)) / taken / 1e6:.2f}"


def letters(train, test, folder, repeats):
    columns = "Window 256", "No window", "No recency", "Adapting", "Adapting, no recency"
    table("Tiny Shakespeare, nats", "Model", "Seconds", "MB", "Scoring, MB/s", *columns)
    protocols = [{"window": 256}, {}, {"recency": False}, {"adapt": True}]
    kinds = {"kn": {"model": "kn", "order": 7, "docs": "file"}}
    for name, settings in (kinds | {effort: {"effort": effort} for effort in EFFORTS}).items():
        model, *cost = timed_fit(folder, train, tokens="char", **settings)
        results = (model.evaluate(test, **p) for p in (*protocols, protocols[2] | protocols[3]))
        losses = [f"{result.cross_entropy:.3f}" for result in results]
        row(name, *cost, speed(model, test.splitlines(), 3 * repeats), *losses)


def words(folder, repeats):
    columns = "Seconds", "MB", "Scoring, MB/s", "Perplexity", "Accuracy", "Adapting"
    table("WikiText-2, words", "Model", *columns)
    lines = wikitext("test").read_text("utf-8").splitlines()[:1000]
    for name, settings in ({"kn": {"model": "kn"}} | {e: {"effort": e} for e in EFFORTS}).items():
        model, *cost = timed_fit(folder, wikitext("train"), tokens="word", **settings)
        result, adapted = model.evaluate(wikitext("test")), ""
        if name == "default":
            adapted = f"{model.evaluate(wikitext('test'), adapt=True).perplexity:.1f}"
        figures = f"{result.perplexity:.1f}", f"{result.accuracy:.1%}", adapted
        row(name, *cost, speed(model, lines, repeats), *figures)


def subwords(folder):
    columns = "Seconds", "MB", "Nats", "Perplexity", "Accuracy"
    table("WikiText-2, GPT-2 tokens, window 1,024", "Model", *columns)
    kinds = {kind: {"model": kind} for kind in ("bit-clusters", "token-clusters")}
    for name, settings in (kinds | {e: {"effort": e} for e in EFFORTS[1:]}).items():
        model, *cost = timed_fit(folder, wikitext("train"), tokens=GPT2, **settings)
        result = model.evaluate(wikitext("test"), window=WINDOW)
        row(
            name,
            *cost,
            f"{result.cross_entropy:.3f}",
            f"{result.perplexity:.1f}",
            f"{result.accuracy:.1%}",
        )
    row("uniform", "", "", f"{math.log(len(model.vocabulary)):.3f}", len(model.vocabulary), "")


def fast_against_default(repeats):
    table("Scoring speed of `fast`, timed in turns", "Text", "Times the default's")
    wiki = wikitext("train"), wikitext("test").read_text("utf-8")
    for name, tokens, (train, test) in (
        ("Shakespeare", None, shakespeare()),
        ("WikiText-2", "word", wiki),
    ):
        models = (tallylm.fit(train, tokens=tokens, effort=effort) for effort in EFFORTS[:2])
        fast, default = seconds(
            3 * repeats, *(partial(model.score, test.splitlines()) for model in models)
        )
        row(name, f"{default / fast:.1f}")
