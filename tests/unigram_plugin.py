"""A model kind from outside the package, as the manual shows it."""

import numpy as np

from tallylm.interface import Stored


class Unigram:
    default_tokens = "char"
    default_docs = "file"

    def __init__(self, tokenizer, logs):
        self.tokenizer, self.logs = tokenizer, logs

    @classmethod
    def fit(cls, docs, tokenizer, *, seed, added=1.0):
        counts = np.bincount(docs.tokens[docs.predicted()], minlength=len(tokenizer)) + added
        return cls(tokenizer, np.log(counts / counts.sum()))

    @classmethod
    def restore(cls, stored, tokenizer):
        return cls(tokenizer, stored.arrays["logs"])

    def stored(self):
        return Stored(arrays={"logs": self.logs})

    def log_probs(self, docs):
        return self.logs[docs.tokens]

    def start(self):
        return self

    def next_log_probs(self):
        return self.logs

    def push(self, token):
        pass

    def rewind(self, count):
        pass
