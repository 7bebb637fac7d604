import json
import math
import time
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tallylm
from tallylm.analysis.alignment import align, compacted, cut_at, cuts_in
from tallylm.text.documents import Texts
from tallylm.text.formats.records import Batch

from support import held_out_prose, jsonl, prose, write

TEST = held_out_prose()[:4000] + " é中\n"


@pytest.fixture(scope="module")
def kn():
    return tallylm.fit(prose()[:60_000], "kn")


@pytest.mark.parametrize("docs", ["file", "line", "paragraph"])
def test_each_figure_is_that_of_eval_on_the_same_bytes(ram, beam, kn, hf, here, docs):
    models, path = {"ram": ram, "beam": beam, "kn": kn, "hf": tallylm.load(hf)}, write("a", TEST)
    result = tallylm.compare(models, path, docs=docs)
    for row in result.models:
        alone = models[row.name].evaluate(path, docs=docs)
        assert (row.tokens, result.bytes, row.oov) == (alone.tokens, alone.bytes, alone.oov)
        assert row.bits_per_byte == pytest.approx(alone.bits_per_byte, rel=1e-5)
        assert row.accuracy == pytest.approx(alone.accuracy)
        assert row.interval[0] < row.bits_per_byte < row.interval[1]
        assert row.perplexity is None
    best, *_, worst = result.models
    assert (best.name, best.recency, best.behind_interval, worst.name) == (
        "ram",
        True,
        (0, 0),
        "hf",
    )
    assert worst.behind_interval[0] > 0
    assert "Perplexity" not in str(result)


def test_pairing_narrows_the_interval_and_equals_tie(beam):
    text = TEST.encode("ascii", "ignore").decode()
    other = tallylm.fit(prose()[:60_000], "beam", alpha=0.06)
    result = tallylm.compare({"a": beam, "b": beam, "c": other}, text, window=64)
    rows = {row.name: row for row in result.models}
    assert rows["a"].behind_interval == rows["b"].behind_interval
    assert np.ptp(result.models[-1].behind_interval) < np.ptp(result.models[-1].interval) / 5
    assert rows["a"].perplexity == pytest.approx(beam.evaluate(text, window=64).perplexity)


def test_windows_cut_every_tokenizer_at_the_same_bytes(ram, kn, hf):
    batch = compacted(Batch(Texts.of([TEST.replace("\n", " ") + "\n"]), False))
    cuts = cuts_in(batch.texts, 100, True)
    assert np.diff(cuts).mean() == pytest.approx(100, abs=2)
    for model in (ram, kn, tallylm.load(hf)):
        tokens = align(model.tokenizer, batch)
        assert tokens.stops[cut_at(tokens, cuts).offsets[1:-1] - 1].tolist() == cuts.tolist()
    lines = align(kn.tokenizer, compacted(Batch(Texts.of(["a b\nc d\n"]), False)))
    assert cut_at(lines, np.array([4])).given.tolist() == [1, 1]


def test_kinds_are_fitted_on_one_text_beside_a_saved_model(cli, ram_file):
    write("train.txt", prose()[:9000]), write("test.jsonl", jsonl([{"text": prose()[:3000]}]))
    entrants = "kn,order=2,prune=0,1", "beam", "unigram_plugin:Unigram", ram_file
    command = "compare", *entrants, "--train", "train.txt", "--on", "test.jsonl"
    rows = {row["name"]: row for row in json.loads(cli(*command, "--json"))["models"]}
    assert [rows[name]["training_bytes"] for name in entrants[1:3]] == [
        len(prose()[:9000].encode())
    ] * 2
    assert (rows["kn,order=2,prune=0,1"]["context"], rows[str(ram_file)]["fit_seconds"]) == (
        1,
        None,
    )
    assert "beam was fitted on about 100% of this text" in cli(*command, "-o", "c.html")
    assert Path("c.html").read_text("utf-8").count("<svg") == 4


def test_no_model_pays_for_a_newline_that_is_not_there(kn):
    result = tallylm.compare([kn, kn], ["a b", "c d\n", "", "e"])
    assert [(row.name, row.tokens) for row in result.models] == [("kn", 6), ("kn (2)", 6)]
    assert result.bytes == 8


def test_every_kind_is_fitted_on_all_of_a_table_or_a_generator():
    texts = ["a b c", "b c d"]
    for train in (pa.table({"text": texts}), iter(texts)):
        result = tallylm.compare(["kn,order=2", "kn"], "a b\n", train=train)
        assert [model.training_tokens for model in result.models] == [8, 8]


def test_bad_training_records_are_listed_once(cli):
    write("a.jsonl", '{"text": "a b"}\nbroken\n'), write("b.txt", "a b\n")
    cli("compare", "kn", "beam", "--train", "a.jsonl", "--on", "b.txt", "--rejects", "bad.jsonl")
    assert Path("bad.jsonl").read_text().count("broken") == 1


def test_refusals(cli, ram_file):
    write("a.txt", "a b"), write("empty.txt", "  ")
    assert "give --train to fit kn" in cli.refuses("compare", "kn", ram_file, "--on", "a.txt")
    assert "no model kind" in cli.refuses(
        "compare", "kn", "km", "--on", "a.txt", "--train", "a.txt"
    )
    assert "no text" in cli.refuses("compare", ram_file, "--on", "empty.txt")
    for bad in ("kn,order=x", "kn,prune=x", "kn,speed=2"):
        cli("compare", bad, "--on", "a.txt", "--train", "a.txt", status=2)
    assert "too few" in cli("compare", ram_file, "--on", "a.txt")


def test_mistakes_are_found_before_any_fit(cli, monkeypatch):
    write("a.txt", "a b"), write("empty.txt", "  ")
    command = "compare", "--train", "a.txt", "--on"
    assert "beam,orders=3" in cli(*command, "a.txt", "beam,orders=3,vocab-size=9")
    monkeypatch.setattr("tallylm.api.comparison.fit", None)
    assert "not an option" in cli.refuses(*command, "a.txt", "kn", "beam,order=3")
    assert "no file b.tally" in cli.refuses(*command, "a.txt", "kn", "b.tally")
    assert "no text" in cli.refuses(*command, "empty.txt", "kn")


def test_the_verdict_names_the_winner_the_gap_and_whether_it_is_real(ram, beam):
    result = tallylm.compare({"b": beam, "r": ram}, TEST)
    best, second = result.models
    assert result.verdict.startswith(f"r predicts this text best, with {best.bits_per_byte:.3f}")
    assert f"{second.bits_per_byte - best.bits_per_byte:.3f} (" in result.verdict
    assert "fewer than b. The gap is real" in str(result)
    assert "too short to tell" in tallylm.compare([beam, ram], TEST[:500]).verdict
    assert tallylm.compare({"y": beam, "x": beam}, TEST).verdict.startswith("x and y tie")
    halves = {name: tallylm.fit(name * 50 + "ab\n", "beam", orders=[0]) for name in "ab"}
    close = tallylm.compare(halves, ("a" * 128 + "b" * 128) * 20 + "a")
    assert "No clear winner: a leads" in close.verdict


def test_the_first_model_does_not_pay_for_start_up(monkeypatch):
    delays = iter([0.6])

    def slow_at_first(*arguments, **options):
        time.sleep(next(delays, 0))
        return tallylm.fit(*arguments, **options)

    monkeypatch.setattr("tallylm.api.comparison.fit", slow_at_first)
    result = tallylm.compare(["kn", "beam"], "a b\n", train=["a b c"])
    assert max(model.fit_seconds for model in result.models) < 0.5


def test_word_models_pay_alike_for_unknown_words():
    small, large = tallylm.fit(["a b"] * 3, "kn"), tallylm.fit(["a b", "c zzzzzzzz"] * 3, "kn")

    def spelling(text):
        rows = tallylm.compare({"small": small, "large": large}, text).models
        bits = {row.name: row.bits_per_byte * len(text) for row in rows}
        named = ("small", small), ("large", large)
        return [
            bits[name] + model.score([text[:-1]]).log_prob[0] / math.log(2) for name, model in named
        ]

    assert spelling("a zzzzzzzz\n") == pytest.approx([math.log2(3), 0], abs=1e-6)
    assert np.subtract(*spelling("a quick\n")) == pytest.approx(math.log2(3))


def test_padding_is_not_free_for_a_word_model(kn):
    plain, padded = (tallylm.compare([kn], f"the{gap}class of\n") for gap in (" ", " " * 100))
    assert padded.models[0].bits_per_byte == pytest.approx(plain.models[0].bits_per_byte)


def test_unicode_forms_share_their_bytes():
    text = "\u00dea\u00f0 er s\u00f3lr\u00edkt \u00ed dag og \u00e1 morgun l\u00edka\n" * 9
    decomposed = unicodedata.normalize("NFD", text)
    nfc, raw = (tallylm.fit(decomposed, "beam", normalize=form) for form in ("nfc", "none"))
    one, other = (tallylm.compare([nfc], each, window=50) for each in (text, decomposed))
    assert (one.bytes, one.models[0].interval) == (other.bytes, other.models[0].interval)
    mixed = tallylm.compare({"nfc": nfc, "raw": raw}, decomposed)
    assert mixed.bytes == len(decomposed.encode())
    for row in mixed.models:
        alone = {"nfc": nfc, "raw": raw}[row.name].evaluate(decomposed)
        assert row.bits_per_byte * mixed.bytes == pytest.approx(alone.bits_per_byte * alone.bytes)
        assert row.seen == 1


def test_unknown_words_are_shown(kn):
    assert "Unknown" not in str(tallylm.compare([kn], "the of\n"))
    header, row, *_ = str(tallylm.compare([kn], "the zxq of\n")).splitlines()
    assert row[header.index("Unknown") :].startswith("25.0%")
