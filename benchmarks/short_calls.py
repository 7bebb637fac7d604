"""What one short call costs a program, and how much typing `complete` saves."""

import re
import subprocess
import time
from functools import partial

import numpy as np

import tallylm
from benchmarks.tools import TALLYLM, row, seconds, shakespeare, table

CALLS, CHARACTERS, TYPED_WORDS = 500, 20, 400


def run(options, folder):
    train, test = shakespeare()
    models = {kind: tallylm.fit(train, kind, output=folder / kind) for kind in ("ram", "kn")}
    cuts = np.random.default_rng(0).integers(100, len(test) - 100, CALLS)
    flat = test.replace("\n", " ")
    pairs = [(flat[cut - 2 * CHARACTERS : cut], flat[cut : cut + CHARACTERS]) for cut in cuts]
    calls = {
        "`score`": lambda model, before, text: model.score(text),
        "`score` with a context": lambda model, before, text: model.score(text, context=before),
        "`token_scores`": lambda model, before, text: model.token_scores(text),
        "`complete`, k=5": lambda model, before, text: model.complete(before, k=5),
    }
    table("Short calls: the median, and the 90th percentile", "Call", *models)
    for name, call in calls.items():
        row(name, *(microseconds(partial(call, model), pairs) for model in models.values()))
    lines = [(text,) for _, text in pairs]
    row("A line through a pipe", *(round_trip(folder / kind, lines) for kind in models))
    speeches = train.split("\n\n")
    classifier = tallylm.fit(speeches, labels=[len(speech) > 100 for speech in speeches])
    row("`classify`", microseconds(classifier.classify, lines), "")

    table("Typing", "Model", "Keystrokes saved", "A keystroke")
    for name, kind, recency in [
        ("`ram`", "ram", False),
        ("`ram`, recency", "ram", True),
        ("`kn`", "kn", False),
    ]:
        row(name, *typing(models[kind].cursor(recency=recency), test))

    table("`score` with `kn` on 20 MB", "Input", "Seconds")
    (text := folder / "text.txt").write_text(train * 20)
    command = [*TALLYLM, "score", folder / "kn"]
    score = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
    from_file = partial(score, [*command, text])
    from_pipe = partial(score, [*command, "-"], input=text.read_bytes())
    for name, taken in zip(
        ["A file", "A pipe"], seconds(options.repeats, from_file, from_pipe), strict=True
    ):
        row(name, f"{taken:.2f}")


def microseconds(call, arguments):
    """The first pass only loads kernels and makes tables."""
    for _ in range(2):
        times = []
        for each in arguments:
            started = time.perf_counter()
            call(*each)
            times.append(time.perf_counter() - started)
    return "{:,.0f} µs, {:,.0f}".format(*np.percentile(times, [50, 90]) * 1e6)


def round_trip(model, lines):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TALLYLM, "score", model, "-"], **pipes) as child:

        def ask(line):
            print(line, file=child.stdin, flush=True)
            child.stdout.readline()

        return microseconds(ask, lines)


def typing(cursor, text):
    """A typist takes a word, with one keystroke, as soon as it is among the five on offer."""
    pressed, times = 0, []
    for between, word in re.findall(r"(\W*)(\w+(?:'\w+)*)", text)[:TYPED_WORDS]:
        cursor.type(between)
        for typed, letter in enumerate(word, 1):
            started = time.perf_counter()
            offered = [each.text for each in cursor.complete(5)]
            times.append(time.perf_counter() - started)
            cursor.type(letter)
            if word in offered:
                cursor.type(word[typed:])
                break
        pressed += len(between) + typed
    return f"{1 - pressed / len(cursor.text):.0%}", f"{np.median(times) * 1e6:,.0f} µs"
