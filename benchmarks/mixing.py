"""GPT-2 mixed with `ram` on the word-level WikiText-2 files."""

from dataclasses import replace

import numpy as np

import tallylm
from benchmarks.tools import GPT2, WINDOW, row, table, tokens_of, wikitext
from tallylm.interface import LanguageModel, TokenScores
from tallylm.models.mixture.gate import CONFIDENCE
from tallylm.text.documents import Documents


class Remembering(LanguageModel):
    """GPT-2 is the slow part, so each block goes through it once."""

    def __init__(self, model):
        self.tokenizer, self.model, self.known = model.tokenizer, model, {}

    def start(self):
        return self.model.start()

    def score_tokens(self, docs, top_k=CONFIDENCE):
        assert top_k is CONFIDENCE
        for tokens in docs:
            if tokens.tobytes() not in self.known:
                self.known[tokens.tobytes()] = self.model.score_tokens(
                    Documents.of([tokens]), top_k
                )
        return TokenScores.join(self.known[tokens.tobytes()] for tokens in docs)

    def log_probs(self, docs):
        return self.score_tokens(docs).log_probs


def run(options, folder):
    gpt2, ram = tallylm.load(GPT2), tallylm.fit(wikitext("train"), tokens=GPT2)
    gpt2 = replace(gpt2, core=Remembering(gpt2.core))
    models = {"GPT-2 small": gpt2, "`ram`": ram}
    for name, fixed in (("Fixed blend", True), ("By confidence", False)):
        tuning = {"window": WINDOW, "tune_tokens": 20_000, "fixed": fixed}
        models[name] = tallylm.mix([gpt2, ram], wikitext("valid"), **tuning)
    tokens = tokens_of(gpt2, wikitext("test").read_text("utf-8"))
    docs = Documents.of([tokens[at : at + WINDOW] for at in range(0, len(tokens), WINDOW)])
    table(f"{len(docs.tokens):,} test tokens", "Model", "Perplexity", "Against GPT-2")
    baseline = np.exp(-gpt2.log_probs(docs).mean())
    for name, model in models.items():
        perplexity = np.exp(-model.log_probs(docs).mean())
        row(name, f"{perplexity:.2f}", f"{perplexity / baseline - 1:+.1%}")
    hits = gpt2.core.score_tokens(docs).top_tokens[:, 0] == docs.tokens
    print(f"\nGPT-2's accuracy is {hits.mean():.1%}.")
