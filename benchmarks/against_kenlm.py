"""5-gram models, side by side with KenLM. It needs KenLM's module, and its programs on the path."""

import gzip
import importlib.util
import shutil
from itertools import islice

import numpy as np

import tallylm
import tallylm.kenlm
from benchmarks.tools import TALLYLM, process, row, seconds, table, wikitext

QUERY_WORDS = 50_000_000


def run(options, folder):
    if not (
        importlib.util.find_spec("kenlm")
        and all(map(shutil.which, ("lmplz", "build_binary", "query")))
    ):
        print(
            "\nSkipped the KenLM suite: it needs the kenlm module, lmplz, build_binary and query."
        )
        return
    # lmplz refuses <unk> in its input, so both sides get it under another name.
    train, test = (
        wikitext(part).read_text("utf-8").replace("<unk>", "UNKNOWN") for part in ("train", "test")
    )
    compare("WikiText-2", train, test, options.repeats, folder, exactly=True)
    if text := dictionary_text(options):
        cut = text.index("\n", len(text) * 3 // 4) + 1
        compare("Dictionary text", text[:cut], text[cut:], options.repeats, folder, exactly=False)


def dictionary_text(options):
    paths = [options.dictionaries / f"{name}.dict.dz" for name in ("gcide", "wn")]
    if not all(path.exists() for path in paths):
        print("\nSkipped the dictionary text: it needs Debian's dict-gcide and dict-wn.")
        return None
    return b"".join(gzip.decompress(path.read_bytes()) for path in paths).decode(errors="ignore")


def compare(name, train, test, repeats, folder, exactly):
    import kenlm

    text, arpa, binary, saved, exported, many = (
        folder / file for file in ("train.txt", "k.arpa", "k.bin", "t.tally", "t.arpa", "many.txt")
    )
    text.write_text(train, "utf-8")
    table(f"{name}: {len(train.split()) / 1e6:.1f}M words", "Task", "tallylm", "KenLM", "Ratio")

    def times(task, ours, theirs):
        row(task, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}×")

    def rates(task, ours, theirs, tokens):
        row(
            task,
            *(f"{tokens / time / 1e6:.2f}M tokens/s" for time in (ours, theirs)),
            f"{theirs / ours:.2f}×",
        )

    fits = [
        process(*TALLYLM, "fit", text, "--model", "kn", "-o", path) for path in (saved, exported)
    ]
    fits[1]()
    lmplz = process("lmplz", "-o", 5, "-S", "1G", "-T", folder, stdin=text, stdout=arpa)
    to_model, to_arpa, estimating, building = seconds(
        repeats, *fits, lmplz, process("build_binary", arpa, binary)
    )
    times("Text to a loadable model", to_model, estimating + building)
    times("Text to ARPA", to_arpa, estimating)
    sizes = [path.stat().st_size / 1e6 for path in (saved, binary)]
    row("Model file", *(f"{size:.0f} MB" for size in sizes), f"{sizes[1] / sizes[0]:.2f}×")
    quiet = kenlm.Config()
    quiet.show_progress, quiet.arpa_complain = False, kenlm.ARPALoadComplain.NONE
    tallylm.load(exported)
    times(
        "Loading ARPA",
        *seconds(repeats, lambda: tallylm.load(arpa), lambda: kenlm.Model(str(arpa), quiet)),
    )

    model, ours, theirs = tallylm.load(saved), tallylm.kenlm.Model(saved), kenlm.Model(str(binary))
    lines = test.removesuffix("\n").split("\n")
    tokens = int(model.score(lines).tokens.sum())
    one, two, single, loop = seconds(
        3 * repeats,
        lambda: model.score(lines, threads=1),
        lambda: model.score(lines, threads=2),
        lambda: list(map(ours.score, lines)),
        lambda: list(map(theirs.score, lines)),
    )
    rates("`model.score(lines)`, one thread", one, loop, tokens)
    rates("`model.score(lines)`, two threads", two, loop, tokens)
    rates("`tallylm.kenlm`: `score`", single, loop, tokens)
    words = test.split()[:200_000]
    stepped = seconds(
        repeats, lambda: by_word(tallylm.kenlm, ours, words), lambda: by_word(kenlm, theirs, words)
    )
    rates("`tallylm.kenlm`: `BaseScore`", *stepped, len(words))

    many.write_text(test * -(-QUERY_WORDS // len(test.split())), "utf-8")
    process(*TALLYLM, "score", saved, text)()
    score = process(*TALLYLM, "score", saved, many, stdout=folder / "scores")
    query = process("query", "-v", "sentence", binary, stdin=many, stdout=folder / "scores")
    times("`score` against `query`, 50M words to a file", *seconds(repeats, score, query))

    perplexities = model.evaluate(lines).perplexity, 10 ** (-sum(map(theirs.score, lines)) / tokens)
    row("Test perplexity", *(f"{value:.3f}" for value in perplexities), "")
    if exactly:
        row("Largest gap over every n-gram, log10", f"{largest_gap(exported, arpa):.1e}", "", "")


def by_word(module, model, words):
    state, following = module.State(), module.State()
    model.BeginSentenceWrite(state)
    for word in words:
        model.BaseScore(state, word, following)
        state, following = following, state


def largest_gap(ours, theirs):
    def entries(path):
        with path.open("rb") as file:
            fields = (line.rstrip(b"\n").split(b"\t") for line in file if b"\t" in line)
            return {words: (float(prob), float(*islice(rest, 1))) for prob, words, *rest in fields}

    first, second = entries(ours), entries(theirs)
    assert first.keys() == second.keys()
    return np.abs(
        np.array(list(first.values())) - np.array([second[words] for words in first])
    ).max()
