"""`fit --answer` learns from two fields of records, and `answer` runs the program on more."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tallylm
from tallylm.text.formats.records import Reading
from tallylm.text.pairs import read_pairs

from support import jsonl, write

WORDS = ["stone", "paper", "scissors", "lizard", "well", "fire", "water", "sponge"]
SHEET = "\ufeffId;Word;Back\r\n" + "".join(f"1;{word};{word[::-1]}\r\n" for word in WORDS)
SHEET += "2;1+1=;\r\n3;;\r\n"


@pytest.fixture(scope="module")
def reverser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answering")
    sheet = write(folder / "sheet.csv", SHEET)
    tallylm.fit(Path(sheet), field="word", answer="back", output=folder / "back.tally")
    return folder / "back.tally"


def test_a_sheet_is_filled_in_and_no_answer_is_a_formula(cli, reverser):
    cli("answer", reverser, write("a.csv", SHEET), "--field", "word", "-o", "b.csv")
    lines = Path("b.csv").read_text().splitlines()
    assert lines[:2] == ["Id;Word;Back;lm_answer", "1;stone;enots;enots"]
    assert lines[-2] == "2;1+1=;;'=1+1"


def test_lines_and_tables_get_the_same_answers(cli, reverser):
    prompts, wanted = ["", "a\tb c", "cafe\u0301"], [None, "c b\ta", "éfac"]
    printed = cli("answer", reverser, write("a.txt", "\n".join(prompts)))
    assert [json.loads(line)["lm_answer"] for line in printed.splitlines()] == wanted
    cli("answer", reverser, "a.txt", "-o", "b.parquet")
    assert pd.read_parquet("b.parquet")["lm_answer"].tolist()[1:] == wanted[1:]
    model = pickle.loads(pickle.dumps(tallylm.load(reverser)))
    assert model.answer(pd.DataFrame({"text": prompts})) == wanted
    assert model.answer(["two\nlines"]) == ["senil\nowt"]
    assert model.answer([]) == []
    assert model.answer([" "]) == [None]


def test_words_lose_a_separator_only_if_it_is_a_word():
    lines = ["a b", "c d e", "f g h i", "j", "k l m n o"]
    pairs = [{"text": line, "to": line} for line in lines]
    model = tallylm.fit(pairs, answer="to", tokens="word")
    assert model.answer(["p q=>", "p q => ", " "]) == ["p q=>", "p q", None]


@pytest.mark.usefixtures("here")
def test_every_sort_of_record_gives_the_same_pairs():
    records = [{"text": text, "to": to} for text, to in zip("abcd", ["x\r\ny", 7, None, ""])]  # noqa: B905
    for inputs in (
        records,
        iter(records),
        pd.DataFrame(records),
        Path(write("a.jsonl", jsonl(records))),
    ):
        assert read_pairs(inputs, Reading("line"), "to") == [("a", "x\ny"), ("b", "7"), ("d", "")]


def test_whole_numbers_stay_whole_in_a_column_with_gaps():
    table = pd.DataFrame({"text": list("abc"), "to": [1, None, 30]})
    assert read_pairs(table, Reading("line"), "to") == [("a", "1"), ("c", "30")]
    records = [{"text": "a", "to": to} for to in (np.int64(7), np.float32(0.5), True)]
    assert [to for _, to in read_pairs(records, Reading("line"), "to")] == ["7", "0.5", "true"]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.csv", "text,other\na,b\n", [], "no field 'to' (fields present: 'text', 'other')"),
        ("a.csv", "text,to\na,\n", [], "no record has an answer"),
        ("a.jsonl", '{"text": "a", "to": [1]}', [], "a.jsonl, line 1: the answer must be text"),
        ("a.csv", f"text,to\na,{'b' * 20_000}\n", [], "line 2 passes the limit of 16,384"),
        ("a.txt", "a=b\n", [], "plain text"),
        ("a.csv", "text,to\na,b\n", ["--field", "to"], "names the prompt itself"),
        ("a.csv", "text,to\na,b\n", ["--model", "kn"], "not --model kn"),
        ("a.csv", "text,to\na,b\n", ["--label", "to"], "not an option of a classifier"),
        ("a.csv", "text,to\na,b\n", ["--tokens", "byte"], "char or word"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_mistakes_in_fitting(cli, name, content, options, cause):
    arguments = write(name, content), "--answer", "to", *options
    assert cause in cli.refuses("fit", *arguments, "-o", "a.tally")


def test_seconds_must_be_a_number():
    with pytest.raises(tallylm.OptionError, match="seconds"):
        tallylm.fit([{"text": "a", "to": "b"}], answer="to", settings={"seconds": "soon"})


def test_only_a_program_answers(ram):
    with pytest.raises(tallylm.OptionError, match="fit --answer"):
        ram.answer(["a"])
