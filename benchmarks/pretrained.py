"""GPT-2 on the raw WikiText-2 test text, and what Hugging Face's own method changes."""

import numpy as np
import torch

import tallylm
from benchmarks.tools import GPT2, WINDOW, row, table, tokens_of
from tallylm.tasks import datasets

STRETCHES, LINES = 6, 40


def run(options, folder):
    path = datasets.fetch("wikitext-2-raw/wiki.test.raw")
    model = tallylm.load(GPT2)
    result = model.evaluate(path, window=WINDOW)
    table("GPT-2 small on raw WikiText-2", "Tokens", "Perplexity", "Bits a byte", "Accuracy")
    figures = f"{result.perplexity:.2f}", f"{result.bits_per_byte:.3f}", f"{result.accuracy:.1%}"
    row(f"{result.tokens:,}", *figures)
    methods(model, path.read_text("utf-8").splitlines(keepends=True))


def methods(model, lines):
    """The same lines, scored by direct calls with each difference in turn."""
    starts = np.linspace(0, len(lines) - LINES, STRETCHES).astype(int)
    rows = [line for start in starts for line in lines[start : start + LINES]]
    joined = "\n\n".join("" if row.isspace() else row for row in rows)
    table(f"{len(rows)} of its lines", "Method", "Tokens scored", "Perplexity")
    for name, text, lead in [
        ("Ours", "".join(rows), [model.core.start_token]),
        ("No start token, and a block's first token skipped", "".join(rows), []),
        ("Also rows joined with blank lines: Hugging Face's", joined, []),
    ]:
        tokens, logs = tokens_of(model, text).tolist(), []
        for start in range(0, len(tokens), WINDOW):
            block = lead + tokens[start : start + WINDOW]
            with torch.no_grad():
                logits = model.core.network.cpu()(torch.tensor([block[:-1]])).logits[0]
            logs += logits.log_softmax(1)[range(len(block) - 1), block[1:]].tolist()
        row(name, f"{len(logs):,}", f"{np.exp(-np.mean(logs)):.2f}")
