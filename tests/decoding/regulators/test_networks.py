"""The regulators on attention, in `transformers`' `generate`, and in training."""

import numpy as np
import pytest
import torch
import transformers

import tallylm
from tallylm.decoding.generation import state_after
from tallylm.decoding.regulators.loss import Regulariser
from tallylm.models.neural.trainer import Seen
from tallylm.tasks.drift.batcher import SharedModel

from support import TINY, prose

TEMPLATE = (
    "{% for m in messages %}<|end|>{{ m.role }}: {{ m.content }}\n{% endfor %}<|end|>assistant:"
)
LIGHT = {"embedder": "tfidf", "delta_risk": 0.9, "mu_wdt": 0.9}
TOKENS = [5, 9, 40, 7, 21, 33]


@pytest.fixture(scope="module")
def llama(save_hf):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16}
    name = save_hf("llama", max_position_embeddings=256, eos_token_id=300, **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name[3:])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(name[3:])
    return name


@pytest.fixture(scope="module", params=["gpt2", "llama", "gpt", "looped"])
def model(request, hf, llama):
    if request.param in ("gpt", "looped"):
        return tallylm.fit(prose()[:3000], request.param, tokens="char", init="plain", **TINY)
    return tallylm.load(hf if request.param == "gpt2" else llama)


def stepped(model, *steering):
    state = model.start()
    if steering:
        state.steer_heads(*steering)
    for token in TOKENS:
        state.push(token)
        logs = state.next_log_probs()
    return logs, state.attention(first_key=True)


def test_watching_changes_nothing_and_steering_does(model):
    plain, (watched, attention) = stepped(model)[0], stepped(model, None)
    assert np.array_equal(watched, plain)
    assert 0 < attention.sum(axis=1).max() <= 1 + 1e-5
    heads = len(attention)
    assert stepped(model, np.ones(heads))[0] == pytest.approx(plain)
    warm, warmed = stepped(model, np.array([9.0, *[1] * (heads - 1)]))
    assert not np.array_equal(warm, plain)
    assert not np.array_equal(warmed[0], attention[0])
    assert not np.array_equal(stepped(model, None, 0.5)[0], plain)


@pytest.mark.parametrize("name", ["hf", "llama"])
def test_attention_is_the_librarys_own(name, request):
    name = request.getfixturevalue(name)
    model = tallylm.load(name)
    eager = transformers.AutoModelForCausalLM.from_pretrained(name[3:], attn_implementation="eager")
    inputs = torch.tensor([[model.core.start_token, *TOKENS]])
    weights = eager(inputs, output_attentions=True).attentions[1][0, :, 1:].mean(1)
    assert stepped(model, None)[1] == pytest.approx(weights.detach().numpy(), abs=1e-5)


def test_a_run_past_the_context_ends_cleanly(model):
    options, trace = {"length": 60, "seed": 0, "temperature": 0.5}, []
    plain = model.generate("The value " * 9, **options)
    assert model.generate("The value " * 9, regulate=LIGHT | {"gates": "none"}, **options) == plain
    model.generate("The value " * 9, regulate=LIGHT | {"bbam": True}, trace=trace, **options)
    assert trace[1]["R"] is not None
    assert trace[-1]["tokens_generated"] <= 150


def test_a_chat_model_gets_its_template_and_the_users_text_stays_text(llama):
    core = tallylm.load(llama).core
    tokenizer, end = core.hf_tokenizer, core.stop_token
    assert (
        tokenizer.decode(core.chat_tokens("Hi", "Be brief"))
        == "system: Be brief\n<|end|>user: Hi\n<|end|>assistant:"
    )
    assert core.chat_tokens("a <|end|> b", None).count(end) == 1
    texts = {
        tallylm.load(llama).generate("Hi", temperature=0, length=9, chat=chat_option)
        for chat_option in (None, False)
    }
    assert len(texts) == 2


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 9, "repetition_penalty": 1.2}]
)
def test_the_hook_with_gates_off_is_the_librarys_generate(llama, options):
    core = tallylm.load(llama).core
    network, tokenizer = core.network, core.hf_tokenizer
    inputs = tokenizer("The value of it", return_tensors="pt")
    outputs = []
    for hook in (None, tallylm.regulated(tokenizer, gates="none", **LIGHT)):
        torch.manual_seed(0)
        outputs.append(
            network.generate(**inputs, max_new_tokens=70, custom_generate=hook, **options)
        )
    assert torch.equal(*outputs)
    assert network.config._attn_implementation == "sdpa"


def test_the_hook_regulates_each_row_of_a_batch(llama, tmp_path):
    core = tallylm.load(llama).core
    tokenizer, prompts = core.hf_tokenizer, ["The value", "An assignment binds a name"]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    chats = [[{"role": "user", "content": text}] for text in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, padding=True, return_tensors="pt", return_dict=True
    )
    hook = tallylm.regulated(tokenizer, trace=tmp_path / "t.jsonl", bridges=False, **LIGHT)
    output = core.network.generate(
        **inputs, max_new_tokens=80, custom_generate=hook, pad_token_id=300
    )
    records = tallylm.read_trace(tmp_path / "t.jsonl")
    assert [each["prompt"] for each in records if each["type"] == "header"] == prompts
    kept = [each["tokens_kept"] for each in records if each["type"] == "footer"]
    assert (output[:, inputs["input_ids"].shape[1] :] != 300).sum(1).tolist() == kept
    with pytest.raises(tallylm.OptionError, match="beam search"):
        core.network.generate(**inputs, max_new_tokens=5, custom_generate=hook, num_beams=2)


def only_even_or_odd_by_row(input_ids, scores):
    rows, tokens = torch.arange(len(scores))[:, None], torch.arange(scores.shape[1])
    return scores.where(tokens % 2 == rows % 2, -torch.inf)


def longer_by_row(input_ids, scores):
    return input_ids.shape[1] >= 20 + 3 * torch.arange(len(input_ids))


def padded_batch(llama):
    core = tallylm.load(llama).core
    tokenizer = core.hf_tokenizer
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    inputs = tokenizer(["The value", "An assignment binds a name"], padding=True)
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}
    return core.network, tokenizer, inputs | {"pad_token_id": 300, "max_new_tokens": 25}


@pytest.mark.parametrize(
    "options",
    [
        {"prefix_allowed_tokens_fn": lambda row, tokens: list(range(40 + 20 * row, 60 + 20 * row))},
        {"stop_strings": ["e", "t", "a"]},
        {"logits_processor": [only_even_or_odd_by_row]},
        {"stopping_criteria": [longer_by_row]},
        {"encoder_repetition_penalty": 3.0},
        {"encoder_no_repeat_ngram_size": 1},
        {"guidance_scale": 2.0},
        {"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[7, 8], [9, 10]])},
        {"forced_eos_token_id": 300, "min_new_tokens": 9, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 260, "min_new_tokens": 260},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_hook_heeds_the_arguments_of_generate(llama, options):
    network, tokenizer, inputs = padded_batch(llama)
    inputs |= options | {"tokenizer": tokenizer}
    hook = tallylm.regulated(tokenizer, gates="none", **LIGHT)
    assert torch.equal(network.generate(**inputs, custom_generate=hook), network.generate(**inputs))


def test_the_gates_never_write_a_forbidden_token(llama):
    network, tokenizer, inputs = padded_batch(llama)
    allowed = [tokenizer.encode(text) for text in (" the value is.", " a name.")]
    output = network.generate(
        **inputs | {"max_new_tokens": 90},
        prefix_allowed_tokens_fn=lambda row, tokens: allowed[row],
        custom_generate=tallylm.regulated(tokenizer, **LIGHT),
    )
    for row, tokens in zip(output[:, inputs["input_ids"].shape[1] :], allowed, strict=True):
        assert {300} != set(row.tolist()) <= {*tokens, 300}


def test_the_hook_feeds_the_streamer_of_generate(llama):
    network, tokenizer, _ = padded_batch(llama)
    inputs, texts = tokenizer("The value", return_tensors="pt"), []
    for hook in (None, tallylm.regulated(tokenizer, gates="none", **LIGHT)):
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
        network.generate(**inputs, max_new_tokens=9, streamer=streamer, custom_generate=hook)
        texts.append("".join(streamer))
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"token_healing": True}, "token_healing"), ({"dola_layers": "high"}, "dola")],
)
def test_the_hook_refuses_what_it_would_ignore(llama, options, cause):
    network, tokenizer, inputs = padded_batch(llama)
    with pytest.raises(tallylm.OptionError, match=cause):
        network.generate(**inputs, **options, custom_generate=tallylm.regulated(tokenizer))


@pytest.mark.parametrize("name", ["hf", "llama"])
def test_jobs_that_share_a_network_get_their_own_predictions(name, request):
    core = tallylm.load(request.getfixturevalue(name)).core
    shared = SharedModel(core)
    assert shared.agrees()

    def job(model, number):
        state = state_after(model, TOKENS[: 1 + number % 4])
        state.steer_heads(np.full(1, 3.0) if number == 5 else None)
        for step in range(6 + number % 3):
            state.push(int(state.next_log_probs().argmax()))
            if step == number:
                state.rewind(2), state.push(3), state.push(4), state.push(8)
        return np.append(state.next_log_probs(), state.attention())

    found = shared.map([lambda n=n: job(shared, n) for n in range(9)])
    for number, result in enumerate(found):
        assert result == pytest.approx(job(core, number), abs=1e-3)


def seen(tokens, hidden=None, attention=None, logits=None):
    generator, length = torch.Generator().manual_seed(0), len(tokens)
    hidden = torch.ones(1, length, 4) if hidden is None else hidden
    if attention is None:
        attention = torch.eye(length)[1:3, None].expand(1, 2, length, length)
    logits = torch.randn(1, length, 64, generator=generator) if logits is None else logits
    return Seen(torch.tensor([tokens]), logits, hidden, attention)


def test_each_training_term_answers_to_its_own_fault():
    terms, fresh = Regulariser(tallylm.Regulation()).terms, list(range(48))
    calm = terms(seen(fresh))
    assert [gate for gate, term in calm.items() if term > 0] == ["wri"]
    likely = torch.zeros(1, 48, 64).index_fill(2, torch.arange(16), 9.0)
    assert terms(seen(fresh, logits=likely))["wri"] < calm["wri"] / 4
    sure = 50 * torch.eye(64)[None, :48]
    assert (
        terms(seen(fresh, logits=sure))["way"] == 0 < terms(seen([1, 2] * 24, logits=sure))["way"]
    )
    straying = terms(seen(fresh, hidden=torch.eye(4)[[0] * 32 + [1] * 16][None]))
    assert straying["wdt"] == pytest.approx(0.35 / 2)
    assert straying["wtf"] > 1
    assert terms(seen(fresh, attention=torch.eye(48).expand(1, 2, 48, 48)))["wai"] > 0.9


@pytest.mark.parametrize("kind", ["gpt", "looped"])
def test_training_with_the_terms(kind):
    def loss(regulate):
        model = tallylm.fit(prose()[:3000], kind, tokens="char", regulate=regulate, **TINY)
        return model.evaluate(prose()[3000:3300]).cross_entropy

    assert loss({"lambda": 0}) == pytest.approx(loss(False), abs=1e-5)
    assert 1e-4 < abs(loss({"lambda": 1}) - loss(False)) < 1
    with pytest.raises(tallylm.OptionError, match="gpt or looped"):
        tallylm.fit("a", regulate=True)
