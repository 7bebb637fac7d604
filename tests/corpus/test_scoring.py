import csv
import io
import itertools
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import xopen

import tallylm

from support import jsonl, rows, sentences, write

TEXTS = ["the name is bound", 'a "quoted", café', "", "a tab\tand\ntwo lines", "☃ \\ \x01"]
RECORDS = [{"id": f"0{n}", "text": text} for n, text in enumerate(TEXTS)]
ADDED = ["lm_tokens", "lm_oov", "lm_log_prob", "lm_perplexity", "lm_bits_per_byte"]
FORMATS = ["jsonl", "csv", "tsv", "parquet", "arrow"]


def save(name, records, separator=","):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), name, row_group_size=2)
        return Path(name)
    if name.endswith("arrow"):
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_file(name, table.schema) as file:
            file.write_table(table, 2)
        return Path(name)
    if name.endswith("jsonl"):
        return write(name, jsonl(records))
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter="\t" if name.endswith("tsv") else separator)
    writer.writeheader(), writer.writerows(records)
    return write(name, text.getvalue())


def load(name):
    if name.endswith("parquet"):
        return pq.read_table(name).to_pylist()
    if name.endswith("arrow"):
        return pa.ipc.open_file(name).read_all().to_pylist()
    with xopen(name, "rt", encoding="utf-8", newline="") as file:
        if "jsonl" in name:
            return rows(file.read())
        return list(csv.DictReader(file, delimiter="\t" if "tsv" in name else ","))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_any_format_to_any_other_keeps_order_and_fields(kn, source, target):
    kn.score_files(save(f"in.{source}", RECORDS), f"out.{target}")
    scored = load(f"out.{target}")
    assert [list(row) for row in scored] == [["id", "text", *ADDED]] * 5
    assert [{"id": row["id"], "text": row["text"]} for row in scored] == RECORDS
    for name, expected in kn.score(TEXTS).columns("lm_").items():
        found = [np.nan if row[name] in (None, "") else float(row[name]) for row in scored]
        assert np.array_equal(found, expected, equal_nan=True)
    assert scored[2]["lm_bits_per_byte"] in (None, "")


@pytest.mark.parametrize("target", [*FORMATS, "jsonl.gz", "jsonl.bz2", "csv.xz", "jsonl.zst"])
def test_plain_text_gets_file_line_and_text(kn, target):
    kn.score_files(
        [write("a.txt", 'x "y"\\\0\n\né'), write("empty.txt", ""), write("b.txt", "z\n")],
        f"out.{target}",
    )
    found = [(row["file"], int(row["line"]), row["text"]) for row in load(f"out.{target}")]
    assert found == [
        ("a.txt", 1, 'x "y"\\\0'),
        ("a.txt", 2, ""),
        ("a.txt", 3, "é"),
        ("b.txt", 1, "z"),
    ]


def test_a_json_record_keeps_its_very_bytes(cli, kn_file):
    line = '{ "n": 123456789012345678901234567890, "x": 1.10, "text": "\\u00e9", "m": {"a": [NaN]}'
    assert cli("score", kn_file, write("a.jsonl", line + "} \r\n")).startswith(
        line + ',"lm_tokens":2,'
    )


@pytest.mark.parametrize("source", FORMATS)
def test_an_existing_field_is_never_overwritten(cli, kn_file, source):
    cli("score", kn_file, save(f"in.{source}", RECORDS), "-o", f"once.{source}")
    assert "--prefix" in cli.refuses("score", kn_file, f"once.{source}", "-o", "twice.jsonl")
    assert not Path("twice.jsonl").exists()
    assert len(rows(cli("score", kn_file, f"once.{source}", "--prefix", "new_"))[0]) == 12


@pytest.mark.parametrize("target", ["csv", "parquet"])
def test_a_field_that_first_appears_late_is_kept(kn, target):
    records = [{"text": "a", "n": 1}] * 30 + [{"text": "b", "n": 2.5, "tags": ["x"]}]
    kn.score_files(save("in.jsonl", records), f"out.{target}")
    last = load(f"out.{target}")[-1]
    assert (last["n"], last["tags"]) in [("2.5", '["x"]'), (2.5, ["x"])]


def test_fields_that_fit_no_column_are_an_error(kn):
    with pytest.raises(tallylm.InputError, match=r"in\.jsonl.*write JSON Lines"):
        kn.score_files(
            save("in.jsonl", [{"text": "a", "n": 1}] * 9 + [{"text": "a", "n": "x"}]), "out.parquet"
        )


def test_parquet_types_nesting_and_nulls(kn):
    records = [
        {"day": date(2020, 1, n), "doc": {"body": text}, "raw": b"\xff"}
        for n, text in ((1, "a"), (2, None))
    ]
    path = save("in.parquet", records)
    with pytest.raises(tallylm.InputError, match=r"in\.parquet, line 2: .*null"):
        kn.score(path, field="doc.body")
    with pytest.raises(tallylm.InputError, match="fields present: 'day', 'doc'"):
        kn.score(path)
    for target in ("parquet", "jsonl"):
        kn.score_files(path, f"out.{target}", field="doc.body", rejects="bad.jsonl")
    assert load("out.parquet")[0].items() >= records[0].items()
    assert load("out.jsonl")[0].items() >= {"day": "2020-01-01", "raw": "/w=="}.items()
    assert [row["line"] for row in load("bad.jsonl")] == [2]


@pytest.mark.parametrize(
    "saved",
    [
        'id,text\n1,a b\n2,"c, d"\n',
        '\ufeffid,text\r\n1,a b\r\n2,"c, d"',
        "id;Text\n1;a b\n2;c, d\n",
        "sep=;\nid; TEXT \n1;a b\n2;c, d\n",
        'Customer notes,\n\nid,text\n\n1,a b\n,\n2,"c, d"\n,\n\n',
        "text\tid\ra b\t1\rc, d\t2\r",
        'text\na b\n"c, d"\n',
        'id, "text"\n1, a b\n2, "c, d"\n',
        'Details,,Values\nid,text,n\n1,a b,1\n2,"c, d",2\n',
    ],
    ids=range(9),
)
def test_csv_as_people_save_it(kn, saved):
    assert (
        kn.score(write("a.csv", saved)).log_prob.tolist()
        == kn.score(["a b", "c, d"]).log_prob.tolist()
    )


def test_tsv_with_bare_quotation_marks(cli, kn_file):
    texts = ['"Hello" he said', '"never closed', "plain", '5" disk']
    path = write("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert [row["text"] for row in rows(cli("score", kn_file, path))] == texts


def test_tsv_that_reads_two_ways_asks_which(cli, kn_file):
    command = "score", kn_file, write("a.tsv", 'id\ttext\n1\t"open\n2\tclosed"\n')
    assert "line 2: the next 2 lines are one row if" in cli.refuses(*command)
    assert [row["text"] for row in rows(cli(*command, "--format", "csv"))] == ["open\n2\tclosed"]
    assert [row["text"] for row in rows(cli(*command, "--format", "rawtsv"))] == [
        '"open',
        'closed"',
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("id,body\n1,a\n", "line 1: no field 'text'.*'id', 'body'"),
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells under a header of 2"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quotation mark"),
        ("id,type,body\n1,image,a\n2,text,b\n3,text,c\n", "line 1: no field 'text'"),
        ("text,text\na,b\n", "several columns"),
    ],
)
def test_bad_csv_is_named(kn, saved, message):
    with pytest.raises(tallylm.InputError, match=rf"a\.csv.*{message}"):
        kn.score(write("a.csv", saved))


def test_text_never_becomes_a_formula(cli, kn_file):
    cli("score", kn_file, write("a.txt", "=1+1\n@x\n-5\n-x\n"), "-o", "out.csv")
    assert [row["text"] for row in load("out.csv")] == ["'=1+1", "'@x", "-5", "'-x"]
    assert "3 cells" in cli.err
    cli("score", kn_file, write("b.txt", "=1\n@2\n+1.2.3\n-.\n+.5e-3\n"), "-o", "b.csv")
    assert [row["text"] for row in load("b.csv")] == ["'=1", "'@2", "'+1.2.3", "'-.", "+.5e-3"]


def test_a_folder_mirrors_its_inputs(cli, kn_file):
    write("in/a.txt", "a\n"), write("in/sub/b.jsonl", jsonl(RECORDS)), write("in/empty.txt", "")
    cli("score", kn_file, "in", "-o", "out")
    assert [len(load(f"out/{name}.jsonl")) for name in ("a.txt", "sub/b", "empty.txt")] == [1, 5, 0]
    cli("score", kn_file, "in/a.txt", write("other/a.txt", "b\n"), "-o", "both/")
    assert [load(f"both/{name}/a.txt.jsonl")[0]["text"] for name in ("in", "other")] == ["a", "b"]
    assert "inside an input" in cli.refuses("score", kn_file, "in", "-o", "in/scored/")


def test_threads_change_nothing(cli, kn_file):
    path = write("a.txt", "\n".join(sentences(500)))
    assert cli("score", kn_file, path, "--threads", 1) == cli(
        "score", kn_file, path, "--threads", 4
    )


@pytest.mark.parametrize("form", ["tsv", "rawtsv"])
def test_cells_keep_their_very_bytes_in_their_own_format(kn, form):
    kn.score_files(write("a.tsv", 'n\ttext\n1\tHe said "hi"\n2\t"Hello"\n'), "out.tsv", format=form)
    cells = [line.split("\t")[1] for line in Path("out.tsv").read_text().splitlines()]
    assert cells == ["text", 'He said "hi"', '"Hello"']


def test_parquet_values_that_python_has_no_type_for(kn):
    text, times = (
        pa.array(["a", "b"], pa.string_view()),
        pa.array([1234567891234567891] * 2, pa.timestamp("ns")),
    )
    pq.write_table(pa.table({"text": text, "at": times}), "a.parquet")
    kn.score_files("a.parquet", "out.jsonl")
    assert load("out.jsonl")[0]["at"] == "2009-02-13 23:31:31.234567891"
    assert kn.filter("a.parquet", "kept.parquet", keep=0.5, by="at").kept == 1
    kn.score_files(["a.parquet", write("b.txt", "c")], "out.parquet")
    assert pq.read_table("out.parquet")["at"].cast(pa.int64()).to_pylist() == [
        times[0].value
    ] * 2 + [None]


@pytest.mark.parametrize("values", [[1.5, True], [[1.5, True]], [{"a": [1.5]}, {"a": [True]}]])
def test_values_that_parquet_would_change_are_an_error(kn, values):
    with pytest.raises(tallylm.InputError, match="write JSON Lines"):
        kn.score_files(
            save("a.jsonl", [{"text": "a", "v": value} for value in values]), "out.parquet"
        )
