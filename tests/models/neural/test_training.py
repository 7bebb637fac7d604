import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tallylm
from tallylm._runtime.devices import choose_device, torch_threads
from tallylm.models.neural import trainer as training

from support import TINY, held_out_prose, prose, write

TEXT, PROBE = prose()[:8000], held_out_prose()[:300]
SETTINGS = [f"--steps={v}" if name == "steps" else f"--set={name}={v}" for name, v in TINY.items()]

# torchrun would listen on every address, but takes up a store that already has its port.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach(),
    use_libuv=False,  # in PyTorch 2.6, libuv takes no open socket
)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def scores(model):
    return model.score([PROBE]).log_prob[0]


@pytest.fixture(scope="module")
def looped():
    return tallylm.fit(
        TEXT, "looped", tokens="char+byte", **TINY | {"steps": 120, "batch_tokens": 256}
    )


def test_it_learns_from_context(looped):
    unigram = tallylm.fit(TEXT, "kn", tokens="char+byte", docs="file", order=1)
    assert scores(looped) > 0.9 * scores(unigram)


def test_loops_are_set_when_it_runs(looped, cli):
    looped.save("m.tally"), write("new.txt", PROBE)
    results = [
        json.loads(cli("eval", "m.tally", "new.txt", "--loops", loops, "--json"))
        for loops in (0, 1, 4, 32)
    ]
    assert [result["protocol"]["loops"] for result in results] == [0, 1, 4, 32]
    losses = [result["cross_entropy"] for result in results]
    assert losses[2] == pytest.approx(looped.evaluate(PROBE).cross_entropy)
    assert losses[0] > losses[1] != losses[2]
    assert losses[3] == pytest.approx(losses[2], abs=0.05)
    assert "from 0 to 1024" in cli.refuses("eval", "m.tally", "new.txt", "--loops", -1)


def test_generation_passes_the_context_and_takes_any_sampling(looped):
    greedy = looped.generate(PROBE, length=40, temperature=0)
    assert len(greedy) == 40
    assert greedy == looped.generate(PROBE, length=40, top_k=1)
    assert looped.generate(seed=1, top_k=10**6) == looped.generate(seed=1, top_k=10**7)


def test_the_best_validated_weights_are_kept():
    settings = {"width": 48, "hidden": 96, "context": 32, "batch_tokens": 256, "warmup": 0}
    options = TINY | settings | {"schedule": "constant", "validations": 4, "tokens": "char"}
    overfit = tallylm.fit(TEXT[:600], "gpt", **options | {"steps": 80})
    facts = overfit.info()
    assert 0 < facts["kept_step"] < 80
    assert facts["held_out"]["cross_entropy"] == min(point["loss"] for point in facts["curve"])
    assert scores(overfit) == scores(
        tallylm.fit(TEXT[:600], "gpt", **options | {"steps": facts["kept_step"], "validations": 1})
    )


def test_a_time_budget_ends_the_run():
    facts = tallylm.fit(TEXT, "gpt", **TINY | {"steps": None}, seconds=0.3).info()
    assert facts["curve"][-1]["seconds"] >= 0.3
    assert facts["curve"][-1]["step"] == facts["steps"]


def test_a_text_twice_gives_the_model_of_it_once():
    once, twice = (tallylm.fit(TEXT * n, "gpt", tokens="char", **TINY) for n in (1, 2))
    assert scores(twice) == pytest.approx(scores(once))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gpt", "dropout": 0.2},
        {"model": "looped", "preset": "reference", "expert_hidden": 8, "batch": 4, "warmup": 0},
    ],
)
def test_a_killed_run_resumes_to_the_same_model(options, here, monkeypatch):
    options = TINY | options | {"checkpoint_seconds": 0}
    whole, step, taken = tallylm.fit(TEXT, **options), training._Trainer._step, []

    def step_or_die(run, *arguments):
        taken.append(run.state.step)
        if len(taken) == 8:
            raise KeyboardInterrupt
        step(run, *arguments)

    monkeypatch.setattr(training._Trainer, "_step", step_or_die)
    with pytest.raises(KeyboardInterrupt):
        tallylm.fit(TEXT, output="m.tally", **options)
    with pytest.raises(tallylm.OptionError, match="other data or settings"):
        tallylm.fit(TEXT[1:], output="m.tally", **options)
    assert scores(tallylm.fit(TEXT, output="m.tally", **options)) == scores(whole)
    assert taken == [*range(8), *range(7, 12)]
    assert [path.name for path in here.iterdir()] == ["m.tally"]


def test_a_checkpoint_never_replaces_another_file(cli):
    write("a.txt", TEXT)
    command = ["fit", "a.txt", "-o", "m.tally", "--model", "gpt", *SETTINGS, "--checkpoint"]
    assert "is an input" in cli.refuses(*command, "a.txt")
    assert "not a whole checkpoint" in cli.refuses(*command, write("b.txt", "mine"))
    assert (Path("a.txt").read_text(), Path("b.txt").read_text()) == (TEXT, "mine")
    cli.refuses(*command, "m.tally")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_under_torchrun_train_what_one_does(here):
    write("a.txt", TEXT)
    command = ["fit", "a.txt", "-o", "m.tally", "--model", "looped", "--device", "cpu", "--json"]
    launcher = [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, "--nproc-per-node=2", "-m", "tallylm"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "USE_LIBUV": "0"}
    printed = subprocess.check_output(
        [*launcher, *command, *SETTINGS], env=environment, timeout=200
    )
    assert json.loads(printed)["processes"] == 2
    alone = tallylm.fit(TEXT, "looped", device="cpu", **TINY)
    assert scores(tallylm.load("m.tally")) == pytest.approx(scores(alone), rel=1e-4)


def test_the_callers_random_state_and_threads_are_left_alone():
    before = torch.get_rng_state(), torch.get_num_threads()
    tallylm.fit(TEXT, "gpt", dropout=0.1, threads=1, **TINY)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


def test_dropout_on_the_cpu_reseeds_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("it did"))
    tallylm.fit(TEXT, "gpt", dropout=0.1, device="cpu", **TINY)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--preset", "reference"], "no preset 'reference'"),
        (["--loops", 3], "needs --model looped"),
        (["--steps", 0], "--steps or --seconds"),
        (["--order", 3], "no option 'order'"),
        (["--set", "width=50"], "multiple of twice the heads"),
        (["--set", "norm=batch"], "norm takes"),
        (["--set", "rate=fast"], "rate must be a number"),
        (["--set", "width=6000000"], "parameters"),
        (["--set", "seed=x"], "has a flag"),
        (["--set", "kind=x"], "no option 'kind'"),
        (["--set", "checkpoint_seconds=x"], "takes a number"),
        (["--set", "checkpoint_seconds=0", "--set", "rate=1e9"], "diverged"),
        (["--device", "abacus"], "no device 'abacus'"),
    ],
)
def test_mistakes_are_named(options, cause, cli):
    write("a.txt", TEXT)
    assert cause in cli.refuses("fit", "a.txt", "-o", "m.tally", "--model", "gpt", *options)
    assert [path.name for path in Path().iterdir()] == ["a.txt"]


def test_a_late_divergence_keeps_the_best_weights(monkeypatch):
    step = training._Trainer._step

    def step_then_blow_up(run, *arguments):
        step(run, *arguments)
        run.optimizer.weights *= torch.nan if run.state.step == 7 else 1

    monkeypatch.setattr(training._Trainer, "_step", step_then_blow_up)
    model = tallylm.fit(TEXT, "gpt", validations=4, **TINY)
    assert model.info()["kept_step"] == 6
    assert np.isfinite(scores(model))


def test_an_unusable_gpu_is_not_touched_when_the_cpu_is_chosen(looped, cli, monkeypatch, request):
    looped.save("m.tally"), write("new.txt", PROBE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    choose_device.cache_clear(), request.addfinalizer(choose_device.cache_clear)
    printed = json.loads(cli("eval", "m.tally", "new.txt", "--device", "cpu", "--json"))
    assert printed["protocol"]["device"] == "cpu"


def test_running_out_of_memory_is_one_line():
    with pytest.raises(tallylm.OptionError, match="out of memory"), torch_threads():
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "command",
    [["fit", "a.txt", "-o", "m.tally", "--model", "gpt"], ["info", "hf:x"], ["task", "addition"]],
)
def test_without_pytorch_the_error_has_the_install_command(command, cli, monkeypatch):
    write("a.txt", TEXT)
    neural = (
        "tallylm.models.neural.transformer",
        "tallylm.models.neural.pretrained",
        "tallylm.tasks.network_learner",
        "tallylm.tasks.prompted_",
    )
    for name in [name for name in sys.modules if name.startswith(neural)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[neural]'" in cli.refuses(*command)
