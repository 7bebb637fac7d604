import json
from collections import Counter, defaultdict

import numpy as np
import pytest

import tallylm

from support import encode, held_out_prose, prose, shakespeare, write


def reference(train, test, symbols, orders, alpha, tau, min_count):
    tables = defaultdict(Counter)
    for order in orders:
        for i in range(order, len(train)):
            tables[train[i - order : i]][train[i]] += 1
    for i, target in enumerate(test):
        seen = [tables[test[i - order : i]] if i >= order else Counter() for order in orders]
        counts = np.array([[row[symbol] for symbol in symbols] for row in seen])
        totals = counts.sum(axis=1)
        probs = (counts + alpha) / (totals + alpha * len(symbols))[:, None]
        concentration = 1 + (probs * np.log(probs)).sum(axis=1) / np.log(len(symbols))
        weights = np.exp(concentration * (1 - np.exp(-totals / min_count)) / tau)
        blend = np.exp(weights / weights.sum() @ np.log(probs))
        yield np.log(blend[symbols.index(target)] / blend.sum())


@pytest.mark.parametrize(
    "settings",
    [
        {"orders": (0, 1, 2, 3, 4, 6, 8, 12, 16), "alpha": 0.05, "tau": 0.1, "min_count": 1},
        {"orders": (20, 1), "alpha": 1.5, "tau": 0.7, "min_count": 4},
    ],
)
def test_matches_the_formula(settings, monkeypatch):
    monkeypatch.setattr("tallylm.tables.counts.SHARD_TOKENS", 1000)
    train, test = prose()[:5000], prose()[4700:5400]
    model = tallylm.fit(train, "beam", vocab_from=train + test, **settings)
    expected = list(reference(train, test, sorted(set(train + test)), **settings))
    assert model.log_probs(encode(model, test)) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("size", "loss", "contexts", "transitions"),
    [
        (1_000, 2.954, 5_495, 6_388),
        (3_000, 2.654, 14_670, 17_176),
        (10_000, 2.482, 44_092, 51_835),
        (30_000, 2.289, 120_043, 140_961),
        (100_000, 2.193, 346_462, 405_119),
        (300_000, 1.990, 919_897, 1_071_750),
        (1_003_854, 1.596, 2_753_581, 3_199_496),
    ],
)
def test_published_rows(cli, size, loss, contexts, transitions):
    train, test = shakespeare()
    files = write("train.txt", train[:size]), "--vocab-from", write("all.txt", train + test)
    cli("fit", *files, "-o", "m.tally", "--model", "beam")
    info = json.loads(cli("info", "m.tally", "--json"))
    assert (info["contexts"], info["transitions"]) == (contexts, transitions)
    result = json.loads(cli("eval", "m.tally", write("test.txt", test), "--json"))
    assert result["cross_entropy"] == pytest.approx(loss, abs=0.001)
    assert result["tokens"] == 111_540


def test_a_character_outside_the_vocabulary_has_a_reserved_probability(beam):
    assert beam.log_probs(encode(beam, "a☃"))[1] == pytest.approx(np.log(1e-9))
    assert beam.evaluate(held_out_prose() + "☃").oov >= 1


@pytest.mark.parametrize(
    "option",
    [
        {"orders": []},
        {"orders": [1, 1]},
        {"orders": [-1]},
        {"alpha": 0},
        {"tau": np.nan},
        {"alpha": "abc"},
    ],
)
def test_bad_settings_are_refused(option):
    with pytest.raises(tallylm.OptionError, match=next(iter(option))):
        tallylm.fit("abc", "beam", **option)


def test_separate_strings_teach_where_a_line_ends(here):
    model = tallylm.fit(["a b", "a c"], "beam", alpha=np.float32(0.05), output="m.tally")
    assert model.score("a b").bits_per_byte < 1
    both = tallylm.fit(["a b", "a c", "d"], "beam")
    assert model.update("d").score("d").log_prob == pytest.approx(both.score("d").log_prob)
