"""Loss by training size, and the gain from each tenfold step."""

import tallylm
from benchmarks.tools import row, shakespeare, table, wikitext

KINDS = {"beam": {}, "kn": {"order": 7, "docs": "file"}, "ram": {}, "gpt": {}}


def run(options, folder):
    wiki = wikitext("train").read_text("utf-8"), wikitext("test").read_text("utf-8")[:100_000]
    for name, (train, test) in {"Tiny Shakespeare": shakespeare(), "WikiText-2": wiki}.items():
        table(f"{name}: nats a character, and the gain", "Characters", *KINDS)
        alphabet, before = "".join(sorted(set(train + test))), {}
        for size in (10**power for power in range(3, 8) if 10**power <= len(train)):
            cells = []
            for kind, settings in KINDS.items():
                model = tallylm.fit(
                    train[:size], kind, tokens="char", vocab_from=alphabet, **settings
                )
                loss = model.evaluate(test, recency=False).cross_entropy
                cells.append(
                    f"{loss:.3f}" + (f" ({before[kind] - loss:.2f})" if size > 1000 else "")
                )
                before[kind] = loss
            row(f"{size:,}", *cells)
