"""How well each model finds Wikipedia paragraphs among other text, and good pages in a crawl."""

import json
import lzma
import unicodedata
from itertools import cycle
from pydoc_data.topics import topics

import numpy as np

import tallylm
from benchmarks.tools import row, shakespeare, table, wikitext
from tallylm.tasks import datasets

EACH = 400
BOILERPLATE = [
    "Home | About us | Products | Contact | Log in",
    "We use cookies to improve your experience .",
    "Copyright 2019 . All rights reserved .",
    "Click here to subscribe to our newsletter",
    "Share this on social media",
    "Terms of use | Privacy policy | Site map",
    "Your basket is empty",
    "Read more",
    "Previous page 1 2 3 4 Next page",
    "Please enable scripts to view the comments .",
    "Posted by admin in News with 0 comments",
    "Sign up today and get free delivery on your first order !",
]
CRAWL, FOLDS = "labelled/tq-is.jsonl.xz", 5
FILLERS = [" " * 2000, "\n" + "*" * 2000, " Það er ekki hægt að segja ." * 80]


def run(options, folder):
    wikipedia(folder)
    real_crawl(folder)


def wikipedia(folder):
    rng = np.random.default_rng(0)
    lines = [line.strip() for line in wikitext("test").read_text("utf-8").splitlines()]
    paragraphs = list(rng.permutation([line for line in lines if len(line.split()) >= 30]))
    wanted, others = paragraphs[:EACH], paragraphs[EACH : 2 * EACH]
    prose = [
        *long_paragraphs(shakespeare()[1], rng),
        *long_paragraphs("\n\n".join(topics.values()), rng),
    ]
    phrases = [" ".join(text.split()[5 : 5 + rng.integers(1, 6)]) for text in others]
    unwanted = {
        "Other prose": prose,
        "Shuffled words": [" ".join(rng.permutation(text.split())) for text in others],
        "Boilerplate": [
            " ".join(rng.permutation(BOILERPLATE)[: rng.integers(3, 9)]) for _ in others
        ],
        "Repeated junk": [f"{phrase} " * rng.integers(20, 200) for phrase in phrases],
    }
    unwanted["All"] = [text for texts in unwanted.values() for text in texts]
    table("Finding Wikipedia paragraphs: area under the ROC curve", "Ranked by", *unwanted)
    for kind in ("kn", "ram"):
        model = tallylm.fit(wikitext("train"), kind)
        found = np.array([areas(model, wanted, texts, folder) for texts in unwanted.values()])
        row(f"`{kind}`, score alone", *cells(found[:, 0]))
        row(f"`{kind}`, as `filter` ranks", *cells(found[:, 1]))


def real_crawl(folder):
    """TQ-IS: Icelandic web pages, by Jón Friðrik Daðason and Hrafn Loftsson (CC BY 4.0)."""
    path = datasets.find(CRAWL)
    if path is None:
        print(f"\nSkipped the real crawl: it needs $TALLYLM_DATA/{CRAWL}.")
        return
    pages = list(map(json.loads, lzma.decompress(path.read_bytes()).splitlines()))

    def texts(label, folds):
        return [
            p["text"] for n, p in enumerate(pages) if p["label"] == label and n % FOLDS in folds
        ]

    columns = "Plain", "Junk padded", "All in NFD"
    table("Finding good pages in TQ-IS: area under the ROC curve", "Tested on", *columns)
    by_fold = []
    for fold in range(FOLDS):
        model = tallylm.fit(texts("good", set(range(FOLDS)) - {fold}))
        good, junk = texts("good", {fold}), texts("junk", {fold})
        padded = [text + filler for text, filler in zip(junk, cycle(FILLERS))]
        trials = (good, junk), (good, padded), (decomposed(good), decomposed(junk))
        by_fold.append(np.array([areas(model, *trial, folder) for trial in trials]))
        row(f"Fold {fold}", *cells(by_fold[-1][:, 1]))
    alone, filtered = np.mean(by_fold, axis=0).T
    row("Mean", *cells(filtered))
    row("Mean, score alone", *cells(alone))


def decomposed(texts):
    return [unicodedata.normalize("NFD", text) for text in texts]


def long_paragraphs(text, rng):
    """Punctuation is spaced as WikiText spaces it, so that spacing does not give them away."""
    spaced = text.translate({ord(mark): f" {mark} " for mark in ',.;:!?()"'})
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in spaced.split("\n\n"))
    return rng.permutation([part for part in paragraphs if len(part.split()) >= 30])[: EACH // 2]


def areas(model, wanted, unwanted, folder):
    """The area under the curve by score alone, and with what `filter` refuses ranked last."""
    texts = list(map(str, [*wanted, *unwanted]))
    scores = model.score(texts).bits_per_byte
    source, kept = folder / "texts.jsonl", folder / "kept.jsonl"
    source.write_text("".join(json.dumps({"n": n, "text": t}) + "\n" for n, t in enumerate(texts)))
    model.filter(source, kept, keep=1.0)
    passed = [json.loads(line)["n"] for line in kept.read_bytes().splitlines()]
    filtered = np.full(len(texts), np.inf)
    filtered[passed] = scores[passed]
    return [area(*np.split(ranks, [len(wanted)])) for ranks in (scores, filtered)]


def area(good, bad):
    """The probability that a wanted text ranks before an unwanted one."""
    return (good[:, None] < bad).mean() + (good[:, None] == bad).mean() / 2


def cells(values):
    return [f"{value:.3f}" for value in values]
