from itertools import product

import numpy as np
import pytest

from tallylm.interface import BUILT_IN_KINDS
from tallylm.testing import check_model

from support import TINY, prose
from unigram_plugin import Unigram

NEURAL_KINDS = ["gpt", "looped"]
TABLE_KINDS = [kind for kind in BUILT_IN_KINDS if kind not in NEURAL_KINDS]


@pytest.mark.parametrize("kind", TABLE_KINDS)
@pytest.mark.parametrize(
    ("tokens", "docs"),
    [
        *product(["char", "word", "bpe:300"], ["file", "line", "paragraph"]),
        ("byte", "line"),
        ("char+byte", "paragraph"),
    ],
)
def test_every_kind_keeps_the_contract(kind, tokens, docs):
    check_model(kind, tokens=tokens, docs=docs, bulk=20_000)


@pytest.mark.parametrize("kind", TABLE_KINDS)
def test_with_rows_too_wide_to_scan(kind):
    check_model(kind, prose()[:120_000].split("\n\n"), tokens="word")


@pytest.mark.parametrize("kind", TABLE_KINDS)
@pytest.mark.parametrize("texts", [["a"], ["a b", "a c"], ["a b"] * 1000, ["one\ntwo\nthree"]])
def test_on_tiny_and_repetitive_text(kind, texts):
    check_model(kind, texts, bulk=1000)


@pytest.mark.parametrize("kind", NEURAL_KINDS)
@pytest.mark.parametrize(
    ("tokens", "docs"), [("char+byte", "file"), ("word", "line"), ("bpe:300", "paragraph")]
)
def test_transformers_keep_it_past_their_context(kind, tokens, docs):
    check_model(kind, tokens=tokens, docs=docs, bulk=2000, **TINY)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt", {"preset": "nanogpt-gpu", "layers": 2, "batch": 4}),
        ("looped", {"preset": "reference", "kv_heads": 1, "expert_hidden": 8, "batch": 4}),
    ],
)
def test_published_designs_keep_it(kind, options):
    check_model(kind, tokens="word", bulk=2000, warmup=0, rate=0.02, **TINY, **options)


@pytest.mark.parametrize("texts", [["a"], ["a b"] * 1000])
def test_a_transformer_on_tiny_and_repetitive_text(texts):
    check_model("gpt", texts, bulk=0, **TINY)


def test_a_plug_in():
    check_model("unigram_plugin:Unigram")


class Unnormalised(Unigram):
    def next_log_probs(self):
        return self.logs + 0.01


class Peeking(Unigram):
    def log_probs(self, docs):
        return self.logs[docs.tokens] + 0.01 * np.roll(docs.tokens, -1)


@pytest.mark.parametrize(("kind", "rule"), [(Unnormalised, "sums to 1"), (Peeking, "step path")])
def test_a_broken_kind_is_caught(kind, rule):
    with pytest.raises(AssertionError, match=rule):
        check_model(kind)
