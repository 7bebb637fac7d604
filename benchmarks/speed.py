"""How fast `ram` and `beam` are, with `xz -9e` as the yardstick."""

import sys

import tallylm
from benchmarks.tools import (
    TALLYLM,
    peak_bytes,
    process,
    row,
    seconds,
    shakespeare,
    table,
    wikitext,
    xz_size,
)

EVERY_COMMAND = """
import sys, tallylm
model = tallylm.fit(open(sys.argv[1]).read(2000))
model.evaluate("a b"), model.generate(), model.generate(top_k=5)
model.score_files(sys.argv[1], sys.argv[2])
tallylm.fit("a b", "beam", tokens="word").evaluate("a b")
"""
KNESER_NEY = """
import sys, tallylm, tallylm.kenlm
model = tallylm.fit("a b", "kn", output=sys.argv[2] + ".arpa")
model.evaluate("a b"), model.generate(), model.update("c")
tallylm.kenlm.Model(sys.argv[2] + ".arpa")
"""


def run(options, folder):
    repeats, (train, test) = options.repeats, shakespeare()
    text, saved = folder / "train.txt", folder / "model.tally"
    text.write_text(train)
    table("Speed", "Task", "Measured")

    def xz():
        xz_size(train + test)

    fit = process(*TALLYLM, "fit", text, "-o", saved, "--tokens", "char")
    fit()
    ours, theirs = seconds(repeats, fit, xz)
    row("`xz -9e` on Tiny Shakespeare", f"{theirs:.2f} s")
    row("`fit` on Tiny Shakespeare, whole process", f"{ours:.2f} s, {ours / theirs:.1f} × xz")
    row("Its file", f"{saved.stat().st_size / 1e6:.1f} MB")

    model, lines = tallylm.load(saved), test.splitlines()
    model.score(lines), model.evaluate(lines[:9]), model.generate(), model.generate(top_p=0.9)
    ours, theirs = seconds(3 * repeats, lambda: model.score(lines), xz)
    ratio = len(test) / ours / (len(train + test) / theirs)
    row(
        "`score` of its test lines, from Python",
        f"{len(test) / ours / 1e6:.2f} MB/s, {ratio:.2f} × xz",
    )
    [ours] = seconds(repeats, lambda: model.evaluate(test))
    row("`evaluate`, with recency and accuracy", f"{len(test) / ours / 1e6:.2f} MB/s")
    for name, settings in [("", {}), (" with top-p 0.9", {"top_p": 0.9})]:
        [ours] = seconds(repeats, lambda s=settings: model.generate(length=50_000, seed=0, **s))
        row(f"Generation{name}", f"{round(50_000 / ours, -3):,.0f} characters/s")

    tallylm.fit("ab", "beam").evaluate("a")
    [ours] = seconds(repeats, lambda: tallylm.fit(train, "beam").evaluate(test))
    row("`beam`, fit and evaluation, in process", f"{ours:.2f} s")

    command = [*TALLYLM, "fit", wikitext("train"), "-o", saved, "--tokens", "word"]
    peak = peak_bytes(*command)
    [ours] = seconds(repeats, process(*command))
    row("`fit` on WikiText-2, whole process", f"{ours:.1f} s, {peak / 1e9:.2f} GB")
    model = tallylm.load(saved)
    size = len(model.generate(length=3000, seed=0))
    [ours] = seconds(repeats, lambda: model.generate(length=3000, seed=0))
    row("Generation from it", f"{round(size / ours, -3):,.0f} characters/s")

    [ours] = seconds(3 * repeats, process(*TALLYLM, "--help"))
    row("`--help`", f"{ours:.2f} s")
    for name, code in [
        ("First-run compilation of `ram` and `beam`", EVERY_COMMAND),
        ("Then of `kn`, ARPA and `tallylm.kenlm`", KNESER_NEY),
    ]:
        script = [sys.executable, "-c", code, text, folder / "scores.jsonl"]
        first, second = seconds(1, *[process(*script, NUMBA_CACHE_DIR=str(folder / "cache"))] * 2)
        row(name, f"{first - second:.0f} s")
