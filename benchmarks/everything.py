"""Every call on every kind, and every command, on a small and a large part of `--corpus`.

`--only` takes kinds, `classifier`, `backoff` and `commands`. KenLM's binaries need `build_binary`
on the path, and fastText's files need its module.
"""

import importlib.util
import json
import pickle
import shutil
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tallylm
import tallylm.fasttext
import tallylm.kenlm
from benchmarks.scale import sample
from benchmarks.serving import served
from benchmarks.tools import TALLYLM, process, row, seconds, table

KINDS = {
    "ram": {},
    "ram:fast": {"effort": "fast"},
    "kn": {},
    "ram-transformer": {},
    "beam": {},
    "token-clusters": {},
    "bit-clusters": {},
    "gpt": {"steps": 100},
    "looped": {"steps": 100},
}
SIZES = {"20 kB, tested on 2 kB": (20_000, 2_000), "8 MB, tested on 200 kB": (8_000_000, 200_000)}
PROMPT, LABELS, SHORT_CALLS = "The name of the fi", 4, 100
_TRAIN_FASTTEXT = (
    "import fasttext, sys; fasttext.train_supervised(sys.argv[1], thread=1).save_model(sys.argv[2])"
)


class Text(NamedTuple):
    """The same lines as a file, as strings, and as records labelled by their part of the file."""

    path: Path
    lines: list[str]
    records: Path

    @classmethod
    def from_corpus(cls, corpus, folder, size):
        path, one_in = folder / f"{size}.txt", corpus.stat().st_size // max(size, 1 << 18) - 1
        data = sample(corpus, path, max(1, one_in), size % 7).read_bytes()[:size]
        path.write_bytes(data := data[: data.rindex(b"\n") + 1])
        lines = [line for line in data.decode().split("\n") if line.strip()]
        text = cls(path, lines, path.with_suffix(".jsonl"))
        records = ({"text": line, "label": label} for label, line in text.labelled())
        text.records.write_text("\n".join(map(json.dumps, records)))
        return text

    def labelled(self):
        return [(f"part{LABELS * n // len(self.lines)}", line) for n, line in enumerate(self.lines)]


class Times(dict):
    """Seconds by the name of a call."""

    def __call__(self, name, function, *arguments, **keywords):
        with suppress(tallylm.OptionError):  # not every kind has every call
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            self[name] = time.perf_counter() - started
            return result

    def one_by_one(self, name, function, text):
        lines = (text.lines * SHORT_CALLS)[:SHORT_CALLS]
        self(f"{name}, {SHORT_CALLS} calls", lambda: list(map(function, lines)))


def run(options, folder):
    if not options.corpus:
        print("\nSkipped the suite everything: it needs --corpus.")
        return
    warnings.simplefilter("ignore", tallylm.TallyWarning)
    wanted = options.only.split(",") if options.only else [*KINDS, *OTHER_MODELS, "commands"]
    for number, (title, sizes) in enumerate(SIZES.items()):
        texts = [Text.from_corpus(options.corpus, folder, size) for size in sizes]
        for _ in range(1 if number else 2):  # the first round loads the kernels
            columns = {name: kind(name, *texts, folder) for name in KINDS if name in wanted}
            for name in filter(wanted.__contains__, OTHER_MODELS):
                columns |= OTHER_MODELS[name](*texts, folder)
        show(f"From Python, seconds: {title}", columns)
        if "commands" in wanted and not number:
            commands(*texts, folder, options.repeats)


def show(title, columns):
    if columns:
        table(title, "Call", *columns)
    for call in dict.fromkeys(call for times in columns.values() for call in times):
        row(call, *(f"{times[call]:.2g}" if call in times else "" for times in columns.values()))


def kind(name, train, test, folder):
    timed, path = Times(), folder / "model.tally"
    fitted = timed("fit", tallylm.fit, train.path, name.partition(":")[0], **KINDS[name])
    timed("save", fitted.save, path)
    timed("pickle", lambda: pickle.loads(pickle.dumps(fitted)))
    return language_model(timed, path, test, folder)


def language_model(timed, path, test, folder):
    model, lines = timed("load", tallylm.load, path), test.lines
    timed("info", model.info)
    timed("evaluate", model.evaluate, test.path)
    timed("evaluate by label", model.evaluate, test.records, label="label", positive="part0")
    timed("score", model.score, test.path)
    timed("score, strings", model.score, lines)
    timed("score after contexts", model.score, lines, context=[PROMPT, *lines[:-1]], end=False)
    timed("score against", model.score, lines, against=model)
    timed("score_files", model.score_files, test.records, folder / "scored.jsonl")
    timed("filter", model.filter, test.path, folder / "kept.txt", keep=0.5)
    timed("token_scores", model.token_scores, "\n".join(lines))
    timed("token_scores, top 5", model.token_scores, "\n".join(lines[: len(lines) // 10]), top=5)
    timed.one_by_one("score", model.score, test)
    timed.one_by_one("token_scores", model.token_scores, test)
    timed.one_by_one("next_log_probs", model.next_log_probs, test)
    timed("complete, first call", model.complete, PROMPT)
    timed.one_by_one("complete", lambda line: model.complete(line[:-2]), test)
    timed("generate", model.generate, "The ", seed=0)
    timed("generate, regulated", model.generate, "The file", seed=0, regulate=True)
    timed("update", model.update, test.path)
    timed("explain", model.explain, test.path, folder / "page.html")
    timed("compare", tallylm.compare, [model], test.path)
    timed("mix", tallylm.mix, [model, model], test.path)
    return timed


def backoff_models(train, test, folder):
    """The files that a `kn` model becomes."""
    model, other = (tallylm.fit(each.path, "kn") for each in (train, test))
    arpa, small, merged = (folder / name for name in ("m.arpa", "small.tally", "merged.tally"))
    files = {"ARPA": arpa, "quantised": small, "pruned": folder / "pruned.tally", "merged": merged}
    columns = {name: Times() for name in files}
    columns["ARPA"]("make", model.export, arpa)
    columns["quantised"]("make", tallylm.shrink, model, output=small)
    size = small.stat().st_size * 3 // 4
    columns["pruned"]("make", tallylm.shrink, model, output=files["pruned"], size=size)
    columns["merged"]("make", tallylm.mix, [model, other], test.path, output=merged)
    for structure in ("probing", "trie") if shutil.which("build_binary") else ():
        files[structure], columns[structure] = folder / f"{structure}.bin", Times()
        process("build_binary", "-S", "1G", structure, arpa, files[structure])()
    for name, path in files.items():
        timed = language_model(columns[name], path, test, folder)
        module = timed("kenlm.Model", tallylm.kenlm.Model, path)
        timed("kenlm's score", list, map(module.score, test.lines))
        timed("kenlm's full_scores", list, map(list, map(module.full_scores, test.lines)))
    return columns


def classifiers(train, test, folder):
    ours, theirs = Times(), Times()
    path, labelled = folder / "classifier.tally", folder / "labelled.txt"
    fitted = ours("fit", tallylm.fit, train.records, label="label")
    ours("save", fitted.save, path)
    ours("pickle", lambda: pickle.loads(pickle.dumps(fitted)))
    ours("select", tallylm.select, train.path, folder / "kept.txt", like=test.lines, keep=0.1)
    columns = {"classifier": classifier(ours, path, test, folder)}
    if importlib.util.find_spec("fasttext"):
        lines = (f"__label__{label} {line}\n" for label, line in train.labelled())
        labelled.write_text("".join(lines), "utf-8")
        path, zeroed = folder / "fasttext.bin", {"MALLOC_PERTURB_": "255"}  # or it may meet a NaN
        process(sys.executable, "-c", _TRAIN_FASTTEXT, labelled, path, **zeroed)()
        columns["fastText"] = classifier(theirs, path, test, folder)
    return columns


def classifier(timed, path, test, folder):
    model = timed("load", tallylm.load, path)
    timed("info", model.info)
    timed("evaluate", model.evaluate, test.records)
    timed("classify", model.classify, test.path)
    timed("classify, strings", model.classify, test.lines)
    timed("probabilities", model.probabilities, test.lines)
    timed("classify_files", model.classify_files, test.records, folder / "scored.jsonl")
    timed("filter", model.filter, test.path, folder / "kept.txt", label="part0", keep=0.5)
    timed.one_by_one("classify", model.classify, test)
    timed("explain", model.explain, test.path, folder / "page.html")
    timed("compare", tallylm.compare, [model], test.records)
    module = timed("fasttext.load_model", tallylm.fasttext.load_model, path)
    timed("fasttext's predict", module.predict, test.lines)
    timed.one_by_one("fasttext's predict", module.predict, test)
    return timed


OTHER_MODELS = {"backoff": backoff_models, "classifier": classifiers}


def commands(train, test, folder, repeats):
    ram, kn, labels, other = (folder / f"{name}.tally" for name in ("ram", "kn", "labels", "other"))
    trace, page, arpa = (folder / name for name in ("trace.jsonl", "page.html", "kn.arpa"))
    (train, _, examples), (test, _, records) = train, test
    listed = {
        "--help": ["--help"],
        "fit": ["fit", train, "-o", ram],
        "fit --model kn": ["fit", train, "--model", "kn", "-o", kn],
        "fit --label": ["fit", examples, "--label", "label", "-o", labels],
        "export": ["export", kn, "-o", arpa],
        "shrink": ["shrink", kn, "-o", other],
        "info": ["info", ram],
        "eval": ["eval", ram, test],
        "eval, a classifier": ["eval", labels, records],
        "score": ["score", ram, test],
        "score, kn": ["score", kn, test],
        "score, ARPA": ["score", arpa, test],
        "classify": ["classify", labels, test],
        "filter": ["filter", ram, test, "--keep", 0.5, "-o", "-"],
        "filter --label": ["filter", labels, test, "--label", "part0", "--keep", 0.5, "-o", "-"],
        "select": ["select", train, "--like", test, "--keep", 0.1, "-o", "-"],
        "complete": ["complete", ram, "--prompt", PROMPT],
        "generate": ["generate", ram],
        "generate --regulate": ["generate", ram, "--regulate", "--trace", trace],
        "trace": ["trace", trace],
        "rules": ["rules"],
        "explain": ["explain", ram, test, "-o", page],
        "compare": ["compare", ram, kn, "--on", test],
        "compare -o": ["compare", ram, kn, "--on", test, "-o", page],
        "update": ["update", ram, test, "-o", other],
        "mix": ["mix", ram, ram, "--tune", test, "-o", other],
        "mix --merge": ["mix", kn, arpa, "--tune", test, "--merge", "-o", other],
        "search --evaluations 16": ["search", train, "--evaluations", 16, "-o", other],
        "compile, with kernels cached": ["compile", kn, "--cpu", "native"],
        "task --list": ["task", "--list"],
        "demo": ["demo"],
    }
    table("Whole processes, on the small text", "Command", "Seconds")
    for name, arguments in listed.items():
        row(f"`{name}`", f"{seconds(repeats, process(*TALLYLM, *arguments))[0]:.2f}")
    started = time.perf_counter()
    with served(ram):
        row("`serve`, until it listens", f"{time.perf_counter() - started:.2f}")
