"""A corpus whose lines read `<s> a b </s>` is the same corpus as without the markers."""

import json
from pathlib import Path

import pytest

import tallylm
from tallylm.text.documents import Texts

from support import sentences, write

pytestmark = pytest.mark.usefixtures("here")


def marked(lines):
    return [f"<s> {line} </s>" for line in lines]


def test_fitting_and_updating_skip_the_markers(cli):
    old, new = sentences(200), sentences(50, 1)
    tallylm.fit([*old, *new], "kn", order=3, output="plain.arpa")
    tallylm.fit(marked(old), "kn", order=3, output="m.tally")
    cli("update", "m.tally", write("new.txt", "\n".join(marked(new))), "-o", "m.tally")
    cli("export", "m.tally", "-o", "marked.arpa")
    assert Path("marked.arpa").read_text() == Path("plain.arpa").read_text()


@pytest.mark.parametrize("kind", ["kn", "ram", "beam"])
def test_scoring_and_evaluating_skip_the_markers(kind, cli):
    lines = sentences(30, 1)
    model = tallylm.fit(marked(sentences(200)), kind, tokens="word", output="m.tally")
    assert model.score(marked(lines)).log_prob == pytest.approx(model.score(lines).log_prob)
    rates = [model.score(text).bits_per_byte for text in (lines, marked(lines))]
    assert rates[1] == pytest.approx(rates[0])
    plain, tagged = (
        json.loads(cli("eval", "m.tally", write("t.txt", "\n".join(text)), "--json"))
        for text in (lines, marked(lines))
    )
    for field in ("perplexity", "tokens", "oov", "bits_per_byte"):
        assert tagged[field] == pytest.approx(plain[field])
    cli("explain", "m.tally", "t.txt")


def test_a_marker_is_skipped_anywhere_but_only_as_a_whole_word():
    model = tallylm.fit(["a </s> <s> b <s>c</s>"], "kn", order=2)
    assert model.vocabulary == ("<unk>", "</s>", "a", "b", "<s>c</s>")
    assert model.tokenizer.token_stops(b"<s> a b </s>").tolist() == [5, 7]
    texts = Texts.of(["<s> a </s> <s> b </s>\n<s> <s>c </s>", "</s>\ta"])
    assert list(model.tokenizer.without_skipped(texts)) == [b"a b\n<s>c", b"\ta"]
