from functools import partial

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import tallylm

from support import read

TEXTS = ["one two", None, "three\nfour"]
READ = ["one two", "", "three\nfour"]
RECORDS = [
    {"id": n, "text": text, "chat": [{"role": "user", "content": text}]}
    for n, text in enumerate(TEXTS)
]
TABLES = {
    "pandas": pd.DataFrame,
    "pandas on Arrow": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "pandas from Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "pandas in chunks": lambda rows: (pd.DataFrame([row]) for row in rows),
    "Polars": pl.DataFrame,
    "lazy Polars": pl.LazyFrame,
    "Arrow table": pa.Table.from_pylist,
    "Arrow batch": pa.RecordBatch.from_pylist,
    "Arrow stream": lambda rows: pa.Table.from_pylist(rows).to_reader(2),
    "Arrow dataset": lambda rows: pyarrow.dataset.dataset(pa.Table.from_pylist(rows)),
    "Arrow structs": pa.array,
    "datasets": datasets.Dataset.from_list,
    "datasets reordered": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]),
    "datasets streamed": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "NumPy records": lambda rows: pd.DataFrame(rows).to_records(),
    "named tuples": lambda rows: pd.DataFrame(rows).itertuples(),
    "dicts": iter,
    "series of dicts": pd.Series,
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_read_by_field(kind):
    table = partial(TABLES[kind], RECORDS)  # some can be read only once
    assert read(table()) == READ
    assert read(table(), field="chat.content") == READ
    with pytest.raises(tallylm.InputError, match=r"no field 'body'.*'id', 'text'"):
        read(table(), field="body")
    with pytest.raises(tallylm.InputError, match="holds 0, not text"):
        read(table(), field="id")


@pytest.mark.parametrize(
    "column",
    [
        pd.Series,
        lambda texts: pd.Series(texts, ["columns", "column_names", "b"], "category"),
        lambda texts: pd.Series(texts, dtype="string"),
        lambda texts: [text or np.nan for text in texts],
        lambda texts: np.array(texts, object),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
        lambda texts: pa.chunked_array([texts[:1], texts[1:]]),
        lambda texts: list(pa.array(texts)),
        pl.Series,
        pa.array,
    ],
)
def test_a_missing_value_is_a_blank_document(column):
    assert read(column(TEXTS)) == READ


def test_calls_agree_on_a_table_and_its_texts(beam):
    table = pd.DataFrame({"body": READ, "n": range(3)})
    assert beam.score(table, field="body").log_prob.tolist() == beam.score(READ).log_prob.tolist()
    assert beam.evaluate(table, field="body") == beam.evaluate(READ)
    fitted = tallylm.fit(table, "beam", field="body")
    assert fitted.evaluate(READ) == tallylm.fit(READ, "beam").evaluate(READ)
    with pytest.raises(tallylm.OptionError, match="use `score`"):
        beam.score_files(table)


@pytest.mark.parametrize("texts", [[["a", "b"]], np.array([["a", "b"]]), pl.Series([["a", "b"]])])
def test_lists_of_tokens_are_told_how(texts):
    with pytest.raises(tallylm.InputError, match=r'" "\.join'):
        read(texts)


def test_nothing_at_all_is_no_blank_document():
    with pytest.raises(tallylm.InputError, match="not NoneType"):
        read(None)


def test_half_an_emoji_in_a_string():
    assert read(["a \ud83d b", "\ude00\nc"]) == ["a \ufffd b", "\ufffd\nc"]
