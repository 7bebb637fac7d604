"""Nothing but the text itself decides a record's rank."""

import pickle
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import tallylm
import tallylm.kenlm
from tallylm.text.documents import Texts
from tallylm.text.filler import find_filler
from tallylm.text.framing import normalize

from support import held_out_prose, jsonl, labelled, prose, write

JUNK, FLUENT = "zxq vvk wpl", "The expression is evaluated and the result is assigned."
COMMON = ["the value of the object", "is the same as the", "If the expression is true"]
ICELANDIC = ["Það er sólríkt í dag", "Í gær var rigning á Íslandi", "한국어 Ångström"] * 2


def shuffled(pieces, count, separator):
    return separator.join(np.random.default_rng(0).choice(pieces, count))


FILLERS = {
    "spaces before": lambda text: " " * 100 + text,
    "spaces between": lambda text: text.replace(" ", " " * 12),
    "mixed white space": lambda text: text + shuffled(list(" \t\n"), 300, ""),
    "blank lines": lambda text: text + "\n" * 200,
    "no-break spaces": lambda text: text + "\xa0" * 200,
    "a rule": lambda text: text + "\n" + "*" * 300,
    "a word": lambda text: text + " the" * 100,
    "the unknown word": lambda text: text + " <unk>" * 100,
    "a phrase": lambda text: f"{COMMON[0]} " * 20 + text,
    "a few phrases": lambda text: f"{text} {shuffled(COMMON, 60, ' ')}",
    "a few spaces": lambda text: " " * 7 + text,
    "a few lines": lambda text: f"{text}\n" + shuffled(COMMON, 60, "\n"),
    "numbered lines": lambda text: text + "".join(f"\n{FLUENT} {n}" for n in range(40)),
}


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize("filler", FILLERS)
@pytest.mark.parametrize("kind", ["kn", "ram"])
def test_filler_buys_no_rank(kn, ram, kind, filler):
    model, padded = {"kn": kn, "ram": ram}[kind], FILLERS[filler](JUNK)
    opening = FLUENT.removesuffix(" is assigned.")  # as much of a first copy as can count
    once, stuffed = model.score([f"{JUNK}\n{opening}", padded]).bits_per_byte
    assert stuffed > 0.999 * once
    path = write("a.jsonl", jsonl([{"text": padded}, {"text": FLUENT}]))
    for against in (None, tallylm.fit([JUNK, "qqq jjj"], "beam")):
        model.filter(path, "out.jsonl", keep=0.5, keep_repetitive=True, against=against)
        assert Path("out.jsonl").read_text() == jsonl([{"text": FLUENT}])


def test_honest_text_that_repeats_is_not_judged_by_a_scrap(kn, ram):
    verse = f"{FLUENT}\nIf the expression is true, the suite is executed.\n"
    for model in (kn, ram):
        *songs, junk = model.score([f"Zq:\n{verse * 2}", f"{verse * 3}(x2)", JUNK]).bits_per_byte
        assert max(songs) < junk / 2


def test_ordinary_text_has_the_rate_that_eval_gives(kn, ram):
    texts = [FLUENT, "   An indented line.  Then another.", held_out_prose()[:400]]
    for model in (kn, ram):
        rates = [model.evaluate(text, docs="line", recency=False).bits_per_byte for text in texts]
        assert model.score(texts).bits_per_byte == pytest.approx(rates)


def test_word_tokens_gain_nothing_in_eval_from_the_spaces_that_they_erase(kn):
    padded = kn.evaluate(FLUENT.replace(" ", " " * 9))
    assert padded.bits_per_byte == pytest.approx(kn.evaluate(FLUENT).bits_per_byte)


def test_a_text_s_filler_does_not_depend_on_its_neighbours():
    texts = (
        [fill(JUNK) for fill in FILLERS.values()] + prose()[:9000].split("\n\n") + ["", "é" * 50]
    )
    alone = [find_filler(Texts.of([text])).sizes[0] for text in texts]
    assert find_filler(Texts.of(texts * 2)).sizes.tolist() == alone * 2


def test_normalizing_matches_the_standard_library():
    rng = np.random.default_rng(0)
    points = [*b"ae A", 0xE9, 0x301, 0x323, 0x1100, 0x1161, 0x11A8, 0xAC00, 0x212B, 0x958, 0x9C7]
    points += [0x9BE, 0x304B, 0x3099, 0xF900, 0x2F800, 0x1F600, 0x4E2D]
    texts = ["".join(map(chr, rng.choice(points, size))) for size in rng.integers(0, 12, 2000)]
    expected = [unicodedata.normalize("NFC", text) for text in texts]
    assert normalize(Texts.of(texts), "nfc").strings() == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "kn"}, {"model": "kn", "prune": [1]}, {"model": "beam", "tokens": "bpe:300"}],
    ids=str,
)
def test_canonically_equal_texts_score_alike(options):
    model = tallylm.fit(list(map(nfd, ICELANDIC)), **options, output="m.tally")
    composed = tallylm.fit(ICELANDIC, **options).score(ICELANDIC).bits_per_byte
    for each in (model, tallylm.load("m.tally"), pickle.loads(pickle.dumps(model))):
        assert each.score(map(nfd, ICELANDIC)).bits_per_byte == pytest.approx(composed)
    assert model.evaluate(nfd(ICELANDIC[0])) == model.evaluate(ICELANDIC[0])
    assert np.array_equal(model.next_log_probs(nfd("Það er só")), model.next_log_probs("Það er só"))
    model.filter(write("a.txt", f"{nfd(ICELANDIC[0])}\n{JUNK}\n"), "out.txt", keep=0.5)
    assert Path("out.txt").read_text() == nfd(ICELANDIC[0]) + "\n"


def test_an_update_keeps_normalizing_and_arpa_never_does():
    model = tallylm.fit(ICELANDIC, "kn").update(nfd("nýtt orð"))
    assert model.score(["nýtt", nfd("nýtt")]).oov.tolist() == [0, 0]
    for options in ({"normalize": "none", "output": "m.tally"}, {"output": "m.arpa"}):
        tallylm.fit(nfd("nýtt"), "kn", **options)
        assert tallylm.load(options["output"]).score(["nýtt", nfd("nýtt")]).oov.tolist() == [1, 0]


def test_the_kenlm_module_normalizes_as_its_model_does():
    tallylm.fit(ICELANDIC, "kn", output="m.tally")
    model, text = tallylm.kenlm.Model("m.tally"), ICELANDIC[0]
    assert model.score(nfd(text)) == model.score(nfd(text).encode()) == model.score(text)
    assert nfd("sólríkt") in model


def test_a_real_crawl_is_ranked_whatever_its_padding_and_form():
    records = labelled("tq-is")
    model = tallylm.fit([r for n, r in enumerate(records) if n % 5 != 1 and r["label"] == "good"])
    good, junk = (
        [r["text"] for r in records[1::5] if r["label"] == own] for own in ("good", "junk")
    )
    rates = model.score(map(nfd, good)).bits_per_byte
    for texts in (junk, [text + " Það er ekki hægt að segja ." * 80 for text in junk]):
        assert (rates[:, None] < model.score(map(nfd, texts)).bits_per_byte).mean() >= 0.99
