"""The one training loop, for text and for tasks. It is handed its batches and its validation."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor
from torch.nn.functional import cross_entropy

from tallylm import progress
from tallylm.arrays import Array
from tallylm.checkpoints import Checkpoint
from tallylm.errors import require
from tallylm.models.neural.devices import torch_threads
from tallylm.models.neural.probe import Probe
from tallylm.models.transformer.blocks import Experts
from tallylm.models.transformer.design import Recipe
from tallylm.models.transformer.network import Network
from tallylm.models.transformer.optimizer import Optimizer
from tallylm.models.transformer.run_state import RunState
from tallylm.models.transformer.team import Team

IGNORED = -1
_DEEP_SHARE = 0.04  # of late steps run extra loops, which teaches the state to settle
_BFLOAT_WIDTH = 256  # on a CPU, narrower networks lose more by casting than they gain
_TICKS = 1000


class Rows(NamedTuple):
    """Rows of like length, padded at their ends."""

    inputs: Array
    targets: Array  # the token after each input, or after each `wanted` place; or IGNORED
    wanted: Array | None = None

    def tensors(self, device: torch.device, rows: slice = slice(None)) -> list[Any]:
        return [a if a is None else torch.tensor(a[rows], device=device).long() for a in self]


Batches = Callable[[int, float], Sequence[Rows]]
"""The rows of a step, from its number and the share of the budget spent, and from nothing else."""

Validate = Callable[[Network], dict[str, float]]
"""Figures for the curve. The weights with the least `error` are kept, or else the least `loss`."""


class Seen(NamedTuple):
    """What a pass over whole windows gave."""

    inputs: Tensor
    logits: Tensor
    hidden: Tensor  # what the logits were read from
    attention: Tensor  # of the middle layer, as [rows, heads, queries, keys]


ExtraLoss = Callable[[Seen], Tensor]
"""A mean over rows, which is added to the cross-entropy."""


def train(
    network: Network,
    recipe: Recipe,
    batches: Batches,
    validate: Validate,
    seed: int,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    extra_loss: ExtraLoss | None = None,
) -> RunState:
    """Train in place, and leave the network on the CPU with its best validated weights."""
    team = Team.join(device)
    gpus = [team.device.index] if device.type == "cuda" else []
    with torch_threads(), torch.random.fork_rng(gpus):
        run = _Run(network.to(team.device), recipe, validate, seed, team, checkpoint, extra_loss)
        ticks = (round(done * _TICKS) for done in run.steps(batches))
        for _ in progress.track(pairwise(ticks), "Training", _TICKS, lambda two: two[1] - two[0]):
            pass
    kept = run.state.best["step"]
    if run.diverged and checkpoint and not kept:
        checkpoint.discard()
    require(kept or not run.diverged, "training diverged; try a lower --set rate=X")
    if run.diverged:
        progress.warn(f"Training diverged, so it ends early with the weights of step {kept:,}.")
    elif not kept:
        progress.warn("Training never did better on held-out data, so the network is untrained.")
    network.load_arrays(run.state.arrays["best"])
    network.cpu().eval().zero_grad()
    return run.state


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


class _Run:
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        validate: Validate,
        seed: int,
        team: Team,
        checkpoint: Checkpoint | None,
        extra_loss: ExtraLoss | None,
    ) -> None:
        self.network, self.recipe, self.validate = network, recipe, validate
        self.seed, self.team, self.extra_loss = seed, team, extra_loss
        self.checkpoint = checkpoint if team.rank == 0 else None
        self.optimizer = Optimizer(network, recipe)
        self.experts = [part for part in network.modules() if isinstance(part, Experts)]
        self.half = _trains_in_bfloat(recipe, network.shape.width, team.device)
        self.diverged = False
        self.losses: list[Tensor] = []
        self.loads: list[list[float]] = []
        self.state = team.agree(RunState.load(self.checkpoint)) or RunState()
        if self.state.step:
            network.load_arrays(self.state.arrays["network"])
            self.optimizer.load_arrays(self.state.arrays["optimizer"])

    @property
    def done(self) -> float:
        budgets = (self.state.step, self.recipe.steps), (self.state.seconds, self.recipe.seconds)
        return min(1.0, max(spent / budget for spent, budget in budgets if budget))

    def steps(self, batches: Batches) -> Iterator[float]:
        """Spend the budget, and yield the share that is spent after each step."""
        state, recipe = self.state, self.recipe
        began = time.perf_counter() - state.seconds
        yield 0.0
        if not state.curve:
            self._check()
        while (done := self.done) < 1:
            self._step(batches(state.step, done), done)
            state.step += 1
            state.seconds = time.perf_counter() - began
            if recipe.seconds:
                state.seconds = self.team.agree(state.seconds)
            if int(self.done * recipe.validations + 1e-9) > int(done * recipe.validations + 1e-9):
                self._check()
            if self.diverged:
                return
            if self.checkpoint and (self.checkpoint.due or self.done == 1):
                now = {"network": self.network.arrays(), "optimizer": self.optimizer.arrays()}
                state.arrays |= now
                state.save(self.checkpoint)
            yield self.done

    def _step(self, batch: Sequence[Rows], done: float) -> None:
        network, team, step = self.network, self.team, self.state.step
        if not network.training:
            network.train()
        chance = random.Random(f"{self.seed} {step}")
        loops = network.shape.loops
        if self.recipe.vary_loops and loops:
            deep = network.shape.shared and done > 0.5 and chance.random() < _DEEP_SHARE
            loops = chance.randint(loops + 1, 3 * loops) if deep else chance.randint(1, loops)
        if network.shape.dropout:
            torch.manual_seed(chance.getrandbits(62) + team.rank)
        count = max(1, sum(int((rows.targets != IGNORED).sum()) for rows in batch))
        total, all_rows = (
            torch.zeros((), device=team.device),
            sum(len(rows.inputs) for rows in batch),
        )
        for rows in batch:
            inputs, targets, wanted = rows.tensors(team.device, slice(team.rank, None, team.size))
            if len(inputs):
                with torch.autocast(team.device.type, torch.bfloat16, self.half):
                    logits, extra = self._forward(inputs, wanted, loops)
                    loss: Any = summed_loss(logits, targets) / count
                (loss + extra * len(inputs) / all_rows if self.extra_loss else loss).backward()
                total += loss.detach()
        for tensor in (self.optimizer.gradient, total, *(part.load for part in self.experts)):
            team.add_up(tensor)
        self.optimizer.step(step + 1, self.recipe.rate_share(step, done))
        self.losses.append(total)
        self.loads += [part.rebalance() for part in self.experts]

    def _forward(self, inputs: Tensor, wanted: Tensor | None, loops: int) -> tuple[Tensor, Any]:
        if not self.extra_loss:
            return self.network(inputs, wanted, loops), 0
        probe, hidden = Probe(every_query=True), list[Tensor]()
        keeping = self.network.norm.register_forward_hook(lambda *given: hidden.append(given[2]))
        with keeping, probe.attached():
            logits = self.network(inputs, wanted, loops)
        if probe.weights is None:  # every token halted before the middle layer
            return logits, 0
        return logits, self.extra_loss(Seen(inputs, logits, hidden[-1], probe.weights))

    def _check(self) -> None:
        state = self.state
        with torch.no_grad():
            figures = self.team.agree(self.validate(self.network.eval()))
        if not math.isfinite(figures["loss"]):
            self.diverged = True
            return
        point: dict[str, Any] = {"step": state.step, "seconds": round(state.seconds, 2), **figures}
        if self.losses:
            point["training_loss"] = torch.stack(self.losses).mean().item()
        if self.loads:
            point["expert_load"] = torch.tensor(self.loads).mean(0).tolist()
        state.curve.append(point)
        if state.best is point:
            state.arrays["best"] = self.network.arrays()
        self.losses, self.loads = [], []


def _trains_in_bfloat(recipe: Recipe, width: int, device: torch.device) -> bool:
    if recipe.precision != "auto":
        return recipe.precision == "bfloat16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    native = device.type == "cpu" and get_host_cpu_features().get("avx512bf16")
    return bool(native) and width >= _BFLOAT_WIDTH
