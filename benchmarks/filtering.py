"""How well each model finds Wikipedia paragraphs among other things."""

from pydoc_data.topics import topics

import numpy as np

import tallylm
from benchmarks.tools import row, shakespeare, table, wikitext
from tallylm.text.documents import Texts
from tallylm.text.filler import degenerate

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


def run(options, folder):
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
        for name, rank in (
            (f"`{kind}`, score alone", plain),
            (f"`{kind}`, as `filter` ranks", filtered),
        ):
            good = rank(model, wanted)
            row(name, *(f"{area(good, rank(model, texts)):.3f}" for texts in unwanted.values()))


def long_paragraphs(text, rng):
    """Punctuation is spaced as WikiText spaces it, so that spacing does not give them away."""
    spaced = text.translate({ord(mark): f" {mark} " for mark in ',.;:!?()"'})
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in spaced.split("\n\n"))
    return rng.permutation([part for part in paragraphs if len(part.split()) >= 30])[: EACH // 2]


def plain(model, texts):
    return model.score(list(map(str, texts))).bits_per_byte


def filtered(model, texts):
    return np.where(degenerate(Texts.of(texts)), np.inf, plain(model, texts))


def area(good, bad):
    """The chance that a wanted text ranks before an unwanted one."""
    return (good[:, None] < bad).mean() + (good[:, None] == bad).mean() / 2
