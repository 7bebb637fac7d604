"""Fitting in a memory budget, growth with the input, and scoring on a cluster.

`--corpus` is a large text, such as `benchmarks.debian_text` makes.
"""

import filecmp
import shutil
import statistics
import time
from functools import partial
from itertools import islice

import tallylm
from benchmarks.against_kenlm import dictionary_text
from benchmarks.local_cluster import local_cluster
from benchmarks.tools import TALLYLM, peak_bytes, process, row, seconds, table


def run(options, folder):
    if not options.corpus:
        print("\nSkipped the scale suite: it needs --corpus.")
        return
    for part in (kn_in_2g, ram_in_4g, on_workers):
        part(options, folder)


def measured(*arguments):
    started = time.perf_counter()
    peak = peak_bytes(*TALLYLM, *arguments)
    return time.perf_counter() - started, peak


def cells(elapsed, peak):
    return f"{elapsed:.1f} s", f"{peak / 1e9:.2f} GB"


def sample(corpus, path, one_in, first=0):
    """Blocks of lines from all over the text."""
    with corpus.open("rb") as lines, path.open("wb") as file:
        blocks = iter(lambda: lines.readlines(1 << 18), [])
        file.writelines(b"".join(block) for block in islice(blocks, first, None, one_in))
    return path


def kn_in_2g(options, folder):
    whole, tenth = options.corpus, sample(options.corpus, folder / "tenth.txt", 10)
    table(f"kn on {whole.stat().st_size / 1e6:.0f} MB", "Task", "Time", "Peak memory", "Ratio")
    fit = "fit", "--model", "kn", "--memory", "2G", "-o"
    score = "score", folder / "kn.tally", "-o", folder / "scores.jsonl"
    measured(*fit, folder / "kn.tally", tenth), measured(*score, tenth)  # these compile
    fits = [measured(*fit, folder / f"{text.stem}.tally", text) for text in (tenth, whole)]
    (folder / f"{whole.stem}.tally").unlink()
    scores = [measured(*score, text) for text in (tenth, whole)]
    (folder / "scores.jsonl").unlink()
    for name, (small, large) in {"`fit --memory 2G`": fits, "`score`": scores}.items():
        row(f"{name}, a tenth", *cells(*small), "")
        row(f"{name}, all", *cells(*large), f"{large[0] / small[0]:.1f}× the tenth")
    if all(map(shutil.which, ("lmplz", "build_binary"))):
        arpa, binary = folder / "k.arpa", folder / "k.bin"
        lmplz = process("lmplz", "-o", 5, "-S", "2G", "-T", folder, stdin=whole, stdout=arpa)
        times = seconds(1, lmplz, process("build_binary", arpa, binary))
        both = "{:.0f} + {:.0f} s".format(*times)
        row("`lmplz -S 2G`, `build_binary`", both, "", f"{sum(times) / fits[1][0]:.1f}× ours")
        arpa.unlink(), binary.unlink()


def ram_in_4g(options, folder):
    """One block of 2,000 lines in a hundred is held out."""
    text, train, test = dictionary_text(options), folder / "train.txt", folder / "test.txt"
    if text is None:
        return
    lines = text.splitlines(keepends=True)
    for path, held in ((train, False), (test, True)):
        chosen = (line for n, line in enumerate(lines) if (n // 2000 % 100 == 99) == held)
        path.write_text("".join(chosen), "utf-8")
    tenth, path = sample(train, folder / "part.txt", 10), folder / "model.tally"
    tallylm.fit(text[:50_000])  # this compiles
    size = f"{train.stat().st_size / 1e6:.0f} MB"
    table(f"The dictionary text, {size}", "Fit", "Time", "Peak memory", "File", "Bits a byte")
    for kind, memory, source in (
        ("kn", "4G", train),
        ("ram", "4G", train),
        ("ram", "1G", train),
        ("ram", "4G", tenth),
    ):
        cost = measured("fit", source, "--model", kind, "--memory", memory, "-o", path)
        bits = tallylm.load(path).evaluate(test).bits_per_byte
        name = f"`{kind} --memory {memory}`" + ", a tenth" * (source is tenth)
        row(name, *cells(*cost), f"{path.stat().st_size / 1e6:.0f} MB", f"{bits:.3f}")


def on_workers(options, folder):
    """From a client that is already connected, once each worker has loaded its kernels."""
    models = {kind: folder / f"{kind}.tally" for kind in ("kn", "ram")}
    tallylm.fit(sample(options.corpus, folder / "t.txt", 10), "kn", output=models["kn"])
    tallylm.fit(sample(options.corpus, folder / "t.txt", 200), "ram", output=models["ram"])
    for kind, one_in in (("kn", 50), ("ram", 1600)):
        (folder / kind).mkdir()
        for number in range(24):
            sample(options.corpus, folder / kind / f"{number}.txt", one_in, 1 + 2 * number)
    jobs = [(kind, output) for kind in models for output in ("folder/", "file.jsonl")]

    def score(kind, output, where, **how):
        model, times = tallylm.load(models[kind]), []
        job = partial(model.score_files, folder / kind, f"{folder / where}/{output}", **how)
        for _ in range(options.repeats):
            shutil.rmtree(folder / where, ignore_errors=True), (folder / where).mkdir()
            times += seconds(1, job)
        return statistics.median(times)

    times = {job: [] for job in jobs}
    for workers in (1, 2):
        (home := folder / f"cluster{workers}").mkdir()
        with local_cluster(home, workers) as cluster:
            for path in models.values():
                tallylm.load(path).score(["a"] * 200_000, cluster=cluster.client)
            for job in jobs:
                times[job].append(score(*job, "far", cluster=cluster.client))
                if workers == 2:
                    times[job].append(score(*job, "near", threads=2))
                    names = [
                        p.relative_to(folder / "near") for p in (folder / "near").rglob("*.jsonl")
                    ]
                    assert (
                        filecmp.cmpfiles(folder / "near", folder / "far", names, False)[0] == names
                    )
    table("Scoring 24 files", "Job", "One worker", "Two workers", "Ratio", "Two threads")
    for (kind, output), (one, two, here) in times.items():
        size = sum(path.stat().st_size for path in (folder / kind).iterdir()) / 1e6
        rates = [f"{size / taken:.2f} MB/s" for taken in (one, two, here)]
        row(f"`{kind}`, {size:.0f} MB to `{output}`", *rates[:2], f"{one / two:.2f}×", rates[2])
