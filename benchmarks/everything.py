"""Every call on every kind, and every command, on a small and a large part of `--corpus`."""

import time

import tallylm
from benchmarks.scale import sample
from benchmarks.tools import TALLYLM, process, row, seconds, table

KINDS = {
    "ram": {},
    "ram,fast": {"effort": "fast"},
    "kn": {},
    "beam": {},
    "token-clusters": {},
    "bit-clusters": {},
    "gpt": {"steps": 100},
    "looped": {"steps": 100},
}
SIZES = {"20 kB, tested on 2 kB": (20_000, 2_000), "8 MB, tested on 200 kB": (8_000_000, 200_000)}


def run(options, folder):
    if not options.corpus:
        print("\nSkipped the suite everything: it needs --corpus.")
        return
    for number, (title, sizes) in enumerate(SIZES.items()):
        train, test = (part(options.corpus, folder / f"{n}.txt", n, n % 7) for n in sizes)
        rows = {name: calls(name, train, test, folder) for name in KINDS}
        if not number:  # the first round loaded the kernels
            rows = {name: calls(name, train, test, folder) for name in KINDS}
        table(f"From Python, seconds: {title}", "Kind", *rows["ram"])
        for name, times in rows.items():
            row(f"`{name}`", *("" if taken is None else f"{taken:.3g}" for taken in times.values()))
        if not number:
            commands(train, test, folder, options.repeats)


def part(corpus, path, size, first):
    data = sample(corpus, path, max(1, corpus.stat().st_size // max(size, 1 << 18) - 1), first)
    data = data.read_bytes()[:size]
    path.write_bytes(data[: data.rindex(b"\n") + 1])
    return path


def calls(name, train, test, folder):
    times, path = {}, folder / "model.tally"

    def timed(call, function, *arguments, **settings):
        started = time.perf_counter()
        try:
            result = function(*arguments, **settings)
        except tallylm.OptionError:  # not every kind can be updated
            times[call] = None
            return None
        times[call] = round(time.perf_counter() - started, 3)
        return result

    fitted = timed("fit", tallylm.fit, train, name.partition(",")[0], **KINDS[name])
    timed("save", fitted.save, path)
    model = timed("load", tallylm.load, path)
    timed("evaluate", model.evaluate, test)
    timed("score", model.score, test)
    timed("filter", model.filter, test, folder / "kept.txt", keep=0.5)
    timed("generate 200", model.generate, "The ", seed=0)
    timed("regulated", model.generate, "The file", seed=0, regulate=True)
    timed("update", model.update, test)
    timed("explain", model.explain, test, folder / "page.html")
    timed("compare", tallylm.compare, [model], test)
    timed("mix", tallylm.mix, [model, model], test)
    return times


def commands(train, test, folder, repeats):
    model, other, trace = (folder / name for name in ("ram.tally", "other.tally", "trace.jsonl"))
    listed = {
        "--help": ["--help"],
        "fit": ["fit", train, "-o", model],
        "fit --model kn": ["fit", train, "--model", "kn", "-o", other],
        "export": ["export", other, "-o", folder / "model.arpa"],
        "info": ["info", model],
        "eval": ["eval", model, test],
        "score": ["score", model, test],
        "filter": ["filter", model, test, "--keep", 0.5, "-o", "-"],
        "generate": ["generate", model],
        "generate --regulate": ["generate", model, "--regulate", "--trace", trace],
        "trace": ["trace", trace],
        "rules": ["rules"],
        "explain": ["explain", model, test, "-o", folder / "page.html"],
        "compare": ["compare", model, other, "--on", test],
        "compare -o": ["compare", model, other, "--on", test, "-o", folder / "page.html"],
        "update": ["update", model, test, "-o", other],
        "mix": ["mix", model, model, "--tune", test, "-o", other],
        "search --evaluations 16": ["search", train, "--evaluations", 16, "-o", other],
        "task --list": ["task", "--list"],
        "demo": ["demo"],
    }
    table("Whole processes, on the small text", "Command", "Seconds")
    for name, arguments in listed.items():
        row(f"`{name}`", f"{seconds(repeats, process(*TALLYLM, *arguments))[0]:.2f}")
