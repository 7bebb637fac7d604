"""The kernels of `ram` against slow, obvious references."""

import copy

import numpy as np
import pytest

import tallylm
from tallylm._base.arrays import frozen
from tallylm.interface import TopK
from tallylm.models.common import later_copies
from tallylm.models.ram import model as ram_module
from tallylm.models.ram import reference
from tallylm.models.ram.adam import AdamState
from tallylm.models.ram.batch import Reader
from tallylm.models.ram.fields import Field
from tallylm.models.ram.mixer import COLUMNS
from tallylm.models.ram.paths import Walk
from tallylm.models.ram.text_index import LENGTH, MAX_LENGTH, PREDICTED

from support import encode, prose

WIRING = {
    "counted": [
        "",
        "1",
        "1-2 continuation:4",
        "1-3 min",
        "2 1:3",
        "word 1 backdrop",
        "column shapes:4",
    ],
    "matches": [[2, 1], [9, 3]],
    "recent": [["", 40, 256, 8], ["1", 5, 4096, 64], ["word 1", 8, 4096, 64]],
    "hidden": [16, 8],
    "plain_hidden": [12],
    "lessons": 20_000,
}


def network_of(core):
    return core.members[0].network


def features_of(core, docs):
    return core.running[0].read(docs, core.wiring)


@pytest.mark.parametrize(
    ("tokens", "size", "tallies"), [("char+byte", 150, 1), ("bpe:500", 250, 1), ("word", 400, 2)]
)
def test_scores_match_the_reference(tokens, size, tallies):
    train, wiring = prose()[:12_000], WIRING | {"tallies": tallies}
    model = tallylm.fit(train, tokens=tokens, vocab_from=prose()[:30_000], wiring=wiring)
    test = encode(model, prose()[11_900 : 11_900 + size])
    for recency in (True, False):
        core = model.with_options(recency=recency).core
        texts = features_of(core, encode(model, train)), features_of(core, test)
        expected = list(reference.log_probs(core.running[0].network, core.wiring, *texts))
        assert core.log_probs(test) == pytest.approx(expected, abs=1e-3)


def row_of(model, text):
    """The counts of a model's only table after the last character of `text`, by character."""
    core, symbols = model.core, sorted(set(model.vocabulary) & set("abcx"))
    positions = len(text) + np.arange(len(symbols)) * (len(text) + 1)
    docs = encode(model, "".join(text + symbol for symbol in symbols))
    counts = core.evidence(docs, TopK(0, 0.5, positions)).counts[:, 0]
    return dict(zip(symbols, counts.tolist(), strict=True))


@pytest.mark.parametrize(
    ("taps", "after_a", "after_c"),
    [("1", (30, 10), 1), ("1 min", (30, 10), 0), ("1 max:12", (8, 3), 1), ("1 once", None, 1)],
)
def test_a_table_drops_and_scales_its_rows(taps, after_a, after_c):
    words = np.random.default_rng(0).permutation(["ab"] * 30 + ["ax"] * 10)
    text = "".join(f"{word}{n}" for n, word in enumerate(words)) + "cb"
    model = tallylm.fit(text, tokens="char", wiring={"counted": [taps], "hidden": [4]})
    row = row_of(model, "a")
    if "once" in taps:  # once in each of the twelve blocks at most
        assert 1 <= row["x"] <= row["b"] <= 12
    else:
        assert (row["b"], row["x"]) == after_a
    assert row_of(model, "c")["b"] == after_c


@pytest.mark.parametrize("symbols", [20, 3000])
def test_a_match_finds_a_passage_and_outlives_a_wrong_token(symbols):
    text = "".join(chr(0x4E00 + n) for n in np.random.default_rng(0).integers(symbols, size=9000))
    wiring = {"counted": [""], "matches": [[5, 2]], "hidden": [4], "lessons": 1000}
    model = tallylm.fit(text, tokens="char", wiring=wiring)
    wrong = next(symbol for symbol in text if symbol != text[4100])
    docs = encode(model, text[4000:4100] + wrong + text[4101:4120])
    (match,) = features_of(model.core, docs).matches
    assert match[PREDICTED, :5].tolist() == [-1] * 5
    assert match[PREDICTED, 20:].tolist() == encode(model, text[4020:4120]).tokens.tolist()
    expected = [*np.minimum(np.arange(20, 101), MAX_LENGTH), *range(19)]
    assert match[LENGTH, 20:].tolist() == expected


def test_an_update_finds_matches_in_the_old_text_and_the_new():
    rng = np.random.default_rng(0)
    old, new = ("".join(rng.choice(list(letters), 3000)) for letters in ("abcdefgh", "абвгдежз"))
    model = tallylm.fit(old, wiring=WIRING).update(new)
    for text in (old, new):
        docs = encode(model, text[1000:1100])
        predicted = features_of(model.core, docs).matches[1, PREDICTED]
        assert (predicted[40:] == docs.tokens[40:]).all()


def test_a_copy_of_a_state_goes_its_own_way(ram):
    state, tokens = ram.core.start(), encode(ram, "the value of").tokens.tolist()
    for token in tokens:
        state.push(token)
    before, twin = state.next_log_probs(), copy.deepcopy(state)
    twin.push(tokens[3])
    after = twin.next_log_probs()
    assert (state.next_log_probs() == before).all()
    state.push(tokens[3])
    assert (state.next_log_probs() == after).all()


def test_the_gradient_matches_finite_differences():
    core = tallylm.fit(prose()[:8000], tokens="word").core
    features = features_of(core, encode(core, prose()[9000:11_000]))
    nodes = network_of(core).tree.nodes
    depths = [((nodes[:, 0] <= leaf) & (leaf < nodes[:, 2])).sum() for leaf in features.leaves]
    ends = np.cumsum([0, *depths])
    # Only full tiles are learned from, so take tokens whose paths fill some exactly.
    start, stop = next(
        (a, b)
        for a in range(20, 99)
        for b in range(a + 5, 150)
        if (ends[b] - ends[a]) % COLUMNS == 0
    )

    def loss(adam, rate):
        probs, reader = np.ones(len(features.tokens)), Reader(network_of(core), features)
        reader.walk(np.array([[start, stop]]), probs, Walk.learning(adam, rate, 10**9))
        return -np.log(probs).sum()

    adam, weights = AdamState.for_mixer(network_of(core).mixer), network_of(core).mixer.weights
    loss(adam, 1.0)
    for offset in network_of(core).mixer.layers[:, 4]:
        layer = np.abs(adam.gradient[offset : offset + 2000])
        ratios = []
        for index in offset + np.argsort(layer)[-11:]:
            weights[index] += 2e-4
            above = loss(adam, 0.0)
            weights[index] -= 4e-4
            ratios.append((above - loss(adam, 0.0)) / 4e-4 / adam.gradient[index])
            weights[index] += 2e-4
        # A step may cross a unit's kink, so a few ratios can be off.
        assert np.quantile(ratios, [0.3, 0.7]) == pytest.approx([1, 1], abs=0.03)


def test_a_mixer_without_the_caches_gives_the_scores_that_it_gave_while_they_were_silent(ram):
    """An older file has one mixer, and scores without recency by this part of it."""
    docs, network = encode(ram, prose()[70_000:71_000]), network_of(ram.core)
    features = features_of(ram.core, docs)
    features.links[:] = -1
    tapped = network.taps.bounds.copy()
    tapped[ram.core.wiring.lasting + 1 :] += 1  # so that the cache with no taps follows links too
    silent = network._replace(taps=network.taps._replace(bounds=frozen(tapped, np.int64)))
    smaller = network.mixer.rewired(range(ram.core.wiring.lasting))
    scores = [
        Reader(each, features).ask(np.arange(len(docs.tokens)), docs.tokens)
        for each in (silent._replace(recency=False), network.without_recency(smaller))
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_a_long_document_scores_the_same_in_sections_and_in_steps(ram, monkeypatch):
    docs = encode(ram, prose()[70_000:76_000])
    whole = ram.log_probs(docs)
    monkeypatch.setattr(ram_module, "_SECTION", 777)
    assert ram.log_probs(docs) == pytest.approx(whole, abs=1e-9)
    state = ram.start()
    for position, token in enumerate(docs.tokens.tolist()):
        if position % 500 == 499:
            assert state.next_log_probs()[token] == pytest.approx(whole[position], abs=1e-5)
        state.push(token)


def test_a_few_lines_score_as_they_do_among_many(ram):
    lines = prose()[70_000:80_000].split("\n")
    alone = [ram.score(line).log_prob[0] for line in lines]
    assert alone == pytest.approx(ram.score(lines).log_prob.tolist(), abs=1e-9)


def test_derived_fields(ram):
    text = "If x:\n  f([Cat, dog], cat"
    fields = features_of(ram.core, encode(ram, text)).fields
    first, last = text.index("Cat") + 2, len(text) - 1
    assert fields[Field.WORD, last] == fields[Field.WORD, first] == fields[Field.EARLIER_WORD, last]
    assert fields[Field.LAST_WORD, last] == fields[Field.WORD, text.index("g]")]
    assert fields[Field.WORD, last - 3] == 0
    assert fields[Field.COLUMN, last] == len("  f([Cat, dog], cat")
    assert fields[Field.BACKDROP, last] == fields[Field.EARLIER_WORD, last]
    assert len(set(fields[Field.BACKDROP, 5:8])) == 3
    line = features_of(ram.core, encode(ram, text[text.index("\n") :])).fields
    assert (fields[Field.LINE_SHAPES :, -line.shape[1] :] == line[Field.LINE_SHAPES :]).all()
    assert fields[Field.INDENT, last] & 255 == 2
    assert fields[Field.BRACKETS, last] == fields[Field.BRACKETS, text.index("(")] != 0


def test_long_copies_are_marked_and_short_ones_only_where_they_are_the_rule():
    a, b, c = np.random.default_rng(0).integers(0, 999, (3, 2000)).astype(np.int32)
    copied = later_copies(np.concatenate([a, b, a[100:1300], c, b[:500]]), np.ones(999), -1)
    assert np.flatnonzero(copied).tolist() == list(range(4000, 5200))
    copied = later_copies(np.repeat(a.reshape(20, 100), 2, axis=0).ravel(), np.ones(999), -1)
    assert copied.reshape(40, 100).mean(axis=1).round().tolist() == [0, 1] * 20


def test_the_tree_puts_tokens_that_share_neighbours_together():
    rng = np.random.default_rng(0)
    groups = [[f"{kind}{n}" for n in range(8)] for kind in "abc"]
    text = " ".join(rng.choice(group) for _ in range(3000) for group in groups)
    model = tallylm.fit(text, tokens="word")
    order = "".join(model.vocabulary[token][0] for token in network_of(model.core).tree.tokens)
    assert all(kind * 8 in order.replace("<", "").replace("\n", "") for kind in "abc")
