"""KenLM's binary files, against the ARPA file behind them and against KenLM's module."""

import gzip
import json
import pickle
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tallylm
import tallylm.kenlm
from tallylm.testing import check_model
from tallylm.text.documents import Documents

from references import ccnet_form
from support import (
    BINARIES,
    held_out_prose,
    jsonl,
    prose,
    rows,
    sentence_piece_model,
    sentences,
    topical,
    write,
)

pytestmark = pytest.mark.usefixtures("here")

ARPA, PIECES = BINARIES / "six.arpa.gz", str(BINARIES / "pieces.model")
NAMES = sorted(path.stem for path in BINARIES.glob("*-[2-6].bin"))
EXACT = [name for name in NAMES if not name.startswith(("quantised", "both"))]
LINES = [
    line.replace("w1 ", "größere-Wörter ")
    for line in [*sentences(45, words=20), *sentences(200, 1, 24), "", "w2 <unk> w3"]
]
MARKERLESS = (
    "\\data\\\nngram 1=3\nngram 2=1\n\n\\1-grams:\n-1\t<unk>\t0\n-0.3\ta\t-0.2\n-0.4\tb\t0\n\n"
    "\\2-grams:\n-0.1\ta b\n\n\\end\\\n"
)
LN_10 = np.log(10)


def binary(name):
    return BINARIES / f"{name}.bin"


def assert_scores_as_kenlm(path, lines):
    theirs, ours = pytest.importorskip("kenlm").Model(str(path)), tallylm.kenlm.Model(path)
    words = [[word for line in lines for word in each.full_scores(line)] for each in (ours, theirs)]
    assert np.array(words[0]) == pytest.approx(np.array(words[1]), abs=1e-5)
    totals = tallylm.load(path).score(lines).log_prob / LN_10
    assert totals == pytest.approx(list(map(theirs.score, lines)), abs=1e-4)


@pytest.mark.parametrize("name", EXACT)
def test_it_scores_as_its_arpa_file(name):
    model, source = tallylm.load(binary(name)), tallylm.load(ARPA, order=int(name[-1]))
    found, expected = model.score(LINES), source.score(LINES)
    assert found.log_prob == pytest.approx(expected.log_prob, abs=1e-5)
    assert found.oov.tolist() == expected.oov.tolist()
    assert model.info()["ngrams"] == source.info()["ngrams"]
    for prompt in ("", "w2 w3 w2", LINES[3][:-3], "zzz"):
        ranked = [np.sort(each.next_log_probs(prompt)) for each in (model, source)]
        assert ranked[0] == pytest.approx(ranked[1], abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_scores_as_kenlm(name):
    assert_scores_as_kenlm(binary(name), LINES)


@pytest.mark.skipif(not shutil.which("build_binary"), reason="build_binary is not on the path")
@pytest.mark.parametrize("order", range(2, 7))
@pytest.mark.parametrize(
    "structure", ["probing", "trie", "-q 8 trie", "-a 255 trie", "-q 9 -b 4 -a 255 trie"]
)
def test_each_structure_and_order_on_prose(order, structure):
    tallylm.fit(
        prose().splitlines(), "kn", order=order, prune=[0, 0, order % 2][:order], output="m.arpa"
    )
    command = ["build_binary", "-S", "50M", *structure.split(), "m.arpa", "m.bin"]
    subprocess.run(command, check=True, capture_output=True)
    lines = held_out_prose().splitlines()
    assert_scores_as_kenlm(
        Path("m.bin"), [*lines, *(" ".join(line.split()[::-1]) for line in lines)]
    )


@pytest.mark.parametrize("name", ["probing-6", "compressed-5"])
def test_it_keeps_the_contract(name):
    check_model(tallylm.load(binary(name)), LINES[:60], bulk=3000)


@pytest.mark.parametrize("name", ["probing-6", "trie-2", "markerless"])
def test_the_likeliest_words_are_those_that_score_best(name):
    model = tallylm.load(binary(name))
    for line in LINES[40:50]:
        tokens = model.token_scores(line, top=4)
        for number, token in enumerate(tokens):
            before = [model.tokenizer.end, *(each.id for each in tokens[:number])]
            docs = Documents.of([[*before, word] for word in range(len(model.tokenizer))])
            logs = model.log_probs(docs)[docs.offsets[1:] - 1]
            if not model.tokenizer.ends_lines:
                logs = np.delete(logs, model.tokenizer.end)
            best = [log for log in sorted(logs, reverse=True)[:4] if log > -60]
            assert [each.log_prob for each in token.top] == pytest.approx(best, abs=1e-5)


def test_states_merge_as_kenlms_do():
    kenlm = pytest.importorskip("kenlm")

    def classes(module):
        model, seen, found = module.Model(str(binary("both-6"))), {}, []
        model.BeginSentenceWrite(state := module.State())
        for word in " ".join(LINES).split():
            model.BaseScore(state, word, state := module.State())
            found.append(seen.setdefault(state, len(seen)))
        return found

    assert classes(tallylm.kenlm) == classes(kenlm)


def test_every_command_takes_one(cli):
    path, text = binary("probing-6"), write("t.txt", "\n".join(LINES[45:]))
    ours, source = (json.loads(cli("eval", each, text, "--json")) for each in (path, ARPA))
    assert ours == source | {"accuracy": None} | {
        name: pytest.approx(value)
        for name, value in source.items()
        if "perp" in name or "_" in name
    }
    assert json.loads(cli("info", path, "--json"))["structure"] == "probing"
    for command in ("generate", "--temperature", 0), ("complete",):
        assert cli(command[0], path, "--prompt", "w2 w", *command[1:]) == cli(
            command[0], ARPA, "--prompt", "w2 w", *command[1:]
        )
    cli("filter", path, text, "--keep", 0.5, "--against", binary("trie-2"), "-o", "kept.txt")
    assert 80 < len(Path("kept.txt").read_text().splitlines()) <= 101
    assert "w2" in cli("explain", path, text)
    standings = json.loads(cli("compare", path, ARPA, "--on", text, "--json"))["models"]
    assert standings[0]["bits_per_byte"] == pytest.approx(standings[1]["bits_per_byte"])
    assert "only hashes" in cli.refuses("export", path, "-o", "back.arpa")
    assert "cannot be updated" in cli.refuses("update", path, text, "-o", "new.tally")


@pytest.mark.parametrize("name", ["trie-4", "both-6"])
def test_a_trie_becomes_arpa_again(name):
    model = tallylm.load(binary(name))
    model.export("back.arpa")
    assert tallylm.load("back.arpa").score(LINES).log_prob == pytest.approx(
        model.score(LINES).log_prob
    )


@pytest.mark.parametrize("name", ["probing-6", "wordless-trie-3"])
def test_it_can_be_saved_and_pickled_with_its_options(name):
    model = tallylm.load(binary(name), order=2, normalize="nfc")
    model.save("m.tally")
    expected = tallylm.load(ARPA, order=2).score(LINES).log_prob
    for again in (tallylm.load("m.tally"), pickle.loads(pickle.dumps(model))):
        assert again.score(LINES).log_prob == pytest.approx(expected, abs=1e-5)
        assert again.info()["normalize"] == "nfc"


def test_without_its_words_it_writes_none():
    model = tallylm.load(binary("wordless-trie-3"))
    for call in (model.generate, model.complete, lambda: model.export("m.arpa")):
        with pytest.raises(tallylm.OptionError, match="built with -v"):
            call()
    assert not Path("m.arpa").exists()


def test_raw_text_gets_ccnets_perplexity(cli):
    import sentencepiece

    cutter = sentencepiece.SentencePieceProcessor(model_file=PIECES)
    theirs = pytest.importorskip("kenlm").Model(str(binary("pieces")))
    texts = [f" 漢字 {text.title()}\n1984 — “{text[:9]}” 字" for text in topical(30, 3)[0]]
    lines = [" ".join(cutter.encode_as_pieces(ccnet_form(text))) for text in texts]
    assert "漢字" in theirs  # a word of the model that SentencePiece does not know
    write("raw.jsonl", jsonl({"text": text} for text in texts))
    scored = rows(
        cli("score", binary("pieces"), "raw.jsonl", "--tokens", PIECES, "--normalize", "ccnet")
    )
    expected = list(map(theirs.perplexity, lines))
    assert [row["lm_perplexity"] for row in scored] == pytest.approx(expected, rel=1e-5)
    assert list(map(tallylm.kenlm.Model(binary("pieces")).perplexity, lines)) == pytest.approx(
        expected, rel=1e-5
    )
    assert "name their file with --tokens" in cli.refuses("score", binary("pieces"), "raw.jsonl")
    other = write("other.model", sentence_piece_model())
    assert "not made with this" in cli.refuses("info", binary("pieces"), "--tokens", other)


def test_an_arpa_file_of_pieces_is_not_taken_for_words(cli):
    fitted = tallylm.fit(LINES, "kn", order=2, tokens=PIECES, output="m.arpa")
    assert "name their file with --tokens" in cli.refuses("info", "m.arpa")
    scores = tallylm.load("m.arpa", tokens=PIECES).score(LINES).log_prob
    assert scores == pytest.approx(fitted.score(LINES).log_prob, rel=1e-5)
    assert tallylm.load("m.arpa", tokens="word").vocabulary[2:] == fitted.vocabulary[2:]

    tallylm.fit([" ".join(map(str, range(200))), "\u2581bar"], "kn", order=1, output="m.arpa")
    assert tallylm.load("m.arpa").score("\u2581bar").oov == 0  # one such word is only a word


@pytest.mark.parametrize("path", ["m.arpa", binary("markerless")])
def test_with_no_sentence_markers_a_line_is_its_words_alone(path):
    write("m.arpa", MARKERLESS)
    tallylm.load(path).save("m.tally")
    tallylm.load("m.arpa").export("again.arpa")
    for model in map(tallylm.load, (path, "m.tally", "again.arpa")):
        scores = model.score(["a b", "a a\nb", "x"])
        assert scores.log_prob / LN_10 == pytest.approx([-0.4, -1.2, -1])
        assert scores.tokens.tolist() == [2, 3, 1]
        assert model.score("a b").perplexity == pytest.approx([10**0.2])
        assert model.score("b", context="a ").log_prob / LN_10 == pytest.approx([-0.1])
        assert model.evaluate(["a b", ""]).perplexity == pytest.approx(10**0.2)
        assert len(model.explain("a b").bits) == 2
    assert tallylm.kenlm.Model(path).score("a b", bos=False, eos=False) == pytest.approx(-0.4)
    assert tallylm.kenlm.Model(path).score("a b") == pytest.approx(-1.4)  # </s> is <unk>, as there


def test_perplexity_without_unknown_words_is_that_of_query():
    model = tallylm.kenlm.Model(ARPA)
    known = [log10 for line in LINES for log10, _, oov in model.full_scores(line) if not oov]
    result = tallylm.load(ARPA).evaluate(LINES)
    assert result.perplexity_without_oov == pytest.approx(10 ** -np.mean(known))
    assert result.perplexity_without_oov < result.perplexity


def test_a_lower_order_leaves_the_rest_of_an_arpa_file_unread():
    text = gzip.decompress(ARPA.read_bytes())
    write("cut.arpa", text[: text.index(b"\\4-grams") + 100] + b"\n")
    tallylm.load(ARPA).save("m.tally")
    models = [tallylm.load(path, order=3) for path in ("cut.arpa", "m.tally", binary("probing-6"))]
    expected = tallylm.load(binary("rest-3")).score(LINES).log_prob
    for model in models:
        assert model.score(LINES).log_prob == pytest.approx(expected, abs=1e-5)
    assert tallylm.load("m.tally", order=9).info()["order"] == 6
    with pytest.raises(tallylm.OptionError, match="takes no `order`"):
        tallylm.load(Path(__file__).parents[2] / "released" / "1" / "ram.tally", order=2)


def at(offset, new):
    return lambda data: data[:offset] + new + data[offset + len(new) :]


@pytest.mark.parametrize("name", ["probing-6", "both-6"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b"version 5", b"version 4"), "format 4, and only 5"),
        (
            lambda data: data.replace(b"format version 5\n", b"incomplete\n\0\0\0\0\0\0"),
            "unfinished",
        ),
        (at(56, struct.pack(">fffIIIQ", 0, 1, -0.5, 1, 2**32 - 1, 0, 1)), "big-endian"),
        (at(96, b"\x09"), "unknown structure 9"),
        (at(88, b"\x05"), "cut short or altered"),
        (at(116, b"\xff"), "cut short or altered"),
        (lambda data: data.replace(b"\0w2\0", b"\0w?\0"), "does not match its hash"),
        (lambda data: data + b"more", "cut short or altered"),
    ],
)
def test_a_changed_file_is_refused(name, change, message):
    with pytest.raises(tallylm.ModelFileError, match=message):
        tallylm.load(write("m.bin", change(binary(name).read_bytes())))


@pytest.mark.parametrize("name", ["rest-3", "both-6", "wordless-probing-3"])
def test_a_file_that_is_cut_anywhere_is_refused(name):
    data = binary(name).read_bytes()
    for size in [*range(34, 200, 7), *range(200, len(data), 331), len(data) - 1]:
        with pytest.raises(tallylm.ModelFileError, match="cut short"):
            tallylm.load(write("m.bin", data[:size]))


def test_a_file_that_is_cut_while_in_use_is_noticed():
    path = write("m.bin", binary("probing-6").read_bytes())
    model, module = tallylm.load(path), tallylm.kenlm.Model(path)
    path.write_bytes(b"")
    for score in (model.score, module.score):
        with pytest.raises(tallylm.ModelFileError, match="overwritten"):
            score("w2 w3")


def test_a_markerless_binary_never_ends_a_line():
    write("m.arpa", MARKERLESS)
    ours, source = (tallylm.load(path) for path in (binary("markerless"), "m.arpa"))
    assert np.sort(ours.next_log_probs("b")) == pytest.approx(np.sort(source.next_log_probs("b")))


def test_a_sentence_may_end_only_after_some_words():
    ending = MARKERLESS.replace("1=3", "1=4").replace("-1\t<unk>", "-99\t</s>\n-1\t<unk>")
    ending = ending.replace("2=1", "2=2").replace("a b\n", "a b\n-0.5\tb </s>\n")
    model = tallylm.load(write("m.arpa", ending))
    for each in (model, tallylm.shrink(model)):
        assert each.score(["a b", "a"]).log_prob / LN_10 == pytest.approx([-0.9, -99.5])
    assert tallylm.kenlm.Model("m.arpa").score("a b") == pytest.approx(-0.9)


def test_without_its_words_it_still_checks_its_pieces():
    data = bytearray(binary("pieces").read_bytes())
    data[100] = 0  # the flag that says that words follow
    write("wordless.bin", bytes(data[: data.rindex(b"<unk>\0")]))
    texts = [*topical(30, 3)[0], "1984 zzz!"]
    paths = "wordless.bin", binary("pieces")
    found, expected = (tallylm.load(path, tokens=PIECES).score(texts) for path in paths)
    assert found.log_prob == pytest.approx(expected.log_prob)
    assert found.oov.tolist() == expected.oov.tolist()
    with pytest.raises(tallylm.OptionError, match="not made with this tokenizer"):
        tallylm.load("wordless.bin", tokens=str(write("other.model", sentence_piece_model())))


def test_no_model_file_loses_what_cannot_be_had_again(cli):
    shutil.copy(binary("probing-6"), "lm.bin")
    cli("export", ARPA, "-o", "lm.arpa")
    before = [Path(name).read_bytes() for name in ("lm.bin", "lm.arpa")]
    for command in ("export", "shrink"):
        assert "is a KenLM binary" in cli.refuses(command, "lm.arpa", "-o", "lm.bin")
    assert "is an input" in cli.refuses("export", "lm.arpa", "--order", 2, "-o", "lm.arpa")
    assert [Path(name).read_bytes() for name in ("lm.bin", "lm.arpa")] == before


def test_a_second_model_takes_the_tokens_and_the_form(cli):
    path, reads_as = binary("pieces"), ("--tokens", PIECES, "--normalize", "ccnet")
    text = write("t.txt", topical(1, 3)[0][0].upper())
    cli("export", path, *reads_as, "-o", "own.tally")
    cli("fit", text, "--model", "kn", *reads_as, "-o", "lm.arpa")
    shutil.copy("lm.arpa", "lm.txt")
    for first, second in ("own.tally", path), ("lm.arpa", "lm.txt"), ("lm.txt", "lm.arpa"):
        (row,) = rows(cli("score", first, text, "--against", second, *reads_as))
        assert row["lm_difference"] == pytest.approx(0)
    assert "none must have" in cli.refuses("score", "own.tally", text, "--against", ARPA)


def test_a_probing_binary_that_cannot_be_merged_is_named(cli):
    models = binary("trie-2"), binary("probing-2")
    refusal = cli.refuses("mix", *models, "--weights", "1,1", "-o", "both.arpa")
    assert "probing-2.bin cannot be merged" in refusal


def test_a_model_ties_with_itself_in_another_format(cli):
    text = write("t.txt", "\n".join(sentences(2000, 1)))
    cli("fit", write("train.txt", "\n".join(sentences(50))), "--model", "kn", "-o", "lm.tally")
    cli("export", "lm.tally", "-o", "lm.arpa")
    assert " tie, at " in cli("compare", "lm.tally", "lm.arpa", "--on", text)
