"""The classifier and `select` beside fastText and scikit-learn. It needs the labelled sets.

Every side has one thread. A set with one file is tested in five folds, by row number modulo 5.
"""

import json
import lzma
import time
from functools import partial

import numpy as np

import tallylm
from benchmarks.tools import TALLYLM, peak_bytes, process, row, seconds, table
from tallylm.tasks import datasets

SETS = ["tq-is", "sms", "r8", "20ng", "languages"]
FOLDS, EXAMPLES = 5, 100


def run(options, folder):
    names = options.only.split(",") if options.only else [*SETS, "svm", "select", "scaling"]
    tallylm.fit(["a b", "c d"], labels=[0, 1]).classify("a")  # this compiles
    if sets := [name for name in names if name in SETS]:
        accuracies = "Accuracy", "fastText", "Word SVM", "Character SVM", "Calibration error"
        times = "Fit, s", "fastText's", "MB/s", "fastText's", "Ratio", "File, MB"
        table("Classifying", "Set", *accuracies, *times)
        for name in sets:
            classifying(name, folder, options.repeats, "svm" in names)
    if "select" in names:
        selecting()
    if "scaling" in names:
        scaling(folder)


def read(name):
    if not (path := datasets.find(f"labelled/{name}.jsonl.xz")):
        return None
    with lzma.open(path) as lines:
        records = list(map(json.loads, lines))
    return [np.array([record[field] for record in records], object) for field in ("text", "label")]


def splits(name):
    """Training texts and labels, then test texts and labels."""
    if not (whole := read(name)):
        yield *read(f"{name}.train"), *read(f"{name}.test")
        return
    for fold in range(FOLDS):
        is_test = np.arange(len(whole[0])) % FOLDS == fold
        yield *(each[~is_test] for each in whole), *(each[is_test] for each in whole)


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def fit_fasttext(name, texts, labels, folder):
    """Its rows are shuffled and its newlines removed, outside the timing."""
    import fasttext

    order = np.random.default_rng(0).permutation(len(texts))
    lines = (f"__label__{labels[i]} {' '.join(texts[i].split())}\n" for i in order)
    (path := folder / "train.txt").write_text("".join(lines), "utf-8")
    features = {"minn": 2, "maxn": 4} if name == "languages" else {"wordNgrams": 2}
    settings = {"epoch": 25, "lr": 0.5, "dim": 16, "thread": 1, "verbose": 0, **features}
    return timed(partial(fasttext.train_supervised, str(path), **settings))


def svm(texts, labels, tests, **features):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    pipeline = make_pipeline(TfidfVectorizer(sublinear_tf=True, **features), LinearSVC())
    return pipeline.fit(texts, labels).predict(tests)


def classifying(name, folder, repeats, with_svms):
    hits, errors, times, size = [], [], np.zeros(4), 0
    for texts, labels, tests, truth in splits(name):
        ours, fitting = timed(partial(tallylm.fit, texts, labels=labels, threads=1))
        peer, peer_fitting = fit_fasttext(name, texts, labels, folder)
        tests, lines = tests.tolist(), [" ".join(text.split()) for text in tests]
        calls = partial(ours.classify, tests, threads=1), partial(peer.predict, lines)
        times += fitting, peer_fitting, *seconds(repeats, *calls)
        size += len("".join(tests).encode()) / 1e6
        found = [calls[0]().label, [each[0].removeprefix("__label__") for each in calls[1]()[0]]]
        # As a rule, words serve topics and characters serve the rest.
        if with_svms and name != "languages":
            found.append(svm(texts, labels, tests, ngram_range=(1, 2)))
        if with_svms and name != "20ng":
            found.append(svm(texts, labels, tests, analyzer="char", ngram_range=(1, 4)))
        hits.append(np.array(found, object) == truth)
        errors.append(ours.evaluate(tests, labels=truth).calibration_error)
    cells = [f"{100 * share:.2f}" for share in np.concatenate(hits, axis=1).mean(axis=1)]
    cells.insert(2 if name == "languages" else 4, "")
    fits, speeds = times[:2] / len(hits), size / times[2:]
    figures = [*(f"{each:.2f}" for each in fits), *(f"{each:.0f}" for each in speeds)]
    ratio = f"{speeds[0] / speeds[1]:.1f}×"
    accuracies = [*cells, "", ""][:4]
    row(
        f"`{name}`",
        *accuracies,
        f"{np.mean(errors):.3f}",
        *figures,
        ratio,
        f"{ours.size / 1e6:.0f}",
    )


def selecting():
    """From the test file of 20 Newsgroups, by each group's first training posts and true share."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts, labels, pool, truth = next(splits("20ng"))
    vectorizer = TfidfVectorizer(sublinear_tf=True).fit(pool)
    vectors, results = vectorizer.transform(pool), []
    for group in np.unique(labels):
        examples, wanted = texts[labels == group][:EXAMPLES], truth == group
        select = partial(tallylm.select, pool, like=examples, keep=wanted.mean(), threads=1)
        report, taken = timed(select)
        centroid = np.asarray(vectorizer.transform(examples).mean(axis=0) - vectors.mean(axis=0))
        nearest = np.argsort(-(vectors @ centroid.ravel()))[: wanted.sum()]
        results.append((wanted[report.mask].mean(), wanted[nearest].mean(), taken))
    table("Selecting", "Mean precision", "TF-IDF centroid less the pool's", "Seconds a group")
    row(*(f"{mean:.3f}" for mean in np.mean(results, axis=0)))


def scaling(folder):
    """Whole commands, on a quarter of the training posts, each copy with its words rotated."""
    texts, labels = (each[::4] for each in read("20ng.train"))
    table("Ten times the input", "MB", "Fit, s", "Classify, s", "Its peak memory, MB")
    for copies in (1, 10):
        with (path := folder / "posts.jsonl").open("w") as file:
            for turn in range(copies):
                for words, label in zip(map(str.split, texts), labels, strict=True):
                    text = " ".join(words[turn:] + words[:turn])
                    print(json.dumps({"text": text, "label": label}), file=file)
        fit = process(*TALLYLM, "fit", path, "--label", "label", "-o", folder / f"{copies}.tally")
        classify = *TALLYLM, "classify", folder / "1.tally", path, "-o", folder / "out.jsonl"
        times = (f"{each:.1f}" for each in seconds(1, fit, process(*classify)))
        row(f"{path.stat().st_size / 1e6:.0f}", *times, f"{peak_bytes(*classify) / 1e6:.0f}")
