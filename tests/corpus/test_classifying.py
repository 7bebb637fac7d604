"""Classifiers through the commands: labels in every form, and records out."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fasttext_files import VARIANTS, model_bytes
from sklearn import metrics
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tallylm
import tallylm.fasttext
from tallylm._io import store
from tallylm.sklearn import TextClassifier

from support import jsonl, rows, topical, write

TEXTS, LABELS = topical(120, 3, share=0.5)
PAIRS = list(zip(TEXTS, LABELS, strict=True))
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]
NEW_TEXTS, NEW_LABELS = topical(90, 3, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return tallylm.fit(TEXTS, labels=LABELS)


@pytest.fixture
def model(fitted, here):
    fitted.save("m.tally")
    write(
        "new.jsonl",
        jsonl({"text": t, "label": y} for t, y in zip(NEW_TEXTS, NEW_LABELS, strict=True)),
    )
    return fitted


def save_in_every_form():
    write("a.jsonl", jsonl({"text": text, "meta": {"Topic": label}} for text, label in PAIRS))
    lines = "".join(f"{label} ;{text}\r\n\r\n" for text, label in PAIRS)
    write("a.csv", "\ufeffOur posts\r\nLabel;Text\r\n" + lines)
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    write("a.txt", "\ufeff" + "".join(f"__label__{y} {text}\r\n\r\n" for text, y in PAIRS))
    for number, (text, label) in enumerate(PAIRS):
        write(f"folders/{label}/deeper/{number}.txt", text + "\n")
    for label in set(LABELS):
        write(f"files/{label}.txt", "".join(f"{text}\n" for text, y in PAIRS if y == label))


@pytest.mark.parametrize(
    "arguments",
    [
        "a.jsonl --label meta.topic",
        "a.csv --label label",
        "a.parquet --model classifier",
        "a.txt --label __label__",
        "a.txt --model classifier",
        "folders --label folder",
        "folders/t0 folders/t1 folders/t2 --model classifier",
        "files --label file",
    ],
)
def test_every_form_of_labels_gives_the_same_classifier(cli, fitted, arguments):
    save_in_every_form()
    cli("fit", *arguments.split(), "-o", "m.tally")
    loaded = tallylm.load("m.tally")
    assert np.allclose(loaded.probabilities(NEW_TEXTS), fitted.probabilities(NEW_TEXTS))
    result = json.loads(cli("eval", "m.tally", *arguments.split()[:-2], "--json"))
    assert (result["records"], result["accuracy"]) == (120, fitted.evaluate(RECORDS).accuracy)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, list, iter])
def test_tables_are_fitted_on_and_filtered(table, fitted):
    classifier = tallylm.fit(table(RECORDS), label="label")
    assert np.array_equal(classifier.probabilities(TEXTS), fitted.probabilities(TEXTS))
    report = classifier.filter(table(RECORDS), label="t1")
    assert type(report.rows) is type(table(RECORDS)) or table is iter
    assert set(classifier.classify(report.rows).label) == {"t1"}
    assert len(report.rows) == report.kept == report.mask.sum() > 30


@pytest.mark.parametrize(
    "values", [(10, 2, -1), (True, False, False), (0.5, 1, 2), ("1", "2", "x")]
)
def test_labels_keep_their_type(cli, values):
    labels = [values[int(label[1])] for label in LABELS]
    tallylm.fit(TEXTS, labels=np.array(labels), output="m.tally")
    assert tallylm.load("m.tally").labels == sorted(set(values))
    path = write("a.jsonl", jsonl([{"text": TEXTS[0]}]))
    assert rows(cli("classify", "m.tally", path))[0]["lm_label"] == labels[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            [{"text": "a", "label": "x"}, {"text": "b"}],
            "line 2: no label, as it has no field 'label'",
        ),
        (
            [{"text": "a", "label": "x"}, {"text": "b", "label": None}],
            "line 2: its label is missing",
        ),
        ([{"text": "a", "label": " "}], "line 1: its label is missing"),
        ([{"text": "a", "label": {"x": 1}}], "not a name"),
        ([{"text": "a", "label": "x"}] * 2, "every record has the label 'x'"),
        ([{"text": "a", "label": n} for n in range(30)], "no two records have the same label"),
        ([], "no text"),
    ],
)
def test_bad_labels_are_refused(cli, content, cause):
    path = write("a.jsonl", jsonl(content))
    assert cause in cli.refuses("fit", path, "--label", "label", "-o", "m.tally")
    assert not Path("m.tally").exists()


def test_a_record_with_no_label_can_be_set_aside(cli):
    write("a.jsonl", jsonl([*RECORDS, {"text": "b"}]))
    cli("fit", "a.jsonl", "--label", "label", "-o", "m.tally", "--rejects", "bad.jsonl")
    assert tallylm.load("m.tally").info()["training_records"] == 120
    assert rows(Path("bad.jsonl").read_text())[0]["line"] == 121


@pytest.mark.parametrize(
    ("labels", "cause"), [(LABELS[1:], "more texts"), (LABELS * 2, "more labels")]
)
def test_each_text_needs_one_entry_of_labels(labels, cause):
    with pytest.raises(tallylm.InputError, match=cause):
        tallylm.fit(TEXTS, labels=labels)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("score m.tally new.jsonl", "is a classifier"),
        ("generate m.tally", "is a classifier"),
        ("update m.tally new.jsonl -o n.tally", "takes a language model"),
        ("mix m.tally m.tally --weights 1,1 -o n.tally", "takes a language model"),
        ("classify kn.tally new.jsonl", "is a language model"),
        ("compare m.tally kn.tally --on new.jsonl", "not both"),
        ("filter m.tally new.jsonl -o out.jsonl --keep 0.5", "--label"),
        ("filter m.tally new.jsonl -o out.jsonl --label t9", "the labels are 't0', 't1', 't2'"),
        ("filter m.tally new.jsonl -o out.jsonl --label t0 --max-perplexity 9", "a classifier"),
        ("filter kn.tally new.jsonl -o out.jsonl --label t0 --keep 1", "a language model"),
        ("filter m.tally new.jsonl -o out.jsonl --label t0 --reasons new.jsonl", "new.jsonl"),
        ("fit new.jsonl --label label --order 3 -o n.tally", "--order is not an option"),
        ("select new.jsonl --like like.jsonl --keep 0.5 -o like.jsonl", "like.jsonl"),
    ],
)
def test_mistakes_get_one_line(cli, model, kn, command, cause):
    kn.save("kn.tally"), write("like.jsonl", jsonl(RECORDS))
    assert cause in cli.refuses(*command.split())


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_classify_writes_each_record_with_its_labels(cli, model, suffix):
    cli("classify", "m.tally", "new.jsonl", "-o", f"out.{suffix}", "--top", 2)
    read = {"jsonl": pl.read_ndjson, "csv": pl.read_csv, "parquet": pl.read_parquet}[suffix]
    written, probabilities = read(f"out.{suffix}"), model.probabilities(NEW_TEXTS)
    best = np.array(model.labels)[np.argsort(-probabilities, kind="stable")[:, :2]]
    assert written["text"].to_list() == NEW_TEXTS
    assert written["lm_label"].to_list() == best[:, 0].tolist()
    assert written["lm_probability"].to_list() == pytest.approx(probabilities.max(axis=1))
    listed = written["lm_labels"].to_list()
    assert (list(map(json.loads, listed)) if suffix == "csv" else listed) == best.tolist()


def test_a_label_stays_text_in_a_spreadsheet_a_page_and_a_terminal(cli):
    labels = ["=1+1,<b>", "\x1b[2J"]
    tallylm.fit(["a cat", "<i> shares"], labels=labels, output="m.tally")
    write("a.csv", "text\na cat\n<i> shares\n")
    cli("classify", "m.tally", "a.csv", "-o", "out.csv")
    assert [*csv.reader(Path("out.csv").read_text().splitlines())][1][1] == "'=1+1,<b>"
    cli("explain", "m.tally", "a.csv", "-o", "out.html")
    assert not any(tag in Path("out.html").read_text() for tag in ("<b>", "<i>"))
    assert "\x1b" not in cli("explain", "m.tally", "a.csv") + cli("info", "m.tally")


def test_limiting_the_labels_renormalises(model):
    found = model.classify(NEW_TEXTS, among={"T2", "t0"})
    chosen = model.probabilities(NEW_TEXTS)[:, [0, 2]]
    assert found.label.tolist() == np.array(["t0", "t2"])[chosen.argmax(axis=1)].tolist()
    assert found.probability == pytest.approx(chosen.max(axis=1) / chosen.sum(axis=1))
    assert len(model.classify([])) == 0
    assert list(found[1:3]) == [found[1], found[2]]


def test_a_folder_is_not_classified_twice(cli, model):
    write("in/a.txt", "\n".join(NEW_TEXTS)), write("in/b.txt", "\n")
    cli("classify", "m.tally", "in", "-o", "out/")
    cli("classify", "m.tally", "in", "-o", "out/")
    assert "Skipped 2 of 2" in cli.err
    cli("classify", "m.tally", "in", "-o", "out/", "--among", "t0")
    assert {row["lm_label"] for row in rows(Path("out/a.txt.jsonl").read_text())} == {"t0"}


def test_filter_keeps_the_most_probable(cli, model):
    probabilities = model.probabilities(NEW_TEXTS)[:, 1]
    filtering = "filter", "m.tally", "new.jsonl", "-o", "out.jsonl", "--label", "t1"
    filtering += "--keep-repetitive", "--json"
    report = json.loads(cli(*filtering, "--keep", 0.2, "--reasons", "why.jsonl"))
    best = np.sort(np.argsort(-probabilities, kind="stable")[:18])
    assert [row["text"] for row in rows(Path("out.jsonl").read_text())] == [
        NEW_TEXTS[i] for i in best
    ]
    assert report["cut_off"] == pytest.approx(probabilities[best].min(), abs=1e-6)
    why = rows(Path("why.jsonl").read_text())
    assert {row["lm_reason"] for row in why} == {"too_low"}
    assert [row["lm_score"] for row in why] == pytest.approx(
        np.delete(probabilities, best), abs=1e-6
    )
    assert json.loads(cli(*filtering, "--min-probability", 0.8))["kept"] == sum(
        probabilities >= 0.8
    )
    cli("classify", "m.tally", "new.jsonl", "-o", "labelled.jsonl")
    reusing = "filter labelled.jsonl --reuse-scores --label t1 --keep-repetitive -o again.jsonl"
    cli(*reusing.split())
    assert len(rows(Path("again.jsonl").read_text())) == sum(probabilities >= 0.5)


def test_eval_gives_scikit_learns_figures(cli, model):
    result = json.loads(cli("eval", "m.tally", "new.jsonl", "--positive", "t1", "--json"))
    found, is_t1 = model.classify(NEW_TEXTS).label, np.array(NEW_LABELS) == "t1"
    assert result["accuracy"] == metrics.accuracy_score(NEW_LABELS, found) < 1
    expected = metrics.precision_recall_fscore_support(NEW_LABELS, found)
    for name, column in zip(("precision", "recall", "f1", "records"), expected, strict=True):
        assert [each[name] for each in result["labels"].values()] == pytest.approx(column)
    scores = model.probabilities(NEW_TEXTS)[:, 1]
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(is_t1, scores), abs=1e-3)
    best = max(np.mean((scores >= cut) == is_t1) for cut in scores)
    assert np.mean((scores >= result["cut_off"]) == is_t1) == result["accuracy_at_cut_off"] == best
    assert "precision" in cli("eval", "m.tally", "new.jsonl")


@pytest.mark.parametrize("against", [[], ["--against", "all.tally"]])
def test_eval_gives_a_language_models_cut_off_as_filter_takes_it(cli, model, against):
    tallylm.fit([text for text, label in PAIRS if label == "t2"], "kn", output="t2.tally")
    tallylm.fit(TEXTS, "kn", output="all.tally")
    evaluating = "eval", "t2.tally", "new.jsonl", "--label", "label", *against, "--json"
    assert "--positive" in cli.refuses(*evaluating)
    result = json.loads(cli(*evaluating, "--positive", "t2"))
    scored = rows(cli("score", "t2.tally", "new.jsonl", *against))
    rates = [row["lm_difference" if against else "lm_bits_per_byte"] for row in scored]
    is_t2 = np.array(NEW_LABELS) == "t2"
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(~is_t2, rates))
    limit = "--max-bits-per-byte", result["cut_off"], "--keep-repetitive"
    cli("filter", "t2.tally", "new.jsonl", "-o", "out.jsonl", *limit, *against)
    kept = [row["label"] == "t2" for row in rows(Path("out.jsonl").read_text())]
    right = sum(kept) + sum(~is_t2) - kept.count(False)
    assert right / 90 == result["accuracy_at_cut_off"]


def test_explain_colours_the_word_that_decided(cli):
    tallylm.fit(
        ["é the cat", "é a cat", "é the bank", "é a bank"], labels=[*"ppmm"], output="m.tally"
    )
    write("a.txt", "é the bank\n")
    [found] = json.loads(cli("explain", "m.tally", "a.txt", "--json"))["documents"]
    strongest = max(found["words"], key=lambda word: word["weight"])
    assert (found["label"], found["against"]) == ("m", "p")
    assert (strongest["text"], strongest["start"]) == ("bank", 6)
    assert "48;5;75mbank" in cli("explain", "m.tally", "a.txt", "--color")
    assert "48;5;209mbank" in cli("explain", "m.tally", "a.txt", "--color", "--label", "p")


def test_compare_ranks_classifiers(cli, model):
    write("few.jsonl", jsonl(RECORDS[:5]))
    comparing = "compare classifier m.tally --train few.jsonl --on new.jsonl -o out.html --json"
    best, worst = json.loads(cli(*comparing.split()))["models"]
    assert (best["name"], best["accuracy"]) == (
        "m.tally",
        model.evaluate(Path("new.jsonl")).accuracy,
    )
    assert worst["behind_best"] == pytest.approx(best["accuracy"] - worst["accuracy"])
    assert worst["behind_interval"][0] > 0
    assert "is real" in Path("out.html").read_text()


def test_select_from_files(cli):
    texts, labels = topical(400, 4, share=0.6)
    write(
        "pool.jsonl",
        jsonl({"text": t, "label": y} for t, y in zip(texts, labels, strict=True)) + "x\n",
    )
    write(
        "like.txt", "\n".join(t for t, y in zip(*topical(40, 4, 1, 0.6), strict=True) if y == "t3")
    )
    selecting = "select pool.jsonl --like like.txt --keep 0.2 -o out.jsonl --rejects bad.jsonl"
    cli(*selecting.split())
    kept = [row["label"] for row in rows(Path("out.jsonl").read_text())]
    assert len(kept) == 80
    assert kept.count("t3") >= 76
    assert len(rows(Path("bad.jsonl").read_text())) == 1


def test_a_fasttext_file_is_a_model(cli, model):
    path = write("ft.bin", model_bytes(**next(iter(VARIANTS.values()))))
    labels, probabilities = tallylm.fasttext.load_model(path).predict(NEW_TEXTS)
    written = rows(cli("classify", path, "new.jsonl"))
    assert [["__label__" + row["lm_label"]] for row in written] == labels
    assert [row["lm_probability"] for row in written] == pytest.approx(
        np.ravel(probabilities), abs=1e-4
    )
    assert json.loads(cli("info", path, "--json"))["model"] == "fasttext"
    assert written[0]["lm_label"] in cli("explain", path, "new.jsonl")
    assert "it is a model" in cli.refuses("classify", "m.tally", "new.jsonl", "-o", path)
    assert "cut short" in cli.refuses("info", write("cut.bin", path.read_bytes()[:-9]))


def test_a_program_that_trains_with_fasttext(fitted):
    save_in_every_form()
    with pytest.warns(tallylm.TallyWarning, match="no effect: epoch"):
        tallylm.fasttext.train_supervised(input="a.txt", epoch=25, thread=1).save_model("m.bin")
    assert store.is_model_file(Path("m.bin").read_bytes())
    loaded = tallylm.fasttext.load_model("m.bin")
    assert loaded.predict(TEXTS[0])[0] == ("__label__" + LABELS[0],)
    assert loaded.test("a.txt")[:2] == (120, fitted.evaluate(RECORDS).accuracy)


def test_scikit_learn():
    pipeline = make_pipeline(FunctionTransformer(np.char.lower), TextClassifier())
    assert cross_val_score(pipeline, np.char.upper(TEXTS), LABELS, cv=3).mean() > 0.85
    frame, is_t0 = pd.DataFrame({"body": TEXTS, "id": 0}), np.array(LABELS) == "t0"
    assert (
        cross_val_score(TextClassifier("body"), frame, is_t0, cv=2, scoring="roc_auc").min() > 0.9
    )
    matrix = np.array([is_t0, ~is_t0, is_t0 & False, is_t0]).T.astype(int)
    assert np.mean(TextClassifier().fit(TEXTS, matrix).predict(TEXTS) == matrix) > 0.98


@pytest.mark.parametrize(
    "places",
    [
        "like -o like/",
        "like/new.jsonl -o like",
        "like -o a/ --dropped like/",
        "like -o like/b.jsonl",
    ],
)
def test_select_never_writes_among_its_examples(cli, model, places):
    write("like/new.jsonl", jsonl(RECORDS))
    assert "among the examples" in cli.refuses(
        "select", "new.jsonl", "--keep", 0.2, "--like", *places.split()
    )
    for like in (["like/new.jsonl"], "like"):
        with pytest.raises(tallylm.OptionError, match="among the examples"):
            tallylm.select("new.jsonl", "like/new.jsonl", like=like, keep=0.2)
    with pytest.raises(tallylm.InputError, match="there is no file"):
        tallylm.select("new.jsonl", "out.jsonl", like="lkie.txt", keep=0.2)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("limit", [{"keep": 0.6}, {"min_probability": 0.1}])
def test_stored_labels_give_the_models_choice_or_a_refusal(model, limit, suffix):
    options = {"label": "__label__t1", **limit}
    model.classify_files("new.jsonl", f"all.{suffix}", top=3)
    reused = tallylm.filter_scored(Path(f"all.{suffix}"), **options)
    assert reused.mask.tolist() == model.filter(NEW_TEXTS, **options).mask.tolist()
    model.classify_files("new.jsonl", f"best.{suffix}")
    with pytest.raises(tallylm.InputError, match="holds no probability"):
        tallylm.filter_scored(Path(f"best.{suffix}"), **options)


def test_a_matrix_of_labels_has_a_column_for_each(fitted):
    matrix = pd.get_dummies(LABELS).astype(int)
    for labels in (matrix, matrix.to_numpy(), pd.DataFrame(LABELS)):
        classifier = tallylm.fit(TEXTS, labels=labels, seed=np.int64(0))
        assert np.array_equal(classifier.probabilities(TEXTS), fitted.probabilities(TEXTS))
    with pytest.raises(tallylm.InputError, match="a row of 0 and 1"):
        tallylm.fit(TEXTS, labels=matrix.to_numpy().tolist())


def test_a_classifier_from_folders_is_tested_on_records(cli, model):
    save_in_every_form()
    cli("fit", "folders", "--label", "folder", "-o", "f.tally")
    assert cli("eval", "f.tally", "new.jsonl") == cli("eval", "m.tally", "new.jsonl")
