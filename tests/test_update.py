import json

import numpy as np
import pytest

import tallylm
from tallylm.testing import check_model

from support import held_out_prose, prose, shakespeare, write

OLD, NEW = (
    prose()[:30_000] + " of the" * 400,
    prose()[30_000:60_000] + "\nnaïve 中中 文" * 3 + " of the" * 300,
)
MANY_CHARACTERS = "".join(map(chr, range(0x4E00, 0x4F00)))


@pytest.mark.parametrize("kind", ["kn", "beam"])
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": "word"},
        {"tokens": "char", "docs": "file"},
        {"tokens": "byte", "docs": "line"},
        {"tokens": "word", "vocab_from": OLD[:5000]},
    ],
)
def test_the_same_scores_as_fitting_both(kind, options, here):
    tallylm.fit(OLD, kind, output="m.tally", **options)
    tallylm.update("m.tally", NEW, "m.tally")
    updated = tallylm.load("m.tally").update(MANY_CHARACTERS)
    both = tallylm.fit([OLD, NEW, MANY_CHARACTERS], kind, **options)
    lines = [*held_out_prose().split("\n"), "naïve 中中 of the of the", MANY_CHARACTERS]
    assert updated.score(lines).log_prob == pytest.approx(both.score(lines).log_prob, rel=1e-9)
    assert updated.info() == both.info()


@pytest.mark.parametrize("tokens", ["word", "char", "bpe:400"])
def test_ram_takes_in_new_tokens_and_keeps_its_gate(tokens):
    old = tallylm.fit(OLD + prose()[80_000:220_000], tokens=tokens, effort="fast")
    new = old.update(NEW)
    check_model(new, [NEW, "naïve 中中"], bulk=1000)
    assert np.array_equal(*(model.core.members[0].network.mixer.weights for model in (new, old)))
    assert new.score("naïve 中中").oov == 0
    assert new.score("naïve 中中").bits_per_byte < old.score("naïve 中中").bits_per_byte / 2
    assert new.evaluate(NEW).seen == 1


@pytest.mark.parametrize(("tokens", "old"), [("char", 50_000), ("word", 160_000)])
def test_ram_lands_within_two_percent_of_a_refit(tokens, old):
    train, test = shakespeare()
    first, second = train[:old], train[old:300_000]
    options = {"tokens": tokens, "effort": "fast" if tokens == "word" else "default"}
    updated, refitted = (
        tallylm.fit(first, **options).update(second),
        tallylm.fit([first, second], **options),
    )
    assert (
        updated.evaluate(test[:40_000]).cross_entropy
        < 1.02 * refitted.evaluate(test[:40_000]).cross_entropy
    )


def test_the_command_and_what_it_cannot_do(cli):
    old, new = write("old.txt", "a b\na c\n"), write("new.txt", "d e\n")
    cli("fit", old, "-o", "m.tally", "--model", "kn")
    assert json.loads(cli("update", "m.tally", new, "-o", "m.tally", "--json"))["vocabulary"] == 7
    assert "is an input" in cli.refuses("update", "m.tally", new, "-o", new)
    cli("fit", old, "-o", "m.tally", "--model", "kn", "--prune", "0 0 1")
    assert "pruned" in cli.refuses("update", "m.tally", new, "-o", "m.tally")
    cli("fit", old, "-o", "m.tally", "--model", "unigram_plugin:Unigram")
    assert "cannot be updated" in cli.refuses("update", "m.tally", new, "-o", "m.tally")


def test_lines_and_records_add_the_same_counts_to_a_stream_model():
    model, lines = tallylm.fit(OLD), ["a new line", "and another"]
    closed, bare = (model.update(lines, docs=docs).score([*lines, ""]) for docs in ("line", "file"))
    assert closed.log_prob == pytest.approx(bare.log_prob)
