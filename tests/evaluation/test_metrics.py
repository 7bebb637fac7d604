import math

import numpy as np
import pytest

import tallylm
from tallylm.interface import BUILT_IN_KINDS

from support import briefly, encode, held_out_prose, jsonl, prose, write


@pytest.fixture(scope="module")
def unigram():
    """a 4/8, b 2/8, newline 1/8, unknown 1/8."""
    return tallylm.fit("aaab", "unigram_plugin:Unigram")


def test_figures_worked_by_hand(unigram):
    result = unigram.evaluate("aab\n")
    assert (result.tokens, result.bytes, result.oov) == (4, 4, 0)
    assert result.cross_entropy == pytest.approx(7 / 4 * math.log(2))
    assert result.perplexity == pytest.approx(2 ** (7 / 4))
    assert result.bits_per_byte == pytest.approx(7 / 4)
    assert result.accuracy == 0.5


def test_documents_are_weighted_by_their_tokens(unigram):
    result = unigram.evaluate(["b", "a" * 100])
    assert result.cross_entropy == pytest.approx(102 / 101 * math.log(2))


def test_end_markers_and_blank_lines_count_once(unigram, here):
    for text in ("a\n\nb\n", "a\n\nb", "\ufeffa\r\n\r\nb\r\n"):
        result = unigram.evaluate(write("a.txt", text), docs="line")
        assert (result.tokens, result.bytes) == (5, 5)
        assert result.bits_per_byte == pytest.approx(12 / 5)


@pytest.mark.parametrize(("window", "stride"), [(1, None), (7, None), (16, 5), (16, 1), (999, 9)])
def test_windows_score_each_token_once_with_the_context_that_they_allow(ram, window, stride):
    text = held_out_prose()[:60]
    steps = [ram.next_log_probs(text[:i], window=window, stride=stride) for i in range(60)]
    tokens = encode(ram, text).tokens
    result = ram.evaluate(text, window=window, stride=stride)
    assert result.tokens == 60
    assert result.cross_entropy == pytest.approx(
        -np.mean(np.array(steps)[range(60), tokens]), abs=1e-5
    )
    assert result.accuracy == np.mean(np.argmax(steps, axis=1) == tokens)


def test_a_block_starts_with_no_context(ram):
    text = held_out_prose()[:100].encode("ascii", "replace").decode()
    apart = ram.evaluate([text[:40], text[40:80], text[80:]])
    assert ram.evaluate(text, window=40).cross_entropy == pytest.approx(apart.cross_entropy)


def test_a_stream_model_scores_a_record_between_newlines(ram):
    expected = ram.with_options(recency=False).log_probs(encode(ram, "\nsome text\n"))[1:].sum()
    assert ram.score(["some text", "some text\n"]).log_prob == pytest.approx([expected] * 2)


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_a_line_model_scores_a_record_as_the_sum_of_its_lines(kind):
    model = tallylm.fit(prose()[:5000], kind, docs="line", **briefly(kind))
    whole, parts = model.score(["the name\n\nis bound"]), model.score(["the name", "", "is bound"])
    assert whole.log_prob == pytest.approx(parts.log_prob.sum())
    assert whole.tokens == parts.tokens.sum()
    assert model.evaluate("the name\n\nis bound", docs="file").bytes == 19


def test_records_have_an_end_marker_of_their_own(here):
    model = tallylm.fit(write("a.jsonl", jsonl([{"text": f"a\nb{n}"} for n in range(10)])), "beam")
    assert model.vocabulary[model.next_log_probs("a").argmax()] == "\n"
    assert model.vocabulary[model.next_log_probs("a\nb3").argmax()] == "</s>"


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_a_small_vocabulary_is_not_rewarded(kind):
    scores = tallylm.fit(["a"], kind, tokens="word", **briefly(kind)).score(["x y z"])
    assert scores.oov == 3
    assert np.isfinite(scores.log_prob)
    assert 6 < scores.bits_per_byte < np.inf


def test_blank_records_keep_their_place_with_no_rates(beam):
    scores = beam.score(["a", "", " \t", "\u3000\u00a0\n\n", "b"])
    assert np.isnan(scores.bits_per_byte).tolist() == [False, True, True, True, False]
    assert np.isnan(scores.lm_perplexity).sum() == 3
    assert len(beam.score([])) == 0


def test_a_long_document_is_summed_in_float64():
    model = tallylm.fit("a a a b", "unigram_plugin:Unigram", tokens="word")
    assert model.score("a " * 2_000_000).log_prob == pytest.approx(
        2_000_003 * -math.log(2), rel=1e-9
    )


def test_the_result_says_how_much_the_model_has_seen(beam, here):
    assert beam.evaluate(prose()[:60_000].split("\n")[::-3]).seen == 1
    assert beam.evaluate(write("a.txt", prose()[:30_000]), docs="line").seen > 0.99
    assert beam.evaluate(prose()[50_000:70_000]).seen == pytest.approx(0.5, abs=0.1)
    assert beam.evaluate(held_out_prose()).seen < 0.1
    assert tallylm.fit(["a b", "a c"]).evaluate(["a b", "a c"]).seen == 1
