import math
from collections import Counter
from functools import partial

import numpy as np
import pytest

from tallylm import OptionError, Regulation, prompt_rules
from tallylm.decoding.regulators import gates
from tallylm.decoding.regulators.embedders import anchors_of, are_formulaic, grams, repeated_share
from tallylm.decoding.regulators.gates import Goal, Measure, assess
from tallylm.decoding.regulators.nodes import ends_node
from tallylm.decoding.regulators.steering import (
    entropy_of,
    literal_temperature_for,
    temperature_for,
)

GOAL = Goal(np.array([1.0, 0]), anchors_of("", ["tomato", "olive oil"]))


def signals(*nodes, settings=None, goal=GOAL, **extra):
    """A Node is its δ, and perhaps its text and more of its measure."""
    kept = []
    for node in nodes:
        delta, text, more = (*node, {})[:3] if isinstance(node, tuple) else (node, "", {})
        embedding = np.array([1 - delta, math.sqrt(1 - (1 - delta) ** 2)])
        kept.append(
            assess(settings or Regulation(), goal, kept, Measure(text, embedding, **more), **extra)
        )
    return kept[-1]


def test_the_signals_of_a_worked_case():
    now = signals(0.9, (0.5, "Tomatoes need oil."))
    assert (now.delta, now.s) == pytest.approx((0.5, 0.5))
    assert now.e == pytest.approx((math.sqrt(1.8) + 1) / 2)
    assert now.w == pytest.approx(0.5 * 0.4 + 0.15)
    assert now.gain == pytest.approx(math.tanh(0.35 / 2))
    assert now.d == pytest.approx(1 - math.cos(math.acos(0.5) - math.acos(0.1) / 2))
    assert gates.anchor_boost(Regulation(), now) == pytest.approx(3 * (0.6 + 0.6 * now.gain - 0.5))


@pytest.mark.parametrize(
    ("nodes", "fired"),
    [
        ([0.3, 0.31], []),
        ([0.3, 0.45], ["wri"]),
        ([0.3, (0.45, "tomato in olive oil")], []),
        ([(0.62, "tomato, olive oil")], ["wdt"]),
        ([0.3, (0.3, "", {"repeat": True})], ["way"]),
        ([0.3, (0.3, "", {"repeat": True, "contradiction": True})], []),
        ([(0.95, "tomato, olive oil", {"whole": False})], []),
        ([0.55, 0.65, 0.75], ["wri", "wtf"]),
        ([0.55, 0.65, (0.5, "", {"contradiction": True})], ["wtf"]),
    ],
)
def test_what_fires(nodes, fired):
    assert signals(*nodes).fired == fired


def test_a_truth_that_flips_turns_the_coupler():
    def alt(after):
        return signals(
            (0.3, "", {"truths": np.array([0.5])}), (0.3, "", {"truths": np.array([after])})
        ).alt

    assert (alt(-0.5), alt(0.1)) == (-1, 1)


def test_no_anchors_loosen_the_guard_and_fix_the_entropy():
    assert signals(0.7, goal=GOAL._replace(anchors=())).fired == []
    wanted = partial(gates.wanted_entropy, Regulation(), signals(0.3))
    assert wanted(False, 4, 50_257) == 2.5
    assert gates.wanted_entropy(Regulation(), None, True, 4, 50_257) == pytest.approx(4.024)
    assert wanted(True, 4, 50_257) == pytest.approx(4.024)
    assert wanted(True, 9, 256) == pytest.approx(5 * math.log(256) / 10.8)


def test_the_literal_profile_has_the_notes_defects():
    literal = Regulation.of("literal")
    healthy = signals((0.3, "tomato olive oil and salad leaves"), 0.305, settings=literal)
    assert healthy.fired == ["wri", "way", "wdt"]
    assert healthy.tau >= 0.9
    assert "way" not in signals(0.5, (0.3, "", {"repeat": True}), settings=literal).fired
    assert signals(0.9, 0.5, 0.6, 0.54, 0.54, settings=literal).progress == pytest.approx(0.02)
    assert signals(0.3, settings=literal, cycles=1).w < 0
    logs = -np.log(np.arange(1, 201.0)) * 2
    assert entropy_of(logs / temperature_for(logs, 3)) == pytest.approx(3, abs=1e-3)
    step = (10 - 0.01) / 2**5  # the search runs away from the entropy that it wants
    assert literal_temperature_for(logs, 3) == pytest.approx(10 - step)
    assert literal_temperature_for(logs, 5.29) == pytest.approx(0.01 + step)
    assert literal_temperature_for(logs, entropy_of(logs / 5.005)) == pytest.approx(5.005)


def test_anchors_are_stemmed_content_words():
    found = anchors_of("Why do cooks call the tomato, or tomatoes, a vegetable?", ())
    assert [anchor.text for anchor in found] == ["cooks", "call", "tomato", "vegetable"]
    assert len(anchors_of(" ".join(f"word{n}" for n in range(99)), ())) == 12
    assert anchors_of("番茄是水果", ())


def test_repeats_count_within_a_node_too():
    assert repeated_share("abcde", Counter(grams("abcd"))) == 0.5
    assert repeated_share("aaaaaaa", Counter()) == 0.75


@pytest.mark.parametrize(
    ("text", "following", "ends"),
    [
        ("One two three four five six.", " Seven", True),
        ("One two three four five 3.", "5", False),
        ("One two three four five Mr.", " X", False),
        ('One two three four five six?"', "\n", True),
        ("Too short.", " More", False),
        ("one two three four five six\n", "x", True),
        ("word " * 35 + "word", " more", True),
        ("番茄既是水果也是蔬菜。", "因", True),
    ],
)
def test_where_a_node_ends(text, following, ends):
    assert ends_node(text, following) == ends


@pytest.mark.parametrize(
    "bad",
    [
        {"tau_wri": 0.95},
        {"h_min": 7, "h_max": 3},
        {"t_max": 1.5},
        {"xi": math.nan},
        {"bbam": 1},
        {"lambda": 2},
        {"gates": "wow"},
        {"tau": 1},
    ],
)
def test_settings_are_checked(bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        Regulation.of(**bad)


def test_the_rules_state_the_settings():
    rules = prompt_rules(Regulation.of(tau_wri=0.8, mu_wdt=0.4, gates="wri,wdt"))
    assert "80%" in rules
    assert "0.40" in rules
    assert "WAY" not in rules


def test_prose_is_not_formulaic_for_the_space_that_opens_each_sentence():
    prose = [" The cat sat down.", " The rain had stopped by then.", " The end came soon."]
    assert not are_formulaic([prose])
    assert are_formulaic([['{"a": 1}\n', '{"b": "x y"}\n', '{"c": null}\n']])
