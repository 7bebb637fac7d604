"""The loop guard keeps structure that repeats, and ends loops."""

import json
import random
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import tallylm
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Continuation
from tallylm.models.common import TokenState

from support import write

pytestmark = pytest.mark.usefixtures("here")

NAMES = ["Ann", "Bob", "Cy", "Dee", "Eve", "Flo"]
FORMS = {
    "json": json.dumps({"customer_name": "NAME", "payment_status": "STATE", "gift_wrapped": True}),
    "csv": "NAME,United States of America,STATE,standard delivery",
    "log": "2024-03-01 INFO [com.example.http.RequestHandler] invoice for NAME is STATE",
    "code": "self.assertEqual(invoices.get_status('NAME'), expected_values['STATE'])",
}
MODELS = {
    "characters": ("ram", {"docs": "file"}),
    "records": ("ram", {"docs": "paragraph"}),
    "words": ("kn", {}),
    "subwords": ("ram", {"tokens": "bpe:300", "docs": "line"}),
}


def fitted(form, kind, options):
    rng = random.Random(0)
    valid = [form.replace("NAME", n).replace("STATE", s) for n in NAMES for s in ("paid", "due")]
    between = "\n\n" if options.get("docs") == "paragraph" else "\n"
    text = between.join(rng.choices(valid, k=400)) + "\n"
    return tallylm.fit(write("t.txt", text), kind, **options), set(valid)


def whole_lines(text):
    return re.split("\n+", text)[1:-1]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("form", FORMS)
def test_records_stay_whole_and_do_not_loop(form, model):
    model, valid = fitted(FORMS[form], *MODELS[model])
    length = 300 if model.tokenizer.spec == "word" else 2000
    for options in ({}, {"temperature": 0}, {"top_p": 0.9}, {"regulate": True}):
        lines = whole_lines(model.generate(length=length, seed=1, **options))
        assert len(lines) > 15
        assert set(lines) <= valid
        assert len(set(lines)) >= 4  # a loop has one


@pytest.mark.parametrize("form", FORMS)
def test_the_gates_keep_records_whole_even_where_they_all_fire(form):
    """With its thresholds given, the model is not sampled and found to write records."""
    model, valid = fitted(FORMS[form], "kn", {"tokens": "char", "order": 24})
    strict = {"delta_risk": 0, "mu_wdt": 0.05, "kappa_wri": 5}
    for seed, temperature in enumerate([0, 0.3, 0.8]):
        options = {"seed": seed, "temperature": temperature, "allow_loops": True}
        lines = whole_lines(model.generate(length=900, regulate=strict, anchors="zebra", **options))
        assert len(lines) > 8
        assert set(lines) <= valid


def test_a_rare_value_stays_rare():
    levels = random.Random(0).choices(["INFO", "ERROR"], [97, 3], k=2000)
    model = tallylm.fit([json.dumps({"service": "checkout", "level": x}) for x in levels], "beam")
    free, guarded = (model.generate(length=20_000, seed=0, allow_loops=x) for x in (True, False))
    assert guarded.count("ERROR") <= 1.5 * free.count("ERROR") + 2


def test_a_line_that_is_always_the_same_goes_on():
    line = "heartbeat received from the primary node"
    model = tallylm.fit([line] * 400, "kn", tokens="char")
    assert set(whole_lines(model.generate(length=2000, temperature=0))) == {line}


@cache
def letters():
    return tallylm.fit("abcdefghijklmnopqrstuvwxyz \n", "beam", docs="file").tokenizer


def greedy(predict, length):
    """Where a run ends, from a model of letters that gives `predict` its tokens so far."""
    tokenizer = letters()

    def log_probs(tokens):
        token, prob = predict(tokens)
        probs = np.zeros(len(tokenizer)) + 1e-9
        probs[[token, -1]] = prob, 1 - prob
        return np.log(probs)

    state = TokenState(log_probs, length, len(tokenizer))
    model = SimpleNamespace(tokenizer=tokenizer, stop_tokens=(), start=lambda: state)
    tokens = list(Continuation(model, [], Sampling(temperature=0), 0).plain(length))
    return tokens.index(len(tokenizer) - 1)


def test_a_run_ends_though_each_step_is_nearly_certain():
    assert 40 < greedy(lambda tokens: (5, 0.98), 1000) < 100


def test_blank_lines_end_early_but_padding_does_not():
    newline, space = map(letters().vocabulary.index, "\n ")
    assert 20 < greedy(lambda tokens: (newline, 0.999), 1000) < 35
    assert greedy(lambda tokens: (space, 0.995), 1000) > 120


def test_a_loop_ends_though_the_model_grows_surer_with_each_lap():
    def predict(tokens):
        lap, step = divmod(len(tokens), 22)
        return 2 + step, 1 - 0.08 / 2**lap / (1 + step / 100) * (1 + (lap == 1))

    assert greedy(predict, 1000) < 22 * 6


def test_a_long_word_is_no_loop_to_the_regulators():
    rng = random.Random(0)
    model = tallylm.fit([rng.randbytes(32).hex() for _ in range(200)], "ram")
    assert len(model.generate(length=400, regulate=True, seed=0)) == 400
