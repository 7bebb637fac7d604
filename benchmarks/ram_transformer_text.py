"""The `ram-transformer` kind on text: beside `ram` and `kn`, and what a wiring search adds."""

import sysconfig
import time
from pathlib import Path

import tallylm
from benchmarks.tools import GPT2, WINDOW, row, shakespeare, table, wikitext
from tallylm._runtime.parallel import limit_threads

KIND, EVALUATIONS = "ram-transformer", 300
NGRAMS = {
    "tables": ["1", "1-2", "1-3", "1-4", "1-6"],
    "heads": [["1", 32, 1024], ["1-3", 16, 1024]],
}
SEARCHED = "Python code, characters", "Tiny Shakespeare, characters", "WikiText-2, GPT-2 tokens"


def run(options, folder):
    with limit_threads(1):
        against_others(folder)
        searched("the default wiring", None)
        searched("n-grams and two heads", NGRAMS, SEARCHED[:2])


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
            started = time.process_time()
            model = tallylm.fit(train, kind, tokens=tokens, docs="file", **order)
            fitted = time.process_time()
            result = model.evaluate(test, window=window)
            speed = result.tokens / (time.process_time() - fitted)
            model.save(path := folder / "model.tally")
            costs = f"{fitted - started:.1f}", f"{path.stat().st_size / 1e6:.0f}", f"{speed:,.0f}"
            row(name, f"`{kind}`", *costs, f"{result.perplexity:.3f}", f"{result.accuracy:.1%}")


def searched(start, wiring, names=SEARCHED):
    columns = "Seconds", "Tables and heads", "Perplexity at the start", "After", "Change"
    table(f"A tabu search of {EVALUATIONS} wirings, from {start}", "Text", *columns)
    for name in names:
        train, test, tokens, window = texts()[name]
        first = tallylm.fit(train, KIND, tokens=tokens, wiring=wiring)
        started = time.process_time()
        found = tallylm.search_wiring(
            train, KIND, tokens=tokens, wiring=wiring, evaluations=EVALUATIONS
        )
        taken, models = time.process_time() - started, (first, found.model)
        sizes = (str(each.info()["tables"] + each.info()["heads"]) for each in models)
        before, after = (each.evaluate(test, window=window).perplexity for each in models)
        figures = f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:+.1%}"
        row(name, f"{taken:.0f}", " to ".join(sizes), *figures)
