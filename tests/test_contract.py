import numpy as np
import pytest

from tallylm.interface import BUILT_IN_KINDS
from tallylm.testing import check_model

from support import prose
from unigram_plugin import Unigram


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
@pytest.mark.parametrize("tokens", ["char", "byte", "char+byte", "word", "bpe:300"])
@pytest.mark.parametrize("docs", ["file", "line", "paragraph"])
def test_every_kind_keeps_the_contract(kind, tokens, docs):
    check_model(kind, tokens=tokens, docs=docs)


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_with_rows_too_wide_to_scan(kind):
    check_model(kind, prose()[:120_000].split("\n\n"), tokens="word")


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
@pytest.mark.parametrize("texts", [["a"], ["a b", "a c"], ["a b"] * 1000, ["one\ntwo\nthree"]])
def test_on_tiny_and_repetitive_text(kind, texts):
    check_model(kind, texts)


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
