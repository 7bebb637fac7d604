import json
import pickle

import numpy as np
import pytest
import torch

import tallylm
from tallylm.models.neural import causal
from tallylm.testing import check_model

from support import encode, held_out_prose, rows, write

TEXT = held_out_prose()[:400]
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}


def direct(model, tokens):
    """What `transformers` gives each token after the start token."""
    inputs = torch.tensor([[model.core.start_token, *tokens[:-1]]])
    with torch.no_grad():
        logs = model.core.network.cpu()(inputs).logits[0].log_softmax(1)
    return logs[range(len(tokens)), list(tokens)].numpy()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"n_head": 2, "n_positions": 24}),
        ("mistral", ATTENTION | {"sliding_window": 6, "vocab_size": 320}),
        ("mamba", {"vocab_size": 301, "state_size": 4}),
    ],
)
def test_architectures_keep_the_contract(architecture, settings, save_hf):
    check_model(tallylm.load(save_hf(architecture, **settings)), ["the cat sat"], bulk=500)


@pytest.mark.parametrize(("window", "stride"), [(24, None), (10, None), (24, 7), (24, 1)])
def test_windows_and_strides(window, stride, hf):
    model = tallylm.load(hf)
    tokens, expected = encode(model, TEXT).tokens.tolist(), []
    for start in range(0, len(tokens), stride or window):
        expected += list(direct(model, tokens[start : start + window])[len(expected) - start :])
    result = model.evaluate(TEXT, window=window, stride=stride)
    assert result.tokens == len(tokens) == len(expected)
    assert result.cross_entropy == pytest.approx(-np.mean(expected), abs=1e-5)


def test_past_its_context_it_slides_by_half(hf):
    model = tallylm.load(hf)
    sliding = model.evaluate(TEXT, window=24, stride=12)
    assert model.evaluate(TEXT).cross_entropy == pytest.approx(sliding.cross_entropy, abs=1e-5)


def test_a_long_window_is_read_in_pieces(hf, monkeypatch):
    model = tallylm.load(hf)
    whole = model.evaluate(TEXT)
    monkeypatch.setitem(causal._TOKENS_AT_ONCE, "cpu", 5)
    assert model.evaluate(TEXT).cross_entropy == pytest.approx(whole.cross_entropy, abs=1e-5)


def test_a_record_follows_the_start_token_and_ends_in_a_newline(hf, cli):
    model = tallylm.load(hf)
    write("a.txt", "the value\n\nof it\n")
    expected = [
        direct(model, encode(model, line).tokens) for line in ("the value\n", "\n", "of it\n")
    ]
    scored = rows(cli("score", hf, "a.txt"))
    assert [row["lm_tokens"] for row in scored] == list(map(len, expected))
    assert [row["lm_log_prob"] for row in scored] == pytest.approx(
        list(map(sum, expected)), abs=1e-4
    )
    assert json.loads(cli("info", hf, "--json"))["context"] == 24
    assert (
        cli("generate", hf, "--seed", 1, "--length", 30) == model.generate(length=30, seed=1) + "\n"
    )
    assert pickle.loads(pickle.dumps(model)).score(["of it"]).log_prob == pytest.approx(
        sum(expected[2])
    )


def test_what_is_no_causal_model_is_refused(save_hf, cli, here):
    assert "not causal" in cli.refuses("info", save_hf("bert", **ATTENTION))
    assert "cannot load hf:" in cli.refuses("info", f"hf:{here}")
    assert "no such folder" in cli.refuses("info", "hf:./absent")
    assert "`mix`" in cli.refuses(
        "fit", write("a.txt", TEXT), "-o", "m.tally", "--model", "hf:gpt2"
    )


def test_a_real_model_scores_as_transformers_does():
    try:
        model = tallylm.load("hf:distilbert/distilgpt2")
    except tallylm.ModelFileError:
        pytest.skip("the Hugging Face hub is out of reach")
    docs = encode(model, "The tomato is the edible berry of a plant.")
    assert model.log_probs(docs) == pytest.approx(direct(model, docs.tokens), abs=1e-4)
    assert model.generate("The United States of", length=1, temperature=0) == " America"
