"""A CUDA GPU against the CPU. Other tests of networks also use the GPU, if there is one."""

import numpy as np
import pytest
import torch

import tallylm

from support import TINY, held_out_prose, prose

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

TEXT, PROBE = prose()[:8000], held_out_prose()[:300]
DESIGNS = [
    ("gpt", "default"),
    ("gpt", "nanogpt-gpu"),
    ("looped", "default"),
    ("looped", "reference"),
]


def assert_devices_agree(model):
    gpu, cpu = (model.with_options(device=device) for device in ("cuda", "cpu"))
    assert gpu.evaluate(PROBE).protocol["device"] == "cuda:0"
    assert gpu.score([PROBE]).log_prob == pytest.approx(cpu.score([PROBE]).log_prob, rel=1e-5)
    assert np.allclose(gpu.next_log_probs("The"), cpu.next_log_probs("The"), atol=1e-3)
    for regulate in (False, {"embedder": "tfidf"}):
        options = {"length": 40, "seed": 0, "regulate": regulate}
        assert gpu.generate("The", **options) == cpu.generate("The", **options)


@pytest.mark.parametrize(("kind", "preset"), DESIGNS)
def test_a_network_saved_from_the_gpu_runs_alike_on_the_cpu(kind, preset, here):
    tallylm.fit(TEXT, kind, preset=preset, steps=5, batch=4, output="m.tally")
    model = tallylm.load("m.tally")
    assert model.info()["trained_on"] == "cuda"
    assert_devices_agree(model)


def test_a_pretrained_network_runs_alike(hf):
    assert_devices_agree(tallylm.load(hf))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_callers_gpu_random_state_is_left_alone(device):
    before = torch.cuda.get_rng_state()
    tallylm.fit(TEXT, "gpt", dropout=0.1, device=device, **TINY)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_search_finds_the_same_wiring():
    gpu, cpu = (
        tallylm.search_wiring(TEXT, model="bit-clusters", evaluations=40, device=device).model
        for device in ("cuda", None)
    )
    assert gpu.wiring() == cpu.wiring()


@pytest.mark.parametrize("preset", ["default", "reference"])
def test_replayed_steps_learn_what_the_cpu_learns(preset):
    settings = {"preset": preset, "steps": 24, "warmup": 20, "batch": 6, "precision": "float32"}
    gpu, cpu = (
        tallylm.task("brackets", seeds=1, examples=4, device=device, **settings).detail["runs"][0]
        for device in ("cuda", "cpu")
    )
    for figure in ("loss", "training_loss"):
        losses = [[point[figure] for point in run["curve"][1:]] for run in (gpu, cpu)]
        assert losses[0] == pytest.approx(losses[1], rel=0.02)
