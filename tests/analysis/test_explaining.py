import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import tallylm
from tallylm.analysis import explanation as explaining
from tallylm.interface import TopK
from tallylm.models.ram import model as ram_model

from support import held_out_prose, jsonl, prose, sentences, write

TEXT = "the  class\tof w1 zzq é中\n\n w2 an object  \nlast"


@pytest.fixture(scope="module")
def models(ram, beam, forest, hf):
    text = prose()[:20_000]
    plain = "kn", "ram-transformer", "token-clusters", "bit-clusters"
    fitted = {kind: tallylm.fit(text, kind) for kind in plain}
    letters = tallylm.fit(prose()[:60_000], "kn", tokens="char")
    return fitted | {
        "ram": ram,
        "beam": beam,
        "forest": forest,
        "hf": tallylm.load(hf),
        "pruned": tallylm.fit(text, "kn", tokens="bpe:300", docs="file", prune=[0, 1]),
        "mix": tallylm.mix([beam, letters], weights=[0.5, 0.5]),
    }


@pytest.fixture
def repeats_are_faults(monkeypatch):
    """Toy texts look like records, in which the regulators would let repeats stand."""
    monkeypatch.setattr("tallylm.decoding.regulators.setup.are_formulaic", lambda _: False)


KINDS = ["ram", "forest", "kn", "pruned", "beam", "token-clusters", "bit-clusters", "hf", "mix"]
KINDS += ["ram-transformer"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_keeps_the_text_and_agrees_with_the_model(models, kind):
    model = models[kind]
    found, result = model.explain(TEXT + "\n"), model.evaluate(TEXT + "\n")
    assert "".join(found.texts) == TEXT + "\n"
    assert len(found.texts) == result.tokens
    assert found.bits_per_byte == pytest.approx(result.bits_per_byte, rel=1e-4)
    for position in (1, 2):
        probs = np.exp(model.next_log_probs("".join(found.texts[:position])))
        best = np.sort(probs[probs >= 0.01])[::-1][:5]
        (record,) = found.records([position])
        tolerance = 0.004 if kind == "mix" else 1e-5
        assert [p for _, p in record["alternatives"]] == pytest.approx(best, abs=tolerance)
    assert (found.evidence is None) == (kind == "hf")
    if kind in ("kn", "pruned", "beam", "mix"):
        assert found.evidence.attribution.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("kn", {"order": 3}),
        ("beam", {}),
        ("ram", {"wiring": {"counted": ["1", "1-2"], "hidden": [4], "tallies": 1}}),
    ],
)
def test_the_counts_are_those_of_the_text(kind, options):
    rng = np.random.default_rng(0)
    text = "".join(rng.choice(["ab", "ac", "ab", "d", "e", "fa", "g", "hb"], 2500))
    evidence = (
        tallylm.fit(text, kind, tokens="char", docs="file", **options).explain("dab").evidence
    )
    for name, context in (("last token", "a"), ("last 2 tokens", "da")):
        source = evidence.names.index(name)
        assert evidence.counts[2, source] == text.count(context + "b")
        assert evidence.totals[2, source] == text[:-1].count(context)


def test_each_unknown_word_pays_for_its_own_spelling(models):
    model, texts = models["kn"], ["        qq zzzzzzzz <unk>", "c d"]
    found = model.explain(texts, docs="file")
    assert found.texts == ["        qq", " zzzzzzzz", " <unk>", "", "c", " d", ""]
    spelling = (found.bits + np.log2(found.probs))[:3] * np.log(2)
    assert spelling == pytest.approx([*map(model.tokenizer.spelling_cost, (b"qq", b"z" * 8)), 0])
    assert found.bits_per_byte == pytest.approx(model.evaluate(texts, docs="file").bits_per_byte)


def test_a_trace_of_records_keeps_their_ends(here):
    model = tallylm.fit(sentences(300), "kn", docs="paragraph")
    text = model.generate("w1", length=40, regulate={"gates": "none"}, seed=0, trace="t.jsonl")
    assert "\n\n" in text
    assert not model.explain(Path("t.jsonl")).unknown.any()


def test_a_new_name_is_credited_to_recency(ram):
    text = "the Zyxqwv said. " * 4
    *_, record = ram.explain(text).records([text.rindex("q")])
    assert record["decided_by"][0]["name"].startswith("recent")
    assert record["decided_by"][0]["bits"] > 0
    assert not any("recent" in name for name in ram.explain(text, recency=False).evidence.names)


def test_the_terminal_view_cannot_be_steered(cli, ram_file):
    write("a.txt", "an \x1b[2J object\x07 \u202e\x9b\n")
    plain = cli("explain", ram_file, "a.txt")
    assert plain.startswith("an \\x1b[2J object\\x07 \\u202e\\x9b\n")
    assert not re.search("[\x1b\x07\u202e\x9b]", plain)
    assert "\x1b[48;5;" in cli("explain", ram_file, "a.txt", "--color")


def test_records_and_saved_forms_read_alike(cli, ram_file):
    write("a.txt", "a b\nc\n"), write("b.txt", "\ufeffa b\r\nc\r\n")
    write("c.jsonl", jsonl([{"text": "a b"}, {"text": "c"}]))
    names = ("a.txt", "b.txt", "c.jsonl")
    found = [json.loads(cli("explain", ram_file, n, "--docs", "line", "--json")) for n in names]
    assert [each.pop("files")[0]["name"] for each in found] == list(names)
    assert found[0] == found[1] == found[2]
    assert [token["text"] for token in found[0]["by_token"]] == list("a b\nc\n")


def test_a_trace_shows_what_was_dropped_where(cli, here, repeats_are_faults):
    model = tallylm.fit(" ".join(f"{line}." for line in sentences(300, words=4)), "kn", order=2)
    options = {"regulate": True, "temperature": 0, "allow_loops": True, "trace": "t.jsonl"}
    text = model.generate("w1 w2.", length=60, **options)
    nodes = [
        r for r in tallylm.read_trace(Path("t.jsonl")) if r["type"] == "node" and not r["kept"]
    ]
    found = model.explain(Path("t.jsonl"), "t.html")
    assert "".join(found.texts).strip() == ("w1 w2." + text).strip()
    assert nodes
    assert [(a.text, a.gate) for a in found.asides] == [(n["text"], n["by"].upper()) for n in nodes]
    assert "".join(found.texts[: found.prompt_tokens]) == "w1 w2."
    assert {aside.reason for aside in found.asides} >= {"it repeated earlier text"}
    assert "Dropped: it repeated earlier text." in cli("trace", "t.jsonl")
    assert Path("t.html").read_text("utf-8").count("<del ") == len(nodes)


def test_a_compressed_trace_of_blank_lines_says_what_repeated(cli, repeats_are_faults):
    model = tallylm.fit("a b\n" + "\n" * 50, "beam", output="m.tally")
    options = {"regulate": True, "temperature": 0, "allow_loops": True}
    model.generate("a b\n\n", length=60, trace="t.jsonl.gz", **options)
    assert Path("t.jsonl.gz").read_bytes().startswith(b"\x1f\x8b")
    assert " blanks]" in cli("trace", "t.jsonl.gz")
    assert " blanks]" in cli("explain", "m.tally", "t.jsonl.gz")
    assert "alone" in cli.refuses("explain", "m.tally", "t.jsonl.gz", "t.jsonl.gz")


@pytest.mark.parametrize("kind", ["ram", "kn", "beam", "pruned"])
def test_decomposed_text_scores_as_in_eval_and_stays_as_typed(models, kind):
    text = "the caf\u00e9 \ud55c\uae00 of" + " " * 40 + "\u00c5land\n"
    typed = unicodedata.normalize("NFD", text)
    found, composed = models[kind].explain(typed), models[kind].explain(text)
    assert "".join(found.texts) == typed
    assert [unicodedata.normalize("NFC", each) for each in found.texts] == composed.texts
    assert found.bits.tolist() == composed.bits.tolist()
    assert found.bits_per_byte == pytest.approx(models[kind].evaluate(typed).bits_per_byte)


@pytest.mark.parametrize("kind", ["ram", "kn"])
def test_typos_lead_the_words_whatever_the_punctuation(models, kind):
    text = (
        "\u201cThe value\u201d of the objcet \u2014 is the \u2018name\u2019 of a fucntion\u2026\n"
    )
    words = models[kind].explain(text).words
    assert {word.text for word in words[:2]} == {"objcet", "fucntion"}
    assert all(word.text.isalpha() and text.startswith(word.text, word.start) for word in words)


@pytest.mark.parametrize("kind", ["ram", "forest", "beam"])
def test_details_of_some_tokens_are_those_of_the_whole(models, kind, monkeypatch):
    monkeypatch.setattr(ram_model, "_LEAN_SECTION", 200)
    found, chosen = models[kind].explain(held_out_prose()[:3000]), np.array([0, 5, 6, 200, 500])
    core, docs, some = found.scored.model, found.scored.docs, found.scored.details(chosen)
    assert some.alternative_probs == pytest.approx(
        core.score_tokens(docs, TopK(5, 0.01)).top_probs[chosen], abs=0.01
    )
    assert some.evidence.attribution == pytest.approx(
        core.evidence(docs, TopK(0, 1)).attribution[chosen], abs=1e-5
    )


def test_sections_remember_a_bracket_that_opened_long_before(ram, monkeypatch):
    monkeypatch.setattr(ram_model, "_LEAN_SECTION", 300)
    monkeypatch.setattr(ram_model, "HORIZON", 4200)
    texts = ["(" + "an object of the class. " * 250, "a name " * 700]
    found = ram.explain(texts, recency=False)
    assert np.log(found.probs) == pytest.approx(found.scored.model.log_probs(found.scored.docs))


def test_erased_bytes_and_joined_line_ends_are_placed(here):
    pieces = {"a": 0, "b": 1, ".": 2, "\n": 3, ".\n": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [(".", "\n")]))
    backend.normalizer = tokenizers.normalizers.Replace("\u200b", "")
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save("t.json")
    model, lines = tallylm.fit("ab.\nba.\n" * 9, "beam", tokens="hf:t.json"), ["a\u200bb.", "ba"]
    found = model.explain(lines, docs="line")
    assert found.texts == ["a", "\u200bb", ".\n", "b", "a", "\n"]
    assert found.spelling_bits == pytest.approx([0, 24, 0, 0, 0, 0], abs=1e-4)
    assert found.bits_per_byte == pytest.approx(model.evaluate(lines, docs="line").bits_per_byte)


def test_files_are_named_and_json_is_what_python_gives(cli, ram_file):
    paths = [write("a.txt", "one"), write("empty.txt", ""), write("b.txt", "two\n")]
    assert cli("explain", ram_file, *paths).startswith("==> a.txt <==\none\n==> b.txt <==\ntwo\n")
    printed = json.loads(cli("explain", ram_file, *paths, "--json"))
    assert printed["files"] == [{"name": "a.txt", "token": 0}, {"name": "b.txt", "token": 3}]
    assert printed == json.loads(json.dumps(tallylm.load(ram_file).explain(paths).facts()))


def test_refusals(cli, ram_file, monkeypatch):
    write("a.html", held_out_prose()), write("empty.txt", "")
    assert "would be overwritten" in cli.refuses("explain", ram_file, "a.html", "-o", "a.html")
    assert "must end in .html" in cli.refuses("explain", ram_file, "a.html", "-o", "a.txt")
    assert "no text" in cli.refuses("explain", ram_file, "empty.txt")
    monkeypatch.setattr(explaining, "MAX_TOKENS", 1000)
    assert "up to 1,000 tokens" in cli.refuses("explain", ram_file, "a.html")


def test_a_page_replaces_a_page_but_no_other_kind_of_file(cli, ram_file):
    text = write("a.txt", "some text")
    for name, content in {"model.html": ram_file.read_bytes(), "rows.html": b'{"a": 1}\n'}.items():
        Path(name).write_bytes(content)
        assert "is no web page" in cli.refuses("explain", ram_file, text, "-o", name)
        assert Path(name).read_bytes() == content
    for _ in range(2):
        cli("explain", ram_file, text, "-o", "page.html")
