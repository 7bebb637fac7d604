"""How `fit` and `score` speed up with threads, on the source of the installed Python packages."""

import sysconfig
from functools import partial
from pathlib import Path

import tallylm
from benchmarks.tools import TALLYLM, process, row, seconds, table
from tallylm._runtime.parallel import thread_count

MEGABYTES = {"kn": (100, 100), "ram": (10, 4)}  # to fit, and to score


def python_sources():
    """Each distinct file, in an order that mixes the packages."""
    paths = Path(sysconfig.get_path("purelib")).rglob("*.py")
    ordered = sorted(paths, key=lambda path: (path.name[::-1], path))
    return list(dict.fromkeys(path.read_text("utf-8", "ignore") for path in ordered))


def write(path, sources, megabytes):
    """Files from all over the list, up to that size."""
    size = int(megabytes * 1e6)
    step = max(1, sum(map(len, sources)) // size)
    path.write_text("\n".join(sources[::step])[:size], "utf-8")
    return path


def jobs(kind, sources, folder):
    """The name and text of each job, with its command and its call from Python."""
    train = write(folder / f"{kind}-train.txt", sources[::2], MEGABYTES[kind][0])
    test = write(folder / f"{kind}-test.txt", sources[1::2], MEGABYTES[kind][1])
    saved, scores = folder / f"{kind}.tally", folder / "scores.jsonl"
    tallylm.fit(train, kind, output=saved)  # this compiles
    model, lines = tallylm.load(saved), test.read_text("utf-8").split("\n")
    model.score_files(test, scores), model.score(lines)
    fit = "fit", train, "--model", kind, "-o", folder / "timed.tally"
    yield "fit", train, fit, partial(tallylm.fit, train, kind)
    yield "score", test, ("score", saved, test, "-o", scores), partial(model.score, lines)


def run(options, folder):
    sources = python_sources()
    counts = [count for count in (1, 2, 4, 8, 16, 32, 64) if count <= thread_count()]
    table("Seconds, by threads", "Job", "MB", "Timed", *counts, "Best speed-up")
    for kind in MEGABYTES:
        for name, text, command, call in jobs(kind, sources, folder):
            ways = {
                "command": [process(*TALLYLM, *command, "--threads", count) for count in counts],
                "from Python": [partial(call, threads=count) for count in counts],
            }
            for way, functions in ways.items():
                times = seconds(options.repeats, *functions)
                size, gain = f"{text.stat().st_size / 1e6:.0f}", f"{times[0] / min(times):.1f}×"
                row(f"`{kind}` {name}", size, way, *(f"{taken:.2f}" for taken in times), gain)
