import json

import numpy as np
import pytest

import tallylm
from tallylm.evaluation.metrics import adaptation_of
from tallylm.text.documents import Texts
from tallylm.text.framing import windows
from tallylm.text.tokenizers import Framed

from support import encode, held_out_prose, prose, sentences, write

KINDS = {"ram": {}, "beam": {}, "kn": {"docs": "file"}}


def small(kind):
    return tallylm.fit(prose()[:4000], kind, tokens="byte", **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("protocol", [{}, {"docs": "line"}, {"window": 64, "stride": 32}])
def test_it_gains_across_documents_and_leaves_the_model_alone(kind, protocol):
    model, text = small(kind), held_out_prose()[:5000]
    before = model.evaluate(text, recency=False, **protocol)
    adapted = model.evaluate(text, recency=False, adapt=True, **protocol)
    assert adapted.tokens == before.tokens
    assert 0.5 * before.cross_entropy < adapted.cross_entropy < 0.9 * before.cross_entropy
    assert model.evaluate(text, recency=False, **protocol) == before


@pytest.mark.parametrize("kind", KINDS)
def test_no_token_is_learned_before_it_is_scored(kind):
    model, start = small(kind), held_out_prose()[:700]

    def scores(text):
        return adaptation_of(model.core, 4000).score_tokens(encode(model, text))[0]

    assert scores(start + "a" * 400)[:700] == pytest.approx(scores(start + "b" * 300)[:700])
    last = [scores(start[:300] + chr(byte))[-1] for byte in range(32, 127)]
    assert 0.8 < np.exp(last).sum() <= 1 + 1e-6


def test_overlapping_windows_cannot_leak():
    noise = "".join(np.random.default_rng(0).choice(list("abcd"), 6000))
    for kind in KINDS:
        assert small(kind).evaluate(noise, adapt=True, window=32, stride=8).cross_entropy > np.log(
            4
        )


def test_lines_and_several_trees(forest):
    text = [f"w{n % 5} w9 w8 w7" for n in range(1200)]
    for model in (forest, tallylm.fit(sentences(300), "kn")):
        frozen, adapted = (
            model.evaluate(text, adapt=adapt).cross_entropy for adapt in (False, True)
        )
        assert adapted < 0.8 * frozen


@pytest.mark.parametrize(("window", "stride"), [(2, None), (8, 3)])
def test_a_model_of_lines_learns_whole_lines_from_windows(window, stride):
    model, lines = tallylm.fit(sentences(100), "kn", order=3), sentences(300, seed=1)
    docs = model.tokenizer.encode(Framed(Texts.of(lines), True, True)).documents
    learner = adaptation_of(model.core, 100)
    for part in windows(docs, window, stride):
        learner.score_tokens(part)
    learner._update()
    assert learner._model.log_probs(docs) == pytest.approx(model.update(lines).log_probs(docs))


def test_the_protocol_says_so_and_other_models_refuse(cli, ram_file):
    text = write("a.txt", held_out_prose()[:500])
    protocol = json.loads(cli("eval", ram_file, text, "--adapt", "--json"))["protocol"]
    assert (protocol["adapt"], protocol["adapt_every"]) == (True, 1)
    tallylm.fit(text, "bit-clusters", output="m.tally")
    assert "--adapt needs" in cli.refuses("eval", "m.tally", text, "--adapt")
