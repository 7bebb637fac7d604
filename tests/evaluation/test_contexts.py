import math
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm.decoding.generation import state_after
from tallylm.evaluation.stepping import Stepper
from tallylm.text.prefixes import tokens_of

from support import SMALL_ARPA, prose, write

PETS = ["the cat sat", "the cat sat", "the cats ran", "the car ran", "a dog sat", "in to into"]


@pytest.fixture(scope="module", params=["char line", "byte file", "word line", "bpe:400 file"])
def model(request):
    tokens, docs = request.param.split()
    return tallylm.fit(prose()[:8000].splitlines(), "kn", order=3, tokens=tokens, docs=docs)


def step_sum(model, context, text):
    before = tokens_of(context, model.tokenizer, opened=True)
    state, total = state_after(model.running, before), 0.0
    for token in tokens_of(context + text, model.tokenizer, opened=True)[len(before) :]:
        total += state.next_log_probs()[token]
        state.push(token)
    return total


def test_by_hand_on_an_arpa_file(here):
    model = tallylm.load(write("small.arpa", SMALL_ARPA))
    logs = model.score([" b", " a", "b", ""], context="a", end=False).log_prob
    assert logs / math.log(10) == pytest.approx([-0.2, -0.125 - 0.25, -0.2, 0])
    assert model.score(" b", context="a").log_prob / math.log(10) == pytest.approx(-0.2 - 0.5)


def test_one_context_or_one_each(model):
    contexts, texts = ["the value", "", "zzz ☃ of"], [" of the", "The name", " qqq it"]
    expected = [step_sum(model, *pair) for pair in zip(contexts, texts, strict=True)]
    for given in (contexts * 10, iter(contexts * 10), np.array(contexts * 10)):
        logs = model.score(texts * 10, context=given, end=False).log_prob
        assert logs == pytest.approx(expected * 10)
    shared = model.score(texts[::2], context="if a", end=False).log_prob
    assert shared == pytest.approx([step_sum(model, "if a", text) for text in texts[::2]])


def test_a_context_and_its_text_add_up_to_the_whole(model):
    context, text = "the zzz\r\nis a ☃ value", " of qqq\nthe cafe\u0301"
    whole, first = model.score(context + text), model.score(context, end=False)
    second = model.score(text, context=context)
    for name in ("log_prob", "tokens", "oov"):
        assert getattr(first, name) + getattr(second, name) == pytest.approx(getattr(whole, name))
    assert model.score(text, context="").bits_per_byte == pytest.approx(
        model.score(text).bits_per_byte
    )


def test_without_an_end_a_last_newline_is_text(model):
    assert model.score("the\n", end=False).log_prob == pytest.approx(model.score("the").log_prob)


def test_part_of_a_word_leaves_the_words_that_start_so():
    model = tallylm.fit(PETS, "kn", order=2)
    probs = dict(zip(model.vocabulary, np.exp(model.next_log_probs("the")), strict=True))
    words = np.array([probs["cat"], probs["cats"], probs["car"]])
    scores = model.score(["t", "ts", "r"], context="the ca", end=False)
    assert np.exp(scores.log_prob) == pytest.approx(words / words.sum())
    assert scores.oov.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("context", "text"), [("the cat", "sat"), ("in", "to"), ("the", "zebra")])
def test_whole_words_need_no_space_between_them(context, text):
    model = tallylm.fit(PETS, "kn", order=2)
    assert np.ptp(model.score([text, " " + text], context=context).log_prob) == 0


@pytest.mark.parametrize("typed", ["", "v", "va", "val"])
def test_a_cut_among_subwords_keeps_the_odds_of_whole_words(typed):
    model = tallylm.fit(prose()[:20_000], "kn", order=3, tokens="bpe:600")
    words = ["value", "values", "valid", "valley"]
    whole = model.score([" " + word for word in words], context="of the", end=False).log_prob
    rests = [word.removeprefix(typed) for word in words]
    cut = model.score(rests, context="of the " + typed, end=False).log_prob
    assert np.ptp(cut - whole) < 1e-9
    assert (whole < cut).all()
    assert np.exp(cut[[0, 2, 3]]).sum() <= 1


@pytest.mark.parametrize("context", [["a"], ["a", "b", "c"], ["a", None], 3])
def test_contexts_must_match_the_texts(model, context):
    with pytest.raises(tallylm.TallyError, match="a string for each text"):
        model.score(["x", "y"], context=context)


def test_one_line_scores_exactly_as_in_a_batch(model):
    lines = ["the value", "zzz ☃", "cafe\u0301", "<s> a </s>", "a" + " " * 40, "ab" * 90, " ", ""]
    lines += ["a\nb", "a\tb\r\n", "\ufeffa", "\tthe\t\tvalue", "      the  value"]
    together = model.score(lines * 2).columns()
    for number, line in enumerate(lines):
        for name, column in model.score(line).columns().items():
            np.testing.assert_array_equal(column, together[name][number : number + 1], strict=True)


@pytest.mark.parametrize("text", ["\ufeffthe  cafe\u0301 😀\r\n\r\nof 名字\n", "a", " a "])
@pytest.mark.parametrize("context", ["", "one\nthe val"])
def test_offsets_are_in_the_string_as_it_was_given(model, text, context):
    tokens = model.token_scores(text, context=context, end=True)
    assert all(token.text == text[token.start : token.end] for token in tokens)
    assert sum(token.log_prob for token in model.token_scores(text, context=context)) == (
        pytest.approx(model.score(text, context=context, end=False).log_prob[0])
    )
    if model.tokenizer.spec == "word":
        words = [token.text.strip("\ufeff") for token in tokens if token.text.strip()]
        assert words == text.strip("\ufeff").split()
    else:
        assert [token.end for token in tokens] == list(accumulate(len(t.text) for t in tokens))
        assert tokens[-1].end == len(text)


def test_alternatives_are_the_likeliest_tokens(model, ram):
    for each in (model, ram):
        state = state_after(each.with_options(recency=False).running, [each.tokenizer.end])
        for token in each.token_scores("the value of qq", top=4):
            logs = state.next_log_probs()
            listed = [other.log_prob for other in token.top]
            assert listed == pytest.approx(np.sort(logs)[:-5:-1], abs=1e-4)
            assert listed == pytest.approx(logs[[other.id for other in token.top]], abs=1e-4)
            assert all(o.log_prob == token.log_prob for o in token.top if o.id == token.id)
            state.push(token.id)


@pytest.mark.parametrize("name", ["ram", "ram-trees"])
def test_a_few_next_tokens_score_as_in_the_whole_distribution(name):
    model = tallylm.load(Path(__file__).parents[1] / "released" / "2" / f"{name}.tally")
    assert len(model.tokenizer) > 32  # or even a few would come from the whole
    stepper = Stepper(model.start())
    stepper.set_context([model.tokenizer.end, 5, 9])
    for tokens in ([], [7], [9, 3], range(len(model.tokenizer))):
        found = stepper.log_probs_of(chosen := np.array(tokens, np.int64))
        assert found == pytest.approx(stepper.state.next_log_probs()[chosen], abs=1e-4)
