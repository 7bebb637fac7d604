import copy
import importlib
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tallylm
import tallylm.kenlm

from references import parse_arpa
from support import ARPA_FILES, prose, public, word_salad, write


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip("kenlm", reason="KenLM's module is not installed; see `make peers`")


@pytest.fixture(scope="module")
def arpa(tmp_path_factory):
    path = tmp_path_factory.mktemp("kenlm") / "m.arpa"
    tallylm.fit(prose()[:60_000].lower(), "kn", output=path)
    return path


def by_word(module, model, words):
    state, results = module.State(), []
    model.BeginSentenceWrite(state)
    for word in words:
        following = module.State()
        full = model.BaseFullScore(state, word, module.State())
        results.append(
            [model.BaseScore(state, word, following), full.log_prob, full.ngram_length, full.oov]
        )
        state = following
    return np.array(results)


def assert_same_as_kenlm(real, path, lines, lengths=True):
    ours, theirs = tallylm.kenlm.Model(path), real.Model(str(path))
    assert (ours.order, ours.path, repr(ours)) == (theirs.order, theirs.path, repr(theirs))
    for line in [*lines, "", " a\tb\f", "<s> the </s> <unk>", " ".join(lines)]:
        assert ours.perplexity(line) == pytest.approx(theirs.perplexity(line), rel=1e-3)
        for flags in ({}, {"bos": False}, {"eos": False}, {"bos": False, "eos": False}):
            assert ours.score(line, **flags) == pytest.approx(theirs.score(line, **flags), rel=1e-5)
            scores = [
                np.array(list(model.full_scores(line.encode(), **flags)))
                for model in (ours, theirs)
            ]
            columns = (..., slice(None, None, 1 if lengths else 2))
            assert scores[0][columns] == pytest.approx(scores[1][columns], abs=1e-4)
        words = [*line.split(), "two words", "", "</s>"]
        stepped = by_word(tallylm.kenlm, ours, words), by_word(real, theirs, words)
        columns = [0, 1, 2, 3] if lengths else [0, 1, 3]
        assert stepped[0][:, columns] == pytest.approx(stepped[1][:, columns], abs=1e-4)
        assert [word in ours for word in words] == [word in theirs for word in words]


def test_a_fitted_model_against_the_real_module(real, arpa):
    assert_same_as_kenlm(real, arpa, prose()[57_000:63_000].lower().split("\n"))


@pytest.mark.parametrize("name", ARPA_FILES[:2])
def test_kenlms_own_files_against_the_real_module(real, name):
    # These lack some suffixes, which KenLM fills in and then reports as longer matches.
    assert_same_as_kenlm(
        real, public(name), word_salad(parse_arpa(public(name).read_text())), False
    )


@pytest.mark.parametrize("name", ARPA_FILES)
def test_kenlm_loads_what_we_export_of_any_file(real, name, here):
    model, lines = tallylm.load(public(name)), word_salad(parse_arpa(public(name).read_text()))
    model.export("m.arpa")
    expected = model.score(lines).log_prob / np.log(10)
    assert list(map(real.Model("m.arpa").score, lines)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("options", [{"tokens": "char"}, {"tokens": "byte"}, {"prune": [1, 2]}])
def test_kenlm_loads_every_sort_of_export(real, options, here):
    tallylm.fit(
        write("a.txt", prose()[:9000] + "<s> a\0b"), "kn", order=3, output="m.arpa", **options
    )
    assert real.Model("m.arpa").score("a b") == pytest.approx(
        tallylm.kenlm.Model("m.arpa").score("a b")
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_odd_files_against_the_real_module(real, seed, here):
    """Words and n-grams are listed twice, in any order, and many look like markers."""
    rng = random.Random(seed)
    odd = ["<UNK>", "<Unk>", "<S>", "<0x0A>", "<0x3C>", "<0x41>", "\\end\\", "#", "-1", "a\xa0b"]
    words = [*rng.sample(odd, 4), "<s>", "</s>", "<unk>"]
    unigrams = rng.sample([*words, *rng.choices(words, k=2)], len(words) + 2)
    bigrams = [" ".join(rng.choices(words, k=2)) for _ in range(25)]
    text = f"\\data\\\nngram 1={len(unigrams)}\nngram 2={len(bigrams)}\n\n\\1-grams:\n"
    text += "".join(f"{-rng.random():.3f}\t{word}\t{-rng.random():.3f}\n" for word in unigrams)
    text += "\n\\2-grams:\n" + "".join(f"{-rng.random():.3f}\t{pair}\n" for pair in bigrams)
    path = Path(write("m.arpa", text + "\n\\end\\\n")).absolute()
    assert_same_as_kenlm(real, path, [" ".join(rng.choices(words + odd, k=6)) for _ in range(9)])


def test_a_tally_file_threads_and_pickles(arpa, here):
    tallylm.load(arpa).save("m.tally")
    model = pickle.loads(
        pickle.dumps(tallylm.kenlm.LanguageModel(b"m.tally", tallylm.kenlm.Config()))
    )
    lines = prose()[:30_000].lower().split("\n")
    expected = tallylm.load(arpa).score(lines).log_prob / np.log(10)

    def both_ways(line):
        return model.score(line), sum(score for score, _, _ in model.full_scores(line))

    with ThreadPoolExecutor(4) as pool:
        assert (
            pytest.approx(np.array([expected] * 2)) == np.array(list(pool.map(both_ways, lines))).T
        )


def test_states_are_equal_where_no_later_score_can_differ(arpa):
    model = tallylm.kenlm.Model(arpa)

    def after(*words):
        state = tallylm.kenlm.State()
        model.NullContextWrite(state)
        for word in words:
            model.BaseScore(state, word, state)
        return state

    assert (
        after("zzz", "the")
        == after("yyy", "the")
        == copy.deepcopy(after("the"))
        != after("of", "the")
    )
    assert len({after("zzz"), after(), after("the")}) == 2


def test_a_file_that_cannot_be_read_is_an_os_error(ram_file, here):
    for path in ("missing.arpa", ram_file):
        with pytest.raises(OSError, match="Cannot read model"):
            tallylm.kenlm.Model(path)


def test_pyctcdecode_decodes_the_same_on_both(real, arpa, monkeypatch):
    pytest.importorskip("pyctcdecode")
    labels, rng = ["", *" abcdefghijklmnopqrstuvwxyz"], np.random.default_rng(0)
    spoken = "the value of the expression is returned"
    frames = [labels.index(c) for letter in spoken for c in (letter, "")]
    logits = rng.normal(0, 1, (len(frames), len(labels))) + 6 * np.eye(len(labels))[frames]
    logits[2 * spoken.index("v"), labels.index("f")] = logits[2 * spoken.index("v")].max() + 0.5
    beams = []
    for module in (real, tallylm.kenlm):
        monkeypatch.setitem(sys.modules, "kenlm", module)
        for name in [name for name in sys.modules if name.startswith("pyctcdecode")]:
            monkeypatch.delitem(sys.modules, name)
        build = importlib.import_module("pyctcdecode").build_ctcdecoder
        beams.append(build(labels, str(arpa)).decode_beams(logits, beam_width=20))
    assert isinstance(beams[1][0][1], tallylm.kenlm.State)
    assert [beam[0] for beam in beams[0]] == [beam[0] for beam in beams[1]]
    assert [beam[-1] for beam in beams[0]] == pytest.approx(
        [beam[-1] for beam in beams[1]], abs=1e-3
    )
    assert beams[1][0][0] == spoken != build(labels).decode(logits)


def test_a_word_with_a_nul_is_found_as_it_is_spelled(here):
    fitted = tallylm.fit(["a b", "x\0y z"], "kn", output="m.tally")
    assert tallylm.kenlm.Model("m.tally").score("x\0y z") * np.log(10) == pytest.approx(
        fitted.score("x\0y z").log_prob[0]
    )
