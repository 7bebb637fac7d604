import json
import pickle
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tallylm
from tallylm._io import store
from tallylm.decoding.generation import state_after
from tallylm.models.neural import causal
from tallylm.models.neural.hugging_face import CacheUse
from tallylm.tasks.drift.batcher import SharedModel
from tallylm.testing import check_model
from tallylm.text.documents import Documents

from support import encode, held_out_prose, rows, write

TEXT = held_out_prose()[:400]
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}


def direct(model, tokens):
    """What `transformers` gives each token after the start token."""
    inputs = torch.tensor([[model.core.start_token, *tokens[:-1]]])
    with torch.no_grad():
        logs = model.core.network.cpu()(inputs, use_cache=False).logits[0].log_softmax(1)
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


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 20,
}
SHORT = ATTENTION | {"max_position_embeddings": 40, "pad_token_id": 1}
DESIGNS = {
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "jamba": SHORT
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    | {"use_mamba_kernels": False},
    "bamba": SHORT
    | {"attn_layer_indices": [1], "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "phi3": SHORT | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20},
    "roberta": SHORT | {"is_decoder": True},
    "moshi": SHORT | {"sliding_window": 20, "ffn_dim": 16},
    "doge": SHORT | {"keep_window_size": 20},
}


@pytest.mark.parametrize("architecture", DESIGNS)
def test_every_way_of_reading_equals_one_plain_pass(architecture, save_hf, monkeypatch):
    if architecture == "doge":  # older ones are not causal, and are refused
        pytest.importorskip("transformers", minversion="5.27")
    model = tallylm.load(save_hf(architecture, **DESIGNS[architecture]))
    tokens = encode(model, TEXT).tokens.tolist()[: min(model.core.window, 40)]
    texts = [tokens, tokens[:22], tokens[:19], tokens[:1]]
    expected = np.concatenate([direct(model, text) for text in texts])
    offsets = np.cumsum([0, *map(len, texts)])
    docs = Documents(np.concatenate(texts, dtype=np.int32), offsets, np.zeros(4, np.int64))
    assert model.core.log_probs(docs) == pytest.approx(expected, abs=1e-4)
    monkeypatch.setitem(causal._TOKENS_AT_ONCE, "cpu", 9)
    assert model.core.log_probs(docs) == pytest.approx(expected, abs=1e-4)
    state, length = model.start(), 0
    for stop in (0, 1, 2, 9, 7, 18, 19, 20, 21, 30, 29, 12, len(tokens) - 1):
        state.rewind(max(0, length - stop))
        for token in tokens[length:stop]:
            state.push(token)
        plain, length = direct(model, tokens[: stop + 1])[-1], stop
        assert state.next_log_probs()[tokens[stop]] == pytest.approx(plain, abs=1e-4)
    assert not SharedModel(model.core).agrees()


def test_a_sound_cache_is_used_in_full(hf, save_hf):
    pytest.importorskip("transformers", minversion="5.27")  # older caches are not cropped
    for name in (hf, save_hf("mistral", sliding_window=20, **ATTENTION)):
        assert tallylm.load(name).core.cache_use == CacheUse(steps=True, chunks=True, crops=True)


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_model(save_hf, template):
    name = save_hf("llama", vocab_size=304, **ATTENTION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])
    markers = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": "<|endoftext|>"}
    tokenizer.add_special_tokens(markers)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(name[3:])
    return tallylm.load(name).core, tokenizer


def test_plain_text_does_not_open_as_a_chat_turn(save_hf):
    core, tokenizer = chat_model(save_hf, CHATML)
    assert core.start_token == core.stop_token == tokenizer.unk_token_id
    assert tokenizer.eos_token_id in core.stop_tokens


@pytest.mark.parametrize("opening", ["", "Chat:\n", "<|endoftext|>"])
def test_a_chat_gets_the_tokens_of_its_template_and_no_more(opening, save_hf):
    core, tokenizer = chat_model(save_hf, opening + CHATML)
    chat = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = core.network(inputs["input_ids"]).logits[0, -1].log_softmax(0).tolist()
    for model in (core, SharedModel(core)):
        state = state_after(model, core.chat_tokens("Hi", None))
        assert state.next_log_probs() == pytest.approx(expected, abs=1e-4)


def test_the_line_end_is_tokenized_with_its_line(save_hf):
    name = save_hf("llama", vocab_size=302, **ATTENTION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])
    tokenizer.add_tokens([tokenizers.AddedToken(".\n", normalized=False)])
    tokenizer.save_pretrained(name[3:])
    model, tokens = tallylm.load(name), tokenizer.encode("It is so.\n")
    assert tokens[-1] == 301
    scores = model.score(["It is so."])
    assert scores.tokens == len(tokens)
    assert scores.log_prob == pytest.approx(direct(model, tokens).sum(), abs=1e-4)


def test_a_tokenizer_that_composes_accents_scores_both_forms_alike(save_hf):
    name = save_hf("llama", **ATTENTION)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.save_pretrained(name[3:])
    rates = tallylm.load(name).score(["caf\u00e9", "cafe\u0301"]).bits_per_byte
    assert rates[0] == pytest.approx(rates[1])


def test_a_single_end_token_of_the_generation_config_stops(hf):
    model = tallylm.load(hf)
    assert model.generate("The", temperature=0, length=5)
    first = int(model.next_log_probs("The").argmax())
    model.core.network.generation_config.eos_token_id = first
    assert model.generate("The", temperature=0, length=5) == ""


def save_mixture(name):
    mixed = tallylm.mix([name, tallylm.fit(TEXT, "beam", tokens=name)], weights=[0.9, 0.1])
    mixed.save("mixed.tally")
    return mixed.score([TEXT[:40]]).log_prob


def retrain(folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    network.transformer.ln_f.bias.data += 1
    network.save_pretrained(folder)


def test_a_mixture_refuses_a_folder_whose_weights_changed(hf, here, cli):
    shutil.copytree(hf[3:], "my@model")
    before = save_mixture("hf:my@model")
    assert tallylm.load("mixed.tally").score([TEXT[:40]]).log_prob == before
    retrain("my@model")
    assert "folder has changed" in cli.refuses("info", "mixed.tally")


def test_a_mixture_keeps_its_revision_of_a_hub_model(hf, here, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(here))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, old, new = here / "models--some--model", "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree(hf[3:], repository / "snapshots" / commit)
    retrain(repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(old)
    (repository / "refs" / "main").write_text(old)
    before = save_mixture("hf:some/model")
    (repository / "refs" / "main").write_text(new)
    assert tallylm.load("mixed.tally").score([TEXT[:40]]).log_prob == before
    assert save_mixture("hf:some/model") != before
    (repository / "snapshots" / new / "tokenizer.json").unlink()
    assert save_mixture("hf:some/model@v1") == before
    assert tallylm.load("hf:some/model@v1").info()["revision"] == old


def test_a_mixture_saved_with_no_revision_opens(hf, here):
    before = save_mixture(hf)
    settings, arrays, _ = store.read(here / "mixed.tally")
    del settings["model"]["members"][0]["settings"]["revision"]
    store.write(here / "old.tally", settings, arrays)
    with pytest.warns(tallylm.TallyWarning, match="no revision"):
        assert tallylm.load("old.tally").score([TEXT[:40]]).log_prob == before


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
