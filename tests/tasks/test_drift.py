import json

import numpy as np
import pytest

import tallylm
from tallylm._io.store import Checkpoint
from tallylm.analysis.comparison import paired
from tallylm.tasks.drift import prompts
from tallylm.tasks.drift.methods import SAMPLING, DecodingMethod, MethodRunner
from tallylm.tasks.drift.prompts import Output, TopicJudge, answer_f1

from scripted import GOOD, embed
from support import prose, public, write


def test_the_judge():
    prompt = prompts.Prompt("a tomato", "x", ("the stock market",))
    texts = [
        " ".join(GOOD),
        " ".join(GOOD[:1] * 2),
        f"{GOOD[0]} The shares fell on the market.",
        "",
    ]
    figures = TopicJudge(embed, "").figures([prompt] * 4, [Output(text, 1, 1) for text in texts])
    assert figures["clean"].tolist() == [1, 0, 0, 0]
    assert figures["loops"].tolist() == [0, 1, 0, 0]
    assert figures["off_topic"].tolist() == [0, 0, 0.5, 0]


def test_f1_and_intervals():
    assert answer_f1(" The Denver Broncos won.\nMore", "Denver Broncos") == pytest.approx(0.8)
    noise = np.random.default_rng(0).normal(size=400)
    assert paired(noise + 1, noise) == pytest.approx({"value": 1, "low": 1, "high": 1})
    alone, grouped = (
        paired(np.sort(noise), 0 * noise, groups) for groups in (None, np.arange(400) // 100)
    )
    assert alone["high"] - alone["low"] == pytest.approx(2 * 1.96 / 20, rel=0.15)
    assert grouped["high"] > 3 * alone["high"]


def test_tuning_and_test_prompts_share_no_article():
    public(prompts.XQUAD), public(prompts.WIKITEXT)
    tuning, test = prompts.open_prompts(None)
    assert len(tuning) >= 60
    assert len(test) >= 300
    tuned = {prompt.article for prompt in tuning}
    assert not tuned & {prompt.article for prompt in test + prompts.questions(None, False)}
    assert all(len(prompt.decoys) == 11 and prompt.text not in prompt.decoys for prompt in test)


def test_saved_outputs_are_not_generated_again(beam, tmp_path, monkeypatch):
    def outputs():
        runner = MethodRunner(beam.core, embed, None, 0, Checkpoint(tmp_path / "saved", "run", 30))
        methods = {"plain": SAMPLING, "regulated": SAMPLING.regulated()}
        return runner.outputs(methods, [prompts.Prompt("The value", "x")])

    first = outputs()
    monkeypatch.setattr(DecodingMethod, "__call__", None)
    assert outputs() == first


def test_the_task_runs_on_a_table_model(here, monkeypatch):
    monkeypatch.setattr(MethodRunner.outputs, "__defaults__", (24,))
    lines = [line for line in prose().split("\n") if len(line.split()) > 10][:12]
    qas = [[{"question": line, "answers": [{"text": "value"}]}] for line in lines[:6]]
    data = [
        {"title": str(n), "paragraphs": [{"context": "A value.", "qas": q}]}
        for n, q in enumerate(qas)
    ]
    write("xquad.en.json", json.dumps({"data": data}))
    write("wiki.test.raw", "".join(f" = T{n} = \n {line} \n" for n, line in enumerate(lines[6:])))
    tallylm.fit(prose()[:9000], "kn", docs="file", order=3, output="m.tally")
    monkeypatch.setattr("tallylm.decoding.regulators.setup._SAMPLED", (1, 256))
    light = {"embedder": "tfidf", "judge": "tfidf", "reader": "m.tally", "examples": 3}
    parts = "answers,cost,fluency,ablations,rules"
    result = tallylm.task("drift", model="m.tally", data=".", parts=parts, output="out", **light)
    assert result.score == result.table["tuned, regulated"]["clean"]
    assert result.reference == "none"
    assert result.detail["cost"]["same_text"]
    assert len(result.detail["ablations"]["sampling"]) == 15
    assert json.loads((here / "out" / "result.json").read_text())["files"] == ["outputs.jsonl"]
    saved = json.loads((here / "out" / "outputs.jsonl").read_text().splitlines()[0])
    assert saved.keys() == {"method", "prompt", *Output._fields}
