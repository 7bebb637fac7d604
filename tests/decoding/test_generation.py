import itertools

import numpy as np
import pytest

import tallylm
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Continuation, Dry
from tallylm.decoding.sampler import Sampler, WholeVocabulary
from tallylm.interface import ALL_TOKENS, BUILT_IN_KINDS

from support import briefly, prose, sentences

SEQUENCE_KINDS = [kind for kind in BUILT_IN_KINDS if "clusters" not in kind]
PROBS = np.random.default_rng(0).dirichlet(np.full(64, 0.7))
SETTINGS = [
    {"temperature": 1},
    {"temperature": 0.5},
    {"temperature": 1.6},
    {"temperature": 0},
    {"temperature": 1, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.2},
    {"temperature": 0.9, "top_k": 30, "top_p": 0.7, "min_p": 0.1},
    {"temperature": 2, "top_k": 9},
]


def expected(probs, temperature, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-probs)[: top_k if temperature else 1]
    weights = probs[order] ** (1 / (temperature or 1))
    weights /= weights.sum()
    kept = (np.cumsum(weights) - weights < top_p) & (weights >= min_p * weights[0])
    return np.bincount(order[kept], weights[kept], len(probs)) / weights[kept].sum()


def flat(group, min_prob):
    return np.arange(64), PROBS.copy()


def in_eights(group, min_prob):
    blocks = PROBS.reshape(8, 8)
    if group != ALL_TOKENS:
        return np.arange(8) + 8 * (-2 - group), blocks[-2 - group] / blocks[-2 - group].sum()
    parts = [
        (np.arange(8) + 8 * n, block)
        if block.sum() >= min_prob * 0.5
        else ([-2 - n], [block.sum()])
        for n, block in enumerate(blocks)
    ]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def assert_draws_follow(outcomes, probs, settings, draws):
    sampler, wanted = Sampler(Sampling(**settings), 0), expected(probs, **settings)
    drawn = [sampler.choose(outcomes, -1)[0] for _ in range(draws)]
    counts = np.bincount(drawn, minlength=len(probs))
    assert not counts[wanted == 0].any()
    assert (np.abs(counts - draws * wanted) <= 4.5 * np.sqrt(draws * wanted) + 3).all()


@pytest.mark.parametrize("outcomes", [flat, in_eights])
@pytest.mark.parametrize("settings", SETTINGS)
def test_draws_follow_the_definition(outcomes, settings):
    assert_draws_follow(outcomes, PROBS, settings, 6000)


@pytest.fixture(scope="module")
def tree():
    return tallylm.fit(sentences(800, words=300), tokens="word")


@pytest.mark.parametrize("settings", SETTINGS)
def test_drawing_down_the_tree_follows_the_whole_distribution(tree, settings):
    state = tree.start()
    assert_draws_follow(state.outcomes, np.exp(state.next_log_probs()), settings, 3000)


@pytest.mark.parametrize("settings", SETTINGS)
def test_grouping_a_large_vocabulary_changes_no_draw(settings):
    probs = np.random.default_rng(0).permutation(1 / np.arange(1, 3001) ** 1.01)
    assert_draws_follow(WholeVocabulary(np.log(probs)), probs, settings, 2000)


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_a_seed_repeats_and_a_stream_is_the_same_text(kind):
    model = tallylm.fit(prose()[:1500], kind, tokens="char", **briefly(kind))
    text = model.generate("The ", length=80, seed=1)
    assert len(text) == 80
    assert (
        "".join(model.stream("The ", length=80, seed=1))
        == text
        != model.generate("The ", length=80, seed=2)
    )


def test_a_stream_is_lazy(ram):
    assert len(list(itertools.islice(ram.stream(length=10**12, seed=0), 5))) == 5


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_an_unknown_prompt_carries_on_and_unknown_is_never_written(kind):
    model = tallylm.fit("abc", kind, tokens="char", **briefly(kind))
    assert set(model.generate("a?", length=60, temperature=3, seed=0)) <= set("abc\n")


@pytest.mark.parametrize("kind", SEQUENCE_KINDS)
def test_words_are_spaced_and_lines_start_afresh(kind):
    lines = (["w0 b c"] * 3 + ["w1 b c"]) * 40
    model = tallylm.fit(lines, kind, tokens="word", docs="line", **briefly(kind, steps=40))
    assert model.generate("w0", length=6, temperature=0) == " b c\nw0 b c"


def repeated_share(text):
    spans = [text[i : i + 60] for i in range(len(text) - 60)]
    return 1 - len(set(spans)) / len(spans)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": t} for t in (0, 0.3, 0.5, 0.8)]
    + [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}],
)
def test_no_loops(ram, settings):
    assert repeated_share(ram.generate("The ", length=1500, seed=0, **settings)) < 0.1


def test_loops_can_be_allowed_and_certain_ones_stay(ram):
    assert repeated_share(ram.generate(length=1500, temperature=0, allow_loops=True)) > 0.5
    assert tallylm.fit("abc" * 500, "beam").generate("abc", length=90, temperature=0) == "abc" * 30


@pytest.mark.parametrize(
    "option", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"min_p": 2}, {"length": -1}]
)
def test_bad_settings_are_refused_at_once(ram, option):
    with pytest.raises(tallylm.OptionError, match=next(iter(option))):
        ram.stream(**option)


@pytest.mark.parametrize("kind", SEQUENCE_KINDS)
def test_a_pattern_is_continued(kind):
    model = tallylm.fit(
        "the cat sat on a mat. " * 200, kind, tokens="char", **briefly(kind, steps=200)
    )
    assert (
        model.generate("the cat", length=37, temperature=0, seed=np.int64(1))
        == " sat on a mat. the cat sat on a mat. "
    )


@pytest.mark.parametrize("settings", [SETTINGS[n] for n in (0, 1, 3, 5, 6)])
def test_drawing_from_several_trees_follows_their_mean(forest, settings):
    state = forest.start()
    state.push(forest.vocabulary.index("w1"))
    assert_draws_follow(state.outcomes, np.exp(state.next_log_probs()), settings, 500)


def test_dry_penalises_what_would_extend_a_repeat():
    tokenizer = tallylm.fit("a b c d e x\n", "beam", tokens="word").tokenizer
    dry = Dry(tokenizer, Sampling(dry=0.8))

    def penalties(text):
        names = tokenizer.vocabulary
        tokens, nats = dry.penalties([names.index(word) for word in text.split(" ")])
        return dict(zip([names[token] for token in tokens], nats, strict=True))

    assert penalties("a b c d x b c e a b c") == pytest.approx({"d": 0.8 * 1.75, "e": 0.8})
    assert penalties("a b x a") == penalties("a \n b c a \n b") == penalties("a") == {}


def test_dry_breaks_a_loop(ram):
    options = {"length": 1500, "temperature": 0, "allow_loops": True}
    assert repeated_share(ram.generate(dry=0.8, **options)) < 0.05


@pytest.mark.parametrize("docs", ["file", "line"])
def test_a_continuation_rewinds_to_any_point(docs):
    core, rng = tallylm.fit(sentences(200), "kn", order=4, docs=docs).core, np.random.default_rng(0)
    context = [core.tokenizer.end, 5]
    writer = Continuation(core, context, Sampling(), 0)
    for _ in range(40):
        list(writer.plain(rng.integers(15)))
        writer.rewind(rng.integers(len(writer.tokens) - 1))
        fresh = Continuation(core, context, Sampling(), 0)
        for token in writer.tokens[2:]:
            fresh.push(token)
        assert np.array_equal(writer.state.next_log_probs(), fresh.state.next_log_probs())
