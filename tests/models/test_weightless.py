import math
from collections import Counter

import numpy as np
import pytest

import tallylm
from tallylm import ramnet
from tallylm.interface import distributions

from support import encode, held_out_prose, prose, sentences


def addresses(model, docs):
    """What each neuron reads before each token, from the definition."""
    wiring, tokens = model.wiring(), docs.tokens.tolist()
    width, context = wiring["token_bits"], wiring["context"]
    for position in range(len(tokens)):
        ids = [
            tokens[position - d] if d <= position else 2**width - 1 for d in range(1, context + 1)
        ]
        bits = "".join(f"{token:0{width}b}" for token in ids)
        yield [
            [(n, *(bits[w] for w in wires)) for n, wires in enumerate(cluster)]
            for cluster in wiring["clusters"]
        ]


def fitted(kind):
    train, test = ("\n".join(sentences(count, seed, 25)) for count, seed in ((150, 0), (5, 1)))
    model = tallylm.fit(train, kind, tokens="word", neurons=5)
    return model, encode(model, train), encode(model, test)


def test_token_clusters_follow_their_definition():
    model, train, test = fitted("token-clusters")
    true = {
        (cell, token)
        for (cells,), token in zip(addresses(model, train), train.tokens, strict=True)
        for cell in cells
    }
    for (cells,), logs in zip(addresses(model, test), distributions(model, test), strict=True):
        scores = [np.mean([(cell, token) in true for cell in cells]) for token in range(len(logs))]
        weights = np.exp(np.array(scores) / model.info()["temperature"])
        assert np.exp(logs) == pytest.approx(weights / weights.sum())


def test_bit_clusters_follow_their_definition():
    model, train, test = fitted("bit-clusters")
    size, bits = len(model.vocabulary), len(model.wiring()["clusters"])
    assert size < 2**bits
    tallies = Counter(
        (bit, cell, f"{token:0{bits}b}"[bit])
        for clusters, token in zip(addresses(model, train), train.tokens, strict=True)
        for bit, cells in enumerate(clusters)
        for cell in cells
    )
    for clusters, logs in zip(addresses(model, test), distributions(model, test), strict=True):
        odds = [
            np.mean(
                [
                    math.log((tallies[bit, c, "1"] + 0.5) / (tallies[bit, c, "0"] + 0.5))
                    for c in cells
                ]
            )
            for bit, cells in enumerate(clusters)
        ]
        weights = np.exp(ramnet.to_bits(range(size), bits) @ odds / model.info()["temperature"])
        assert np.exp(logs) == pytest.approx(weights / weights.sum(), rel=0.01)


@pytest.mark.parametrize("kind", ["token-clusters", "bit-clusters"])
def test_they_learn_and_a_tie_is_no_free_hit(kind):
    model = tallylm.fit(prose()[:30_000], kind, tokens="char")
    assert model.evaluate(held_out_prose()).cross_entropy < 0.75 * math.log(len(model.vocabulary))
    knows_nothing = tallylm.fit("a", kind, tokens="byte")
    assert knows_nothing.evaluate(held_out_prose()).accuracy < 0.2


def test_label_clusters_vote_save_and_erase(tmp_path):
    layer = ramnet.LabelClusters(4, [[0, 1], [2, 3], []], labels=1000)
    layer.write([[0, 0, 1, 1], [0, 0, 0, 1]], [7, 999])
    layer.write([[1, 1, 1, 1]], [7])
    layer.save(tmp_path / "layer.tally")
    loaded = ramnet.load(tmp_path / "layer.tally")
    assert loaded.votes([[0, 0, 1, 1], [1, 1, 0, 1]])[:, [7, 999, 8]].tolist() == [
        [3, 2, 0],
        [2, 2, 0],
    ]
    votes, spread, winner = loaded.vote_counts([[1, 1, 0, 1]], [999])
    assert (votes.tolist(), spread.tolist(), winner.tolist()) == ([2], [[998, 0, 2, 0]], [7])
    loaded.erase()
    assert not loaded.votes([[0, 0, 1, 1]]).any()
