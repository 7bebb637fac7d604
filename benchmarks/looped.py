"""The tasks with default settings, and the reference preset beside OpenMythos.

`--only` takes tasks, or `reference` for that preset's whole run on brackets, which needs a GPU.
"""

import time
from importlib.util import find_spec
from random import Random

import numpy as np
import torch

import tallylm
from benchmarks.tools import row, table
from tallylm._runtime.parallel import limit_threads
from tallylm.models.neural.network import Transformer
from tallylm.models.neural.trainer import summed_loss, train
from tallylm.tasks.brackets import Brackets
from tallylm.tasks.prompted_rows import Coder, TaskBatches, by_length, length_of

STEPS = 3


def run(options, folder):
    for name in (options.only or "brackets,addition,lookup,hops").split(","):
        task, settings = name, {}
        if name == "reference":
            task, settings = "brackets", {"preset": name, "seeds": options.seeds}
        result = tallylm.task(task, output=(options.keep or folder) / name, **settings)
        columns = list(next(iter(result.table.values())))
        table(f"{name}, %, in {result.seconds:.0f} s", "Split", *columns, "Hard ones, 4 loops")
        for split, shares in result.table.items():
            hard = result.detail["accuracy_where_baseline_fails"][split]["4 loops"]
            row(split, *(f"{100 * share:.2f}" for share in (*shares.values(), hard)))
        print({name: result.detail[name] for name in ("worst_seed", "most_lost_to_more_loops")})
    if find_spec("open_mythos") and not options.only:
        reference_speed()


def reference_speed():
    task = Brackets(preset="reference", steps=STEPS, validations=1, curriculum=0.0)
    coder, (shape, recipe) = Coder(task.symbols), (task.study.shape, task.study.recipe)
    rngs = (Random(f"train 0 {step}") for step in range(STEPS))
    steps = [[task.draw(rng, 1.0) for _ in range(recipe.batch)] for rng in rngs]
    tokens = sum(length_of(example) for examples in steps for example in examples)

    def ours():
        network = Transformer.seeded(shape, coder.vocabulary, 0)
        batches = TaskBatches(task.study.rows, recipe, 0)
        with limit_threads(1):
            train(network, recipe, batches, lambda _: {"loss": 0.0}, 0, torch.device("cpu"))

    def theirs(group):
        from open_mythos.main import MythosConfig, OpenMythos

        sizes = {"vocab_size": 20, "dim": 256, "n_heads": 8, "n_kv_heads": 2, "max_seq_len": 128}
        loop = {"max_loop_iters": 4, "prelude_layers": 1, "coda_layers": 1, "lora_rank": 8}
        experts = {"n_experts": 4, "n_shared_experts": 1, "n_experts_per_tok": 2, "expert_dim": 512}
        torch.manual_seed(0)
        network = OpenMythos(MythosConfig(attn_type="gqa", **sizes, **loop, **experts))
        optimizer = torch.optim.AdamW(network.parameters(), recipe.rate / recipe.warmup)
        for examples in steps:
            for rows in map(coder.rows, group(examples)):
                inputs, targets, wanted, _ = rows.tensors(torch.device("cpu"))
                logits = network(inputs).gather(1, wanted[..., None].expand(-1, -1, 20))
                summed_loss(logits, targets).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports much
    runs = {
        "tallylm": ours,
        "OpenMythos, one padded batch": lambda: theirs(lambda examples: [examples]),
        "OpenMythos, our batches": lambda: theirs(lambda e: by_length(e, recipe.batch_tokens)),
    }
    table("The reference preset on brackets", "Code", "Tokens a CPU-second", "Ours is")
    speeds = []
    for name, function in runs.items():
        started = time.process_time()
        function()
        speeds.append(tokens / (time.process_time() - started))
        row(name, f"{np.round(speeds[-1]):,.0f}", f"{speeds[0] / speeds[-1]:.2f}×")
