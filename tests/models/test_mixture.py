import json
from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm.interface import TopK, distributions
from tallylm.models.mixture.gate import (
    CONFIDENCE,
    MIN_CONFIDENCE,
    log_sum,
    max_probs_of,
    tune,
    tune_fixed,
)
from tallylm.testing import check_model
from tallylm.text.documents import Documents

from support import TINY, encode, held_out_prose, jsonl, prose, write
from unigram_plugin import Unigram

TRAIN, TUNE, TEST = prose()[:30_000], prose()[30_000:45_000], held_out_prose()


def _distributions(model, tokens):
    return np.array(list(distributions(model, Documents.of([tokens]))))


@pytest.fixture(scope="module")
def models():
    kinds = {"ram": {}, "kn": {"order": 6}, "beam": {}, "looped": TINY, Unigram: {}}
    return {
        kind: tallylm.fit(TRAIN, kind, tokens="char", **options) for kind, options in kinds.items()
    }


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (["kn", "ram", "beam"], {}),
        (["looped", "kn"], {}),
        (["beam", Unigram], {}),
        (["kn", "kn"], {"fixed": True}),
    ],
)
def test_mixtures_keep_the_contract(kinds, options, models):
    mixed = tallylm.mix([models[kind] for kind in kinds], TUNE[:2000], **options)
    check_model(mixed, [TEST[:100], TEST[500:550]], bulk=1000)


@pytest.mark.parametrize(("kind", "docs"), [("ram", "file"), ("ram", "paragraph"), ("kn", "line")])
def test_a_pretrained_model_adapts_to_any_kind_of_document(kind, docs, hf):
    table = tallylm.fit(TRAIN[:10_000].split("\n\n"), kind, tokens=hf, docs=docs)
    mixed = tallylm.mix([hf, table], TUNE[:800])
    check_model(mixed, [TEST[:60]], bulk=0)
    assert mixed.info()["weights"][1] > 0.8


def test_a_saved_mixture_scores_canonically_equal_text_alike(models, tmp_path):
    tallylm.mix([models["kn"], models["beam"]], weights=[1, 1]).save(tmp_path / "m.tally")
    scores = tallylm.load(tmp_path / "m.tally").score(["caf\u00e9", "cafe\u0301"])
    assert scores.log_prob[0] == scores.log_prob[1]


@pytest.mark.parametrize("kind", ["ram", "kn", "beam", "looped", Unigram])
def test_highest_probabilities_are_those_of_whole_distributions(kind, models):
    docs = encode(models[kind], TEST[:400])
    highest = np.exp(_distributions(models[kind], docs.tokens).max(1)).clip(MIN_CONFIDENCE)
    scores = models[kind].core.score_tokens(docs, CONFIDENCE)
    assert max_probs_of([scores])[:, 0] == pytest.approx(highest, abs=1e-4)


@pytest.mark.parametrize("tokens", ["char", "word"])
@pytest.mark.parametrize("kind", ["beam", "ram-transformer", "bit-clusters", "token-clusters"])
def test_the_top_k_are_those_of_whole_distributions(kind, tokens):
    model = tallylm.fit(TRAIN[:8000], kind, tokens=tokens, docs="file")
    docs = encode(model, TEST[:600])
    probs = np.exp(_distributions(model, docs.tokens))
    found = model.core.score_tokens(docs, TopK(5, 0.0123))
    assert found.log_probs == pytest.approx(model.log_probs(docs))
    best = -np.sort(-probs)[:, :5]
    assert found.top_probs == pytest.approx(best * (best >= 0.0123), abs=1e-6)
    listed = np.take_along_axis(probs, found.top_tokens, 1) * (found.top_tokens >= 0)
    assert found.top_probs == pytest.approx(listed, abs=1e-6)
    assert not len(model.core.score_tokens(Documents.of([[]]), CONFIDENCE).top_probs)


def test_accuracy_is_exact_on_a_large_vocabulary():
    members = [tallylm.fit(TRAIN, kind, tokens="word") for kind in ("ram", "kn")]
    mixed = tallylm.mix(members, TUNE)
    tokens = encode(mixed, TEST[:3000]).tokens
    expected = _distributions(mixed, tokens).argmax(1) == tokens
    assert mixed.evaluate(TEST[:3000]).accuracy == pytest.approx(expected.mean())


@pytest.mark.parametrize("recency", [False, True])
def test_confidence_beats_a_fixed_blend_which_beats_its_members(recency, models):
    members = [models["beam"], models["kn"], models["ram"]][: 2 + recency]
    if recency:
        members[2] = tallylm.fit(TRAIN[:300], tokens="char", vocab_from=TRAIN)
    blends = [tallylm.mix(members, TUNE, fixed=fixed) for fixed in (False, True)]
    bits = [model.evaluate(TEST, recency=recency).bits_per_byte for model in blends + members]
    assert bits[0] < bits[1] < min(bits[2:])


def test_given_weights(models):
    members, docs = [models["ram"], models["beam"]], encode(models["ram"], TEST[:200])
    first, second = (np.exp(member.log_probs(docs)) for member in members)
    mixed = tallylm.mix(members, weights=[3, 1])
    assert np.exp(mixed.log_probs(docs)) == pytest.approx(0.75 * first + 0.25 * second)


def test_tuning_finds_known_weights():
    rng = np.random.default_rng(0)
    first = rng.random(6000) < 0.7
    logs = np.log(np.where(np.column_stack([first, ~first]), 0.5, 1e-6))
    assert np.exp(tune_fixed(logs).bias) == pytest.approx([0.7, 0.3], abs=0.02)
    telling = np.column_stack([np.where(first, 0.8, 0.1), np.full(6000, 0.5)])
    for highest, last in [(telling, first * 0), (np.full((6000, 2), 0.5), first * 7)]:
        log_weights = tune(logs, highest, last, 0).log_weights(highest, last)
        assert np.exp(log_sum(log_weights + logs)).mean() > 0.49


def test_run_time_options_reach_the_members(models):
    mixed = tallylm.mix([models["ram"], models["looped"]], weights=[1, 1])
    plain = mixed.evaluate(TEST[:300])
    changed = mixed.with_options(loops=0).evaluate(TEST[:300], recency=False)
    assert (plain.protocol["loops"], plain.protocol["recency"]) == (4, True)
    assert (changed.protocol["loops"], changed.protocol["recency"]) == (0, False)
    assert changed.cross_entropy != plain.cross_entropy
    with pytest.raises(tallylm.OptionError, match="set loops on the mixture"):
        tallylm.mix([models["ram"], models["looped"].with_options(loops=1)], weights=[1, 1])


def test_the_command_saves_a_model_that_stands_alone(models, cli):
    models["ram"].save("a.tally"), models["kn"].save("b.tally")
    write("tune.jsonl", jsonl({"text": text} for text in TRAIN.split("\n\n")))
    command = ["mix", "a.tally", "b.tally", "--tune", "tune.jsonl", "--tune-tokens", 3000, "-o"]
    assert "overwrit" in cli.refuses(*command, "a.tally")
    facts = json.loads(cli(*command, "m.tally", "--json"))
    assert "too much weight" in cli.err
    assert facts["tuning_text_seen"] == [1, 1]
    assert 1500 < facts["tuning_tokens"] < 4500
    Path("a.tally").unlink(), Path("b.tally").unlink()
    assert "recovered" in cli("info", "m.tally")
    assert len(cli("generate", "m.tally", "--length", 50)) == 51


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"tokens": "word"}, "same `tokens`"),
        ({"tokens": "char", "vocab_size": 20}, "vocab_from=FILE"),
        ({"tokens": "char", "docs": "paragraph"}, "same kind of `docs`"),
    ],
)
def test_other_tokens_are_refused(other, cause, models):
    with pytest.raises(tallylm.OptionError, match=cause):
        tallylm.mix([models["ram"], tallylm.fit(TRAIN, "beam", **other)], TUNE)


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (1, {"tune": TUNE}, "2 to 64"),
        (2, {}, "either tune=FILE"),
        (2, {"weights": [1]}, "for each model"),
        (2, {"weights": [1, float("nan")]}, "for each model"),
        (2, {"tune": ""}, "no text"),
    ],
)
def test_mistakes_are_named(count, options, cause, models):
    with pytest.raises(tallylm.TallyError, match=cause):
        tallylm.mix([models["beam"]] * count, **options)
