"""The parts, against plain statements of their formulas and the known pitfalls of looping."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu
from torch.testing import assert_close

from tallylm import OptionError
from tallylm.models.neural import network as network_module
from tallylm.models.neural.attention import Cache, _StickBreaking
from tallylm.models.neural.design import design_of
from tallylm.models.neural.network import LoopTrace, Transformer
from tallylm.models.neural.optimizer import Optimizer
from tallylm.models.neural.trainer import TokenRows, summed_loss

NARROW = {"width": 48, "heads": 4, "hidden": 24}
DESIGNS = {
    "gpt": design_of("gpt", **NARROW),
    "nanogpt": design_of("gpt", "small"),
    "looped": design_of("looped", **NARROW),
    "halting": design_of("looped", **NARROW, halting=True),
    "unshared": design_of("looped", **NARROW, shared=False),
    "reference": design_of("looped", "reference", **NARROW, expert_hidden=16),
}
TOKENS = torch.randint(20, (3, 14), generator=torch.Generator().manual_seed(0))


def scrambled(name):
    """With weights large enough that every part matters."""
    network, rng = Transformer.seeded(DESIGNS[name].shape, 20, 0), torch.Generator().manual_seed(1)
    for label, weights in network.named_parameters():
        spread = 0.03 if "halt" in label else 0.15
        weights.requires_grad_(False).add_(spread * torch.randn(weights.shape, generator=rng))
    return network


def close(actual, expected):
    assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "preset", "vocabulary", "size"),
    [
        ("looped", "reference", 20, 3_387_682),
        ("gpt", "small", 65, 60_192),
        ("gpt", "nanogpt-cpu", 65, 804_096),
        ("gpt", "nanogpt-gpu", 65, 10_745_088),
    ],
)
def test_presets_have_their_published_sizes(kind, preset, vocabulary, size):
    assert Transformer(design_of(kind, preset).shape, vocabulary).size == size


def plain_reference(network, tokens, loops):
    """The reference model on one row, with nothing skipped, batched or fused."""
    positions = torch.arange(len(tokens))

    def norm(layer, x):
        return rms_norm(x, x.shape[-1:], layer.weight, 1e-6)

    def swiglu(layer, x):
        gate, value = linear(x, layer.up.weight).chunk(2, -1)
        return linear(silu(gate) * value, layer.out.weight)

    def rotate(x):
        angles = positions[:, None] * 10_000 ** -(torch.arange(6) / 6)
        a, b, cos, sin = x[:, ::2], x[:, 1::2], angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], 1)

    def attend(layer, x):
        queries, pairs = layer.query(x).split(12, 1), layer.key_value(x).split(12, 1)
        heads = []
        for head, query in enumerate(queries):
            scores = rotate(query) @ rotate(pairs[head // 2]).T / math.sqrt(12)
            weights = scores.masked_fill(positions > positions[:, None], -math.inf).softmax(1)
            heads.append(weights @ pairs[2 + head // 2])
        return layer.out(torch.cat(heads, 1))

    def mixture(layer, x):
        chances = layer.router(x).softmax(1)
        chances = chances * (chances >= chances.topk(2).values[:, 1:])
        shares = (chances / chances.sum(1, keepdim=True)).split(1, 1)
        routed = (share * swiglu(e, x) for share, e in zip(shares, layer.routed, strict=True))
        return swiglu(layer.always, x) + sum(routed)

    def block(layer, x, feed):
        x = x + attend(layer.attention, norm(layer.attention_norm, x))
        return x + feed(layer.feed, norm(layer.feed_norm, x))

    loop = network.loop
    h = e = block(network.prelude[0], network.tokens[tokens], swiglu)
    output, spent = torch.zeros_like(h), [0.0] * len(tokens)
    for t in range(loops):
        angles = t * 10_000 ** -(torch.arange(16) / 16)
        signal = torch.cat([angles.sin(), angles.cos(), torch.zeros(16)])
        u = block(loop.blocks[0], norm(loop.norm, h + signal + e), mixture)
        u = u + loop.lora_up(loop.lora_down(u) * loop.lora_gains[min(t, 3)])
        h = torch.exp(-torch.exp(loop.keep + loop.delta)) * h + loop.inject * e + u
        for i, halt_prob in enumerate(loop.halt(h).sigmoid()[:, 0].tolist()):
            weight = 1 - spent[i] if spent[i] + halt_prob >= 0.99 or t == loops - 1 else halt_prob
            output[i] += weight * h[i]
            spent[i] += weight
    x = block(network.coda, output if loops else e, swiglu)
    return norm(network.norm, x) @ network.tokens.T


@pytest.mark.parametrize("loops", [0, 1, 2, 4, 7])
@pytest.mark.parametrize("eagerness", [0, -2])
def test_the_reference_model_follows_its_formulas(loops, eagerness):
    network = scrambled("reference")
    network.loop.halt.bias += eagerness
    expected = torch.stack([plain_reference(network, row, loops) for row in TOKENS])
    close(network(TOKENS, loops=loops), expected)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_cache_agrees_in_chunks_and_after_a_rewind(name):
    network = scrambled(name)
    cache = Cache(network.shape.loops)
    parts = [network(part, cache=cache) for part in TOKENS[:, :9].split([4, 1, 4], 1)]
    network(TOKENS[:, :3], cache=cache)
    cache.length = 9
    close(torch.cat([*parts, network(TOKENS[:, 9:], cache=cache)], 1), network(TOKENS))


@pytest.mark.parametrize("name", DESIGNS)
def test_padding_and_other_rows_change_nothing(name):
    network, wanted = scrambled(name), torch.tensor([[2, 3], [12, 13], [0, 7]])
    for row, positions, logits in zip(TOKENS, wanted, network(TOKENS, wanted), strict=True):
        close(logits, network(row[None, : positions[-1] + 1])[0, positions])


@pytest.mark.parametrize("name", ["looped", "halting", "reference"])
def test_one_traced_pass_gives_every_loop_count(name):
    network, trace = scrambled(name), LoopTrace([1, 2, 5])
    network(TOKENS, loops=5, trace=trace)
    for loops in trace.counts:
        close(trace.logits[loops], network(TOKENS, loops=loops))


@pytest.mark.parametrize("loops", [1, 2, 4, 32])
@pytest.mark.parametrize("eagerness", [-30, 0, 30])
def test_halting_weights_sum_to_one(loops, eagerness):
    network, trace = scrambled("reference"), LoopTrace()
    network.loop.halt.bias += eagerness
    network(TOKENS, loops=loops, trace=trace)
    close(sum(trace.weights), torch.ones(TOKENS.shape))


@pytest.mark.parametrize("name", ["looped", "halting", "reference"])
def test_a_gpus_way_of_padding_and_skipping_nothing_changes_no_gradient(name, monkeypatch):
    rows = TokenRows(TOKENS.numpy(), np.array([[3, 4], [5, -1], [6, 7]]), np.array([[5, 6]] * 3))

    def learned(rows):
        network = scrambled(name).requires_grad_().train()
        inputs, targets, wanted, _ = rows.tensors(torch.device("cpu"))
        summed_loss(network(inputs, wanted), targets).backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters()]

    skipping = learned(rows)
    monkeypatch.setattr(network_module, "_skips_work", lambda x: False)
    assert rows.padded(128).inputs.shape == (4, 16)
    assert_close(learned(rows.padded(128)), skipping, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_training_step_on_a_gpu_never_waits_for_a_value(name, monkeypatch):
    """A CUDA graph could not record it. Tensors on the device `meta` have no values to give."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    network, tokens = scrambled(name).requires_grad_().train().to("meta"), TOKENS.to("meta")
    summed_loss(network(tokens, tokens[:, :2]), tokens[:, :2]).backward()
    assert network.tokens.grad.shape == network.tokens.shape


def test_the_state_always_decays():
    loop = scrambled("reference").loop
    loop.keep[:] = torch.linspace(-200, 200, 48)
    assert 0 <= loop.retention().min() < loop.retention().max() < 1


@pytest.mark.parametrize("name", DESIGNS)
def test_sixteen_bits_give_nearly_the_same(name):
    network = (
        Transformer.seeded(DESIGNS[name].shape, 20, 0) if name == "reference" else scrambled(name)
    )
    exact = network(TOKENS)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = network(TOKENS)
    for logits in (mixed, network.to(torch.bfloat16)(TOKENS)):
        assert (logits - exact).abs().mean() < 0.05 * exact.std()


def test_misuse_is_refused():
    network = scrambled("looped")
    with pytest.raises(OptionError, match="one loop count"):
        network(TOKENS, loops=2, cache=Cache(4))
    with pytest.raises(OptionError, match="context of 128"):
        network(TOKENS.repeat(1, 10))
    with pytest.raises(OptionError, match="from 0 to 4"):
        scrambled("unshared")(TOKENS, loops=5)


def test_an_idle_expert_is_brought_back():
    network = scrambled("reference").train()
    experts = network.loop.blocks[0].feed
    experts.router.weight *= 0.01
    experts.balance[0] = -0.08
    loads = []
    for _ in range(60):
        network(TOKENS, loops=1)
        loads.append(experts.rebalance()[0].item())
    assert loads[0] == 0
    assert loads[-1] > 0.15


def test_stick_breaking_and_its_gradient():
    shares = torch.tensor([0.5, 0.5, 0.8])
    close(_StickBreaking.apply(shares.logit()), torch.tensor([0.5, 0.25, 0.2]))
    scores = 3 * torch.randn(2, 6, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(_StickBreaking.apply, scores.requires_grad_())


def test_the_optimizer_is_pytorchs_adamw():
    shape, recipe = design_of("gpt", "nanogpt-cpu", **NARROW, layers=1, clip=0.1)
    ours, theirs = (Transformer.seeded(shape, 20, 0) for _ in range(2))
    optimizer = Optimizer(ours, recipe)
    groups = [
        {"params": [weights], "weight_decay": 0.1 * (weights.dim() > 1)}
        for weights in theirs.parameters()
    ]
    oracle = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
    for step in range(1, 6):
        for network in (ours, theirs):
            network(TOKENS).logsumexp(2).mean().backward()
        optimizer.step(step, 1.0)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        oracle.step()
        oracle.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)
