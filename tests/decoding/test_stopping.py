import random
from itertools import pairwise

import pytest

import tallylm
from tallylm.decoding.stopping import until_sentences, until_stop


def cuttings(text):
    rng = random.Random(0)
    yield from ([text], list(text))
    for _ in range(10):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize(
    ("text", "stops", "kept"),
    [
        ("one aab two", ["ab"], "one a"),
        ("one, two. three", [".", ","], "one"),
        ("xabcd", ["abcd", "bc"], "xa"),
        ("ends in a start EN", ["END"], "ends in a start EN"),
        ("\nfirst", ["\n"], ""),
    ],
)
def test_stop_strings_however_the_text_is_cut(text, stops, kept):
    assert {"".join(until_stop(pieces, stops)) for pieces in cuttings(text)} == {kept}


@pytest.mark.parametrize(
    ("prompt", "text", "count", "kept"),
    [
        ("", "Dr. J. Smith paid 3.50, e.g. today. Then", 1, "Dr. J. Smith paid 3.50, e.g. today."),
        ("", 'He said "Go!" She went.\n\nIt', 2, 'He said "Go!" She went.'),
        ("Done.", " Next one ? More", 1, " Next one ?"),
        ("Ask Mr", ". Jones. More", 1, ". Jones."),
        ("", "A wrapped\nheading\n\nText. ", 1, "A wrapped\nheading"),
        ("", "他说：「走！」她走了。然后", 2, "他说：「走！」她走了。"),
        ("", "no end ", 1, "no end "),
    ],
)
def test_sentences_however_the_text_is_cut(prompt, text, count, kept):
    assert {"".join(until_sentences(pieces, count, prompt)) for pieces in cuttings(text)} == {kept}


def test_generation_ends_there_and_is_otherwise_the_same(ram, ram_file, cli):
    whole = ram.generate("The ", seed=1, length=400)
    stop = whole[30:33]
    assert "".join(ram.stream("The ", seed=1, stop=[stop, "☃"])) == whole.partition(stop)[0]
    arguments = "--prompt", "The ", "--seed", 1, "--length", 400, "--stop", r"\n", "--stop", "☃"
    assert cli("generate", ram_file, *arguments) == whole.partition("\n")[0] + "\n"
    assert "not empty" in cli.refuses("generate", ram_file, "--stop", "")


def test_a_model_of_lines_ends_a_sentence_with_its_line():
    model = tallylm.fit(["the cat sat"], "kn", order=2)
    assert model.generate("the", temperature=0, sentences=2) == " cat sat\nthe cat sat"


def test_a_stopped_run_leaves_its_trace(ram):
    trace = []
    assert " " not in ram.generate("Th", seed=1, stop=" ", regulate=True, trace=trace)
    assert trace
