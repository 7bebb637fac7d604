import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm.tables import ngrams

from references import kneser_ney, parse_arpa, sentence_log10
from support import encode, prose, public, sentences, write

pytestmark = pytest.mark.usefixtures("here")


def exported(model):
    model.export("m.arpa")
    return parse_arpa(Path("m.arpa").read_text("utf-8"))


def assert_same_entries(actual, expected, tolerance=2e-6):
    assert actual.keys() == expected.keys()
    assert (
        np.abs(np.array([actual[g] for g in expected]) - list(expected.values())).max() < tolerance
    )


def test_the_published_vector():
    entries = exported(tallylm.fit(["a b", "a c", "b a c"], "kn", order=2))
    half, common = -0.30103, -0.6146491
    expected = {
        "<s>": [0, half],
        "<unk>": [-1, 0],
        "</s>": [common, 0],
        "a": [common, half],
        "b": [common, half],
        "c": [-0.7659168, half],
        "<s> a": [-0.3422159, 0],
        "<s> b": [-0.5404639, 0],
        "a b": [-0.5404639, 0],
        "a c": [-0.37773663, 0],
        "b a": [-0.4301247, 0],
        "b </s>": [-0.4301247, 0],
        "c </s>": [-0.20660876, 0],
    }
    assert_same_entries(entries, {tuple(gram.split()): pair for gram, pair in expected.items()})


@pytest.mark.parametrize(
    ("order", "prune"),
    [
        (1, None),
        (2, None),
        (5, None),
        (20, None),
        (3, [0, 0, 1]),
        (4, [0, 1, 1, 2]),
        (3, [3, 3, 4]),
    ],
)
@pytest.mark.parametrize("shard_bits", [7, 20])
def test_matches_the_textbook_however_it_is_sharded(order, prune, shard_bits, monkeypatch):
    monkeypatch.setattr(ngrams, "_SHARD_BITS", shard_bits)
    monkeypatch.setattr(ngrams, "_MERGED_AT_ONCE", 64)
    lines = [*sentences(150, order, words=90), "", "w1 <unk> w2", " ".join(sentences(40, 99))]
    model = tallylm.fit(lines, "kn", order=order, prune=prune or [0])
    expected = kneser_ney([line.split() for line in lines], order, prune)
    assert_same_entries(exported(model), expected)
    model.save("m.tally")
    tests = [*sentences(50, 100, words=120), "", " ".join(sentences(200, 101))]
    wanted = [sentence_log10(expected, line) * math.log(10) for line in tests]
    for path in ("m.tally", "m.arpa"):
        assert tallylm.load(path).score(tests).log_prob == pytest.approx(wanted, rel=1e-6)
    assert np.exp(model.next_log_probs("w1 w2")).sum() == pytest.approx(1, abs=1e-5)


def test_discounts_fall_back_by_themselves_and_memory_follows_the_data():
    tallylm.fit(["a b"] * 1000, "kn", output="m.tally")
    assert tallylm.load("m.tally").info()["fallback_orders"] == [1, 2, 3, 4, 5]
    assert Path("m.tally").stat().st_size < 5000


def test_the_next_word():
    model = tallylm.fit(["a b", "a c"], "kn")
    assert model.vocabulary == ("<unk>", "</s>", "a", "b", "c")
    steps = zip(["", "a", "a b"], [2, 3, 1], strict=True)
    total = sum(model.next_log_probs(prompt)[token] for prompt, token in steps)
    assert model.score("a b").log_prob == pytest.approx(total)


def test_accuracy_is_that_of_whole_distributions():
    model, lines = tallylm.fit(prose()[:40_000], "kn"), prose()[39_000:45_000].split("\n")
    hits = []
    for line in lines:
        words = line.split()
        for position, token in enumerate([*encode(model, line).tokens, model.tokenizer.end]):
            logs = model.next_log_probs(" ".join(words[:position]))
            hits.append(logs[token] >= logs.max() - 1e-9)
    assert model.evaluate(lines).accuracy == pytest.approx(np.mean(hits))


def test_a_vocabulary_limit_makes_the_rest_unknown():
    limited = tallylm.fit(["c a b a", "a b d"], "kn", vocab_size=2)
    assert_same_entries(
        exported(limited), exported(tallylm.fit(["<unk> a b a", "a b <unk>"], "kn"))
    )
    assert limited.score("a c").oov == 1


@pytest.mark.parametrize(
    "text",
    ["今天天气很好，我们去公园散步。", "วันนี้อากาศดีมาก เราไปเดินเล่นกัน", "これは日本語の文章です。"],
)
def test_default_words_are_refused_where_there_are_none(text):
    with pytest.raises(tallylm.InputError, match='tokens="char"'):
        tallylm.fit([text] * 3, "kn")
    assert tallylm.fit([text], "kn", tokens="word").info()["vocabulary"] <= 4


@pytest.mark.parametrize(
    "text",
    ["今天 天气 很 好 ， 我们 去 公园", "오늘 날씨가 좋습니다", "An English text on 北京大学"],
)
def test_spaced_text_in_any_script_is_fitted(text):
    assert tallylm.fit([text], "kn").score(text).oov == 0


@pytest.mark.parametrize(
    "option", [{"order": 0}, {"order": 65}, {"prune": [1, 0]}, {"prune": [0] * 6}]
)
def test_bad_settings_are_refused(option):
    with pytest.raises(tallylm.OptionError, match=next(iter(option))):
        tallylm.fit("a b", "kn", **option)


def renamed(part):
    return public(f"wikitext-2/wiki.{part}.tokens").read_text("utf-8").replace("<unk>", "UNKNOWN")


@pytest.mark.parametrize(("prune", "perplexity"), [([0], 220.139), ([0, 0, 1], 225.683)])
def test_wikitext_perplexity_is_kenlms(prune, perplexity):
    model = tallylm.fit(renamed("train"), "kn", prune=prune)
    assert model.evaluate(renamed("test")).perplexity == pytest.approx(perplexity, abs=0.002)


def test_wikitext_with_its_own_unk():
    model = tallylm.fit(public("wikitext-2/wiki.train.tokens"), "kn")
    result = model.evaluate(public("wikitext-2/wiki.test.tokens"))
    assert (result.tokens, result.oov) == (245_569, 0)
    assert result.perplexity == pytest.approx(220.14, abs=0.05)


@pytest.mark.skipif(not shutil.which("lmplz"), reason="KenLM's lmplz is not on the path")
@pytest.mark.parametrize("prune", [[0], [0, 1, 2], [1]])
def test_every_ngram_is_that_of_lmplz(prune):
    text = write("train.txt", renamed("valid"))
    command = ["lmplz", "-o", "3", "-S", "200M", "--text", text, "--prune", *map(str, prune)]
    theirs = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    ours = tallylm.fit(text, "kn", order=3, prune=prune)
    assert_same_entries(exported(ours), parse_arpa(theirs), 1e-3)
