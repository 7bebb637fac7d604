"""What each kind of `ram` neuron adds, on validation text."""

import math
import re

import tallylm
from benchmarks.tools import row, shakespeare, table, wikitext
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed

KINDS = {
    "n-grams": r"(1(-\d+)?)?",
    "skips": r"[\d -]*",
    "classes": r"[\d :-]*",
    "derived fields": r"(?!.*once).*",
    "counting once": r".*",
}
LIMITS = re.compile(r" ?\b(min|max|continuation)(:\d+)?")


def run(options, folder):
    text = shakespeare()[0]
    letters = losses("char", text[:900_000], text[900_000:])
    words = losses("word", wikitext("train"), wikitext("valid").read_text("utf-8"))
    table(
        "Each row adds to the last", "Neurons", "Tiny Shakespeare, nats", "WikiText-2, perplexity"
    )
    for name, loss in words.items():
        row(name, f"{letters[name]:.3f}", f"{math.exp(loss):.1f}")


def losses(tokens, train, valid):
    model = tallylm.fit(train, tokens=tokens)
    docs, full = model.tokenizer.encode(Framed(Texts.of([valid]))).documents, dict(model.wiring())
    wirings = {
        name: full
        | {
            "counted": [n for n in full["counted"] if re.fullmatch(kind, LIMITS.sub("", n))],
            "recent": [],
        }
        for name, kind in KINDS.items()
    }
    wirings |= {"recency": full, "the vector neuron": full | {"vectors": 128}}
    known = {repr(full): -model.log_probs(docs).mean()}
    for wiring in wirings.values():
        if repr(wiring) not in known:
            rewired = tallylm.fit(train, tokens=tokens, wiring=wiring)
            known[repr(wiring)] = -rewired.log_probs(docs).mean()
    return {name: known[repr(wiring)] for name, wiring in wirings.items()}
