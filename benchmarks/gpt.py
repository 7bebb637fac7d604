"""Our default `gpt` against nanoGPT's recipes, on Tiny Shakespeare."""

import time

import torch

import tallylm
from benchmarks.tools import row, shakespeare, table


def run(options, folder):
    train, test = shakespeare()
    tallylm.fit(train[:2000], "gpt", tokens="char", steps=1)  # leaves out imports and compiling
    columns = "Parameters", "Seconds to fit", "Nats, nanoGPT's way", "Nats, `eval`", "Bits a byte"
    table("`gpt` on Tiny Shakespeare", "Preset", "Tokens", *columns)
    runs = [("nanogpt-cpu", "char"), ("default", "char"), ("default", None)]
    for preset, tokens in runs + [("nanogpt-gpu", "char")] * torch.cuda.is_available():
        started = time.perf_counter()
        model = tallylm.fit(train, "gpt", tokens=tokens, preset=preset)
        seconds, facts = time.perf_counter() - started, model.info()
        # nanoGPT scores every position of a window, each from the tokens before it there.
        blocks = model.evaluate(test, window=facts["context"] + 1, stride=facts["context"])
        result = model.evaluate(test)
        losses = blocks.cross_entropy, result.cross_entropy, result.bits_per_byte
        sizes = f"{facts['parameters']:,}", f"{seconds:.0f}"
        row(preset, facts["tokenizer"], *sizes, *(f"{loss:.3f}" for loss in losses))
