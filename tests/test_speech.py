"""The recipe in docs/speech.md."""

import re
from pathlib import Path

import numpy as np
import pytest

import tallylm

from support import prose

PAGE = Path(__file__).parents[1] / "docs" / "speech.md"


@pytest.fixture
def recipe(fresh_pyctcdecode, here):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    return names


def test_the_model_mends_a_misheard_word(recipe):
    alone = recipe["build_ctcdecoder"](recipe["labels"])
    assert alone.decode(recipe["logits"]) == "the kat sat on the mat"
    assert recipe["decoder"].decode(recipe["logits"]) == "the cat sat on the mat"


def test_with_its_words_a_model_file_decodes_as_its_arpa_file(recipe):
    build, labels = recipe["build_ctcdecoder"], recipe["labels"]
    lines = re.sub("[^a-z\n]", " ", prose().lower()).splitlines()
    model = tallylm.fit(lines, "kn", order=3, output="prose.tally")
    tallylm.fit(lines, "kn", order=3, output="prose.arpa")
    spoken = "the value of the expression is returned"
    frames = [labels.index(label) for letter in spoken for label in (letter, "")]
    noise = np.random.default_rng(0).normal(0, 1, (len(frames), len(labels)))
    logits = noise + 3 * np.eye(len(labels))[frames]
    heard = build(labels, "prose.tally", unigrams=model.vocabulary).decode(logits)
    assert heard == build(labels, "prose.arpa").decode(logits)
    assert heard.split()[:6] == spoken.split()[:6]
    assert "expression" not in build(labels, "prose.tally").decode(logits).split()
