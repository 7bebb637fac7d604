import lzma

import numpy as np
import pytest

import tallylm

from support import held_out_prose, prose, public, shakespeare


@pytest.fixture
def one_pass(monkeypatch):
    """For tests that compare two fits, and need neither to be at its best."""
    monkeypatch.setattr("tallylm.models.ram.fitting._MOST_PASSES", 1)


def test_tiny_shakespeare():
    train, test = shakespeare()
    model = tallylm.fit(train, tokens="char")
    assert model.evaluate(test, window=256).cross_entropy <= 1.415
    assert model.evaluate(test).cross_entropy <= 1.30


@pytest.mark.parametrize("size", [1_000, 10_000, 100_000])
def test_beats_beam_on_little_text(size):
    train, test = shakespeare()
    ram, beam = (
        tallylm.fit(train[:size], kind, tokens="char", vocab_from=train).evaluate(
            test, recency=False
        )
        for kind in ("ram", "beam")
    )
    assert ram.cross_entropy < beam.cross_entropy


def test_words_of_wikitext():
    """A little of it. The benchmarks fit it all."""
    train, test = (
        public(f"wikitext-2/wiki.{part}.tokens").read_text() for part in ("train", "valid")
    )
    models = (tallylm.fit(train[:300_000], kind, tokens="word") for kind in ("ram", "kn"))
    ram, kn = (model.evaluate(test[:50_000]).bits_per_byte for model in models)
    assert ram < 0.93 * kn


def test_beats_xz(ram):
    train, test = prose()[:60_000], held_out_prose()
    extra = len(lzma.compress((train + test).encode())) - len(lzma.compress(train.encode()))
    result = ram.evaluate(test)
    assert result.bits_per_byte * result.bytes < 0.85 * 8 * extra


def test_a_hundred_bytes_are_enough():
    result = tallylm.fit(prose()[:100]).evaluate(held_out_prose(), recency=False)
    assert result.bits_per_byte < 7


def test_the_reported_held_out_loss_is_near_that_on_new_text(ram):
    reported = ram.info()["held_out"]["cross_entropy"]
    assert reported == pytest.approx(ram.evaluate(held_out_prose()).cross_entropy, rel=0.3)
    assert reported > 1.5 * ram.evaluate(prose()[:10_000]).cross_entropy


@pytest.mark.parametrize(("tokens", "docs"), [("char", "file"), ("word", "file"), ("char", "line")])
@pytest.mark.usefixtures("one_pass")
def test_every_file_twice_changes_nothing(tokens, docs):
    files = [prose()[start : start + 3000] for start in range(0, 60_000, 3000)]
    once, twice = (
        tallylm.fit(texts, tokens=tokens, docs=docs).evaluate(held_out_prose()).cross_entropy
        for texts in (files, files * 2)
    )
    assert twice == pytest.approx(once, abs=0.02)


@pytest.mark.parametrize("docs", ["file", "line"])
@pytest.mark.usefixtures("one_pass")
def test_small_files_twice_in_any_order_change_little(docs):
    files = [prose()[start : start + 300] for start in range(0, 60_000, 300)]
    shuffled = [files[n % len(files)] for n in np.random.default_rng(0).permutation(2 * len(files))]
    once, twice = (
        tallylm.fit(texts, docs=docs).evaluate(held_out_prose()).cross_entropy
        for texts in (files, shuffled)
    )
    assert twice == pytest.approx(once, abs=0.05)


@pytest.mark.parametrize("tokens", ["char", "word"])
@pytest.mark.usefixtures("one_pass")
def test_short_lines_twice_in_any_order_change_little(tokens):
    lines = [line[:22] for line in prose()[:70_000].split("\n")]
    twice = [*lines, *np.random.default_rng(0).permutation(lines).tolist()]
    test = [line[:22] for line in held_out_prose().split("\n")]
    losses = [
        tallylm.fit(texts, tokens=tokens, docs="line").evaluate(test).cross_entropy
        for texts in (lines, twice)
    ]
    assert losses[1] == pytest.approx(losses[0], abs=0.02)


def test_text_that_quotes_itself_is_predicted_as_such():
    """As code repeats its boilerplate: the gate must learn to trust a long match."""
    rng, notices = np.random.default_rng(0), [prose()[n : n + 300] for n in range(0, 9000, 300)]
    fresh = [prose()[n : n + 400] for n in range(10_000, 90_000, 400)]
    model = tallylm.fit("".join(part + notices[rng.integers(30)] for part in fresh))
    assert model.evaluate(notices[3]).bits_per_byte < 0.3


def test_repeated_gibberish_scores_worse_than_fluent_text(ram):
    texts = ["xq zvk wj " * 200, "The value of the expression is returned to the caller."]
    junk, fluent = ram.score(texts).bits_per_byte
    assert junk > 2 * fluent
    cached = ram.score(texts, recency=True)
    assert cached.log_prob[0] > ram.score(texts).log_prob[0] / 2
    assert cached.bits_per_byte[0] > 2 * fluent


def test_unknown_words_are_expected_about_as_often_as_they_come():
    model, text = tallylm.fit(prose()[:60_000], tokens="word"), held_out_prose()
    cuts = [position for position, character in enumerate(text[:3000]) if character == " "]
    expected = np.mean([np.exp(model.next_log_probs(text[:cut])[0]) for cut in cuts[::8]])
    result = model.evaluate(text[:3000])
    assert 0.4 < expected / (result.oov / result.tokens) < 2.5


def test_separate_strings_teach_where_a_line_ends():
    model = tallylm.fit([f"order {n} is sent" for n in range(300)])
    assert np.exp(model.next_log_probs("order 7 is sent")[ord("\n")]) > 0.9


def test_the_seed_decides_the_model():
    first, second = (
        tallylm.fit(prose()[:9000], seed=seed).score("a b").log_prob for seed in (1, 2)
    )
    assert first != second


def test_characters_that_the_vocabulary_lacks_are_learned_from_the_document(monkeypatch):
    rng = np.random.default_rng(0)

    def text(first, size):
        words = rng.integers(first, first + 400, (300, 2))
        return "".join(map(chr, words[rng.zipf(1.2, size) % 300].ravel()))

    train, test = text(0x4E00, 15_000), text(0x6E00, 3000)
    shown = tallylm.fit(train).evaluate(test).bits_per_byte
    monkeypatch.setattr("tallylm.models.ram.fitting._FOLDS_WITH_UNSEEN", 0)
    assert shown < 0.9 * tallylm.fit(train).evaluate(test).bits_per_byte


@pytest.mark.parametrize("length", [40, 300, 3000])
def test_short_documents_prepare_a_model_for_a_long_one(length):
    texts = [prose()[start : start + length] for start in range(0, 10 * length + 9000, length)]
    model, text = tallylm.fit(texts, docs="file"), held_out_prose()
    whole, windowed = (model.evaluate(text, window=size).cross_entropy for size in (None, 300))
    assert whole < windowed
