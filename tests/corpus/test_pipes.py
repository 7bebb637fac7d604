import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tallylm
from tallylm.text.formats import sources

from support import rows, sentences, topical, write

pytestmark = pytest.mark.timeout(120)


@contextmanager
def co_process(monkeypatch, job):
    """Run a job between two pipes, and give the other end of each."""
    (its_input, ours), (theirs, its_output) = os.pipe(), os.pipe()
    with (
        os.fdopen(its_input, "rb") as stdin,
        os.fdopen(theirs, "rb") as answers,
        ThreadPoolExecutor() as pool,
        os.fdopen(ours, "wb", buffering=0) as questions,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdin", io.TextIOWrapper(stdin))
        patch.setattr(sys, "stdout", stdout := os.fdopen(its_output, "w"))
        done = pool.submit(job)
        done.add_done_callback(lambda _: stdout.close())
        yield questions, answers
        questions.close()
        assert answers.read() == b""
        done.result()


@pytest.mark.parametrize(
    ("form", "header", "record"),
    [("text", "", "{}\n"), ("jsonl", "", '{{"text": "{}"}}\n'), ("csv", "id,text\r\n", "1,{}\r\n")],
)
def test_each_line_is_answered_before_the_next_is_written(monkeypatch, form, header, record):
    model, texts = tallylm.fit(sentences(50), "kn"), ["w1 w2", "é", "w3"]
    data = (header + "".join(map(record.format, texts))).encode()
    with co_process(monkeypatch, lambda: model.score_files("-", format=form)) as (ask, answers):
        sent = 0
        for text in texts:  # with the start of the next, which for é is half a character
            stop = data.index(b"\n", data.index(text.encode())) + 2
            ask.write(data[sent:stop])
            sent, answer = stop, json.loads(answers.readline())
            assert (answer["text"], answer["lm_log_prob"]) == (text, model.score(text).log_prob[0])


def test_a_classifier_answers_too(monkeypatch):
    texts, labels = topical(40, 2)
    classifier = tallylm.fit(texts, labels=labels)
    with co_process(monkeypatch, lambda: classifier.classify_files("-")) as (ask, answers):
        for text in texts[:3]:
            ask.write(text.encode() + b"\n")
            assert json.loads(answers.readline())["lm_label"] == classifier.classify(text).label[0]


def test_a_fast_pipe_gives_what_its_file_gives(monkeypatch, here):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 4096)
    model, path = tallylm.fit(sentences(50), "kn"), write("in.txt", "é\n".join(sentences(3000)))
    model.score_files(path, "out.jsonl")
    expected = [row | {"file": "-"} for row in rows((here / "out.jsonl").read_text("utf-8"))]
    with (
        co_process(monkeypatch, lambda: model.score_files("-")) as (ask, answers),
        ThreadPoolExecutor() as pool,
    ):
        printed = pool.submit(answers.read)
        ask.write(path.read_bytes())
        ask.close()
        assert rows(printed.result().decode()) == expected
