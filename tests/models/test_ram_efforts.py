import numpy as np
import pytest

import tallylm
from tallylm.interface import distributions
from tallylm.models.mixture.gate import CONFIDENCE, MIN_CONFIDENCE
from tallylm.models.ram.model import RamModel
from tallylm.testing import check_model

from support import SMALL_WIRING, encode, held_out_prose, prose, sentences


def test_more_effort_predicts_better_and_the_least_beats_kneser_ney():
    train = prose()[:25_000]
    models = [tallylm.fit(train, "kn", tokens="char+byte", order=6, docs="file")]
    models += [tallylm.fit(train, effort=effort) for effort in ("fast", "default", "max")]
    losses = [model.evaluate(held_out_prose()[:4000]).bits_per_byte for model in models]
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("effort", ["fast", "max"])
@pytest.mark.parametrize("texts", [["a"], ["a b", "a c"]])
def test_every_effort_fits_a_tiny_text(effort, texts):
    check_model("ram", texts, effort=effort, bulk=100, wiring=SMALL_WIRING if texts[1:] else None)


def test_several_trees_with_vectors_keep_the_contract():
    check_model("ram", tokens="word", effort="max", wiring=SMALL_WIRING, bulk=10_000)


def test_the_model_is_the_mean_of_its_trees(forest):
    core, docs = forest.core, encode(forest, "\n".join(sentences(20, seed=1)))
    alone = [
        RamModel(core.tokenizer, core.wiring, [member], None, {}).log_probs(docs)
        for member in core.members
    ]
    assert len(alone) == 5
    assert np.ptp(alone, axis=0).mean() > 0.01
    assert forest.log_probs(docs) == pytest.approx(np.log(np.exp(alone).mean(axis=0)))


def test_hits_and_highest_probabilities_of_several_trees_are_exact(forest):
    docs = encode(forest, "\n".join(sentences(15, seed=1, words=300)))
    whole = np.exp(list(distributions(forest, docs)))
    assert forest.core.score_tokens(docs).hits.tolist() == (whole.argmax(1) == docs.tokens).tolist()
    highest = np.maximum(whole.max(axis=1), MIN_CONFIDENCE)
    assert forest.core.score_tokens(docs, CONFIDENCE).top_probs[:, 0] == pytest.approx(
        highest, abs=1e-5
    )


def test_vectors_learn_what_no_table_is_wired_to():
    """Each word is the one three back, or else rng."""
    rng, words = np.random.default_rng(0), [0, 1, 2]
    for _ in range(30_000):
        words.append(words[-3] if rng.random() < 0.8 else rng.integers(8))
    train, test = (" ".join(f"w{n}" for n in part) for part in (words[:28_000], words[28_000:]))
    blind, seeing = (
        tallylm.fit(train, tokens="word", wiring={"counted": [""], "hidden": [8], "vectors": width})
        for width in (0, 16)
    )
    assert blind.evaluate(test).cross_entropy > 2 > 1 > seeing.evaluate(test).cross_entropy


def test_several_trees_with_vectors_take_new_words(forest):
    more = [f"fresh{n % 7} word {line}" for n, line in enumerate(sentences(300, 2, 300))]
    updated = forest.update(more)
    check_model(updated, more, bulk=100)
    assert updated.evaluate(more[:9]).bits_per_byte < forest.evaluate(more[:9]).bits_per_byte * 0.8
    old = sentences(100, seed=1, words=300)
    assert updated.evaluate(old).bits_per_byte < 1.2 * forest.evaluate(old).bits_per_byte


def test_counting_once_tells_the_gate_nothing_of_its_folds():
    def losses(counted):
        model = tallylm.fit(prose()[:6000], wiring={"counted": counted, "hidden": [16]})
        return model.info()["held_out"]["cross_entropy"], model.evaluate(
            held_out_prose()
        ).cross_entropy

    plain = ["", "1", "1-2", "1-3"]
    held, fresh = np.subtract(losses([*plain, "1-2 once", "1-3 once"]), losses(plain))
    assert fresh < 0.02
    assert held > -0.06


def test_a_mixture_ranks_a_flat_distribution_of_several_trees():
    text = " ".join(f"w{n}" for n in np.random.default_rng(0).integers(1500, size=5000))
    models = [
        tallylm.fit(text, tokens="word", vocab_from=text + " z", effort=e, wiring=SMALL_WIRING)
        for e in ("max", "fast")
    ]
    mixed = tallylm.mix(models, weights=[0.5, 0.5]).with_options(recency=False)
    greedy = mixed.generate(length=4, temperature=0, allow_loops=True, recency=False)
    docs = encode(mixed, "\n" + greedy)
    hits = np.argmax(list(distributions(mixed, docs)), axis=1) == docs.tokens
    assert mixed.evaluate("\n" + greedy).accuracy == pytest.approx(hits.mean())
    assert hits.any()


def test_an_effort_is_checked(cli):
    with pytest.raises(tallylm.OptionError, match="effort takes"):
        tallylm.fit("a", effort="most")
    with pytest.raises(tallylm.OptionError, match="effort is not an option"):
        tallylm.fit("a", "kn", effort="max")
