"""The `ram-transformer` kind on text: beside `ram` and `kn`, and what a wiring search adds."""

import math
import sysconfig
import time
from pathlib import Path

import tallylm
from benchmarks.tools import GPT2, WINDOW, row, shakespeare, table, wikitext

KIND, EVALUATIONS = "ram-transformer", 400
NGRAMS = {
    "tables": ["1", "1-2", "1-3", "1-4", "1-6"],
    "heads": [["1", 32, 1024], ["1-3", 16, 1024]],
}


def run(options, folder):
    against_others(folder)
    searched()


def python_code():
    """The first 1.5 MB of the standard library's modules. Every tenth one is for the test."""
    files, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if size < 1_500_000:
            files.append(path.read_text("utf-8"))
            size += len(files[-1])
    test = files[9::10]
    del files[9::10]
    return "".join(files), "".join(test)


def texts():
    """By name: what to fit on, what to test on, the tokens, and the window."""
    wiki = wikitext("train"), wikitext("test")
    return {
        "Tiny Shakespeare, characters": (*shakespeare(), "char", None),
        "Python code, characters": (*python_code(), "char+byte", None),
        "WikiText-2, words": (*wiki, "word", None),
        "WikiText-2, GPT-2 tokens": (*wiki, GPT2, WINDOW),
    }


def against_others(folder):
    columns = "Seconds to fit", "MB", "Tokens a second", "Perplexity", "Accuracy"
    table("Default wirings", "Text", "Model", *columns)
    for name, (train, test, tokens, window) in texts().items():
        for kind in (KIND, "ram", "kn"):
            tallylm.fit("to compile the kernels", kind).evaluate("to compile")
            order = {"order": 7 if tokens.startswith("char") else 5} if kind == "kn" else {}
            started = time.perf_counter()
            model = tallylm.fit(train, kind, tokens=tokens, docs="file", **order)
            fitted = time.perf_counter()
            result = model.evaluate(test, window=window)
            speed = result.tokens / (time.perf_counter() - fitted)
            model.save(path := folder / "model.tally")
            costs = f"{fitted - started:.1f}", f"{path.stat().st_size / 1e6:.0f}", f"{speed:,.0f}"
            row(name, f"`{kind}`", *costs, f"{result.perplexity:.3f}", f"{result.accuracy:.1%}")


def searched(names=(), starts=("default", "n-grams"), method="tabu"):
    columns = "Seconds", "Neurons", "Perplexity at the start", "After", "Change"
    table(f"A {method} search of {EVALUATIONS} wirings", "Text", "Start", *columns)
    for name, (train, test, tokens, window) in texts().items():
        for start in starts if name in names or not names else ():
            options = {"tokens": tokens, "wiring": NGRAMS if start == "n-grams" else None}
            started = time.perf_counter()
            found = tallylm.search_wiring(
                train, KIND, method=method, evaluations=EVALUATIONS, **options
            )
            taken, models = (
                time.perf_counter() - started,
                (tallylm.fit(train, KIND, **options), found.model),
            )
            sizes = (str(each.info()["tables"] + each.info()["heads"]) for each in models)
            before, after = (each.evaluate(test, window=window).cross_entropy for each in models)
            figures = f"{math.exp(before):.3f}", f"{math.exp(after):.3f}"
            change = f"{math.expm1(after - before):+.1%}"
            row(name, start, f"{taken:.0f}", " to ".join(sizes), *figures, change)
