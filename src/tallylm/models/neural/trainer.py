"""Training a network, on text or on a task.

`train` is handed its batches and its validation. It steps the optimizer until the recipe's budget
is spent, keeps the weights that validated best, and can resume from a checkpoint.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor
from torch.nn.functional import cross_entropy

from tallylm._base import progress
from tallylm._base.arrays import Array, under
from tallylm._base.errors import require
from tallylm._io.store import Checkpoint
from tallylm._runtime.devices import Team, seed_device, torch_threads
from tallylm.models.neural.causal import Probe
from tallylm.models.neural.design import Recipe
from tallylm.models.neural.network import Experts, Transformer
from tallylm.models.neural.optimizer import Optimizer
from tallylm.models.neural.replay import Replayer

IGNORED = -1  # a target on which no loss falls
_DEEP_SHARE = 0.04  # of late steps run extra loops, which teaches the state to settle
_BFLOAT_WIDTH = 256  # narrower networks lose more by casting than they gain
_TICKS = 1000  # of the progress bar
_ROWS_STEP, _LENGTH_STEP = 4, 8  # a GPU's ragged batches are padded to these, so shapes recur


class TokenRows(NamedTuple):
    """Rows of like length, padded at their ends."""

    inputs: Array
    targets: Array  # the token after each input, or after each `wanted` position; or IGNORED
    wanted: Array | None = None
    positions: Array | None = None  # if they are not the indices
    loops: int | None = None  # if these rows need a count of their own

    def tensors(self, device: torch.device, rows: slice = slice(None)) -> list[Any]:
        arrays = self.inputs, self.targets, self.wanted, self.positions
        return [a if a is None else torch.tensor(a[rows], device=device).long() for a in arrays]

    def padded(self, context: int) -> "TokenRows":
        """With more padding, which changes no loss."""

        def grown(array: Any, value: int = 0) -> Any:
            if array is None:
                return None
            rows, length = array.shape
            room = max(0, context - length)  # the network refuses a longer row
            more = (0, -rows % _ROWS_STEP), (0, min(-length % _LENGTH_STEP, room))
            return np.pad(array, more, constant_values=value)

        inputs, wanted, positions = map(grown, (self.inputs, self.wanted, self.positions))
        return TokenRows(inputs, grown(self.targets, IGNORED), wanted, positions, self.loops)


Batches = Callable[[int, float], Sequence[TokenRows]]
"""The rows of a step, from its number and the share of the budget spent, and from nothing else."""

Validate = Callable[[Transformer], dict[str, float]]
"""Figures for the curve. The weights with the least `error` are kept, or else the least `loss`."""


class Seen(NamedTuple):
    """What a pass over whole windows gave."""

    inputs: Tensor
    logits: Tensor
    hidden: Tensor  # what the logits were read from
    attention: Tensor  # of the middle layer, as [rows, heads, queries, keys]


ExtraLoss = Callable[[Seen], Tensor]
"""A mean over rows, which is added to the cross-entropy."""


@dataclass
class RunState:
    """Where a training run stands: all that a checkpoint holds."""

    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)  # one point for each validation
    arrays: dict[str, Array] = field(default_factory=dict)  # under best/, network/ and optimizer/

    @property
    def best(self) -> dict[str, Any]:
        """The point of the curve whose weights are kept."""
        return min(self.curve[::-1], key=lambda point: point.get("error", point["loss"]))

    @classmethod
    def load(cls, checkpoint: Checkpoint | None) -> "RunState":
        if not (checkpoint and (saved := checkpoint.load())):
            return cls()
        progress.notice(f"Resuming at step {saved[0]['step']:,} from {checkpoint.path}.")
        return cls(**saved[0], arrays=saved[1])

    def keep(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        self.arrays |= {prefix + name: array for name, array in arrays.items()}

    def save(self, checkpoint: Checkpoint) -> None:
        settings = {"step": self.step, "seconds": self.seconds, "curve": self.curve}
        checkpoint.save(settings, self.arrays)


def train(
    network: Transformer,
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
        network.to(team.device)
        run = _Trainer(network, recipe, validate, seed, team, checkpoint, extra_loss)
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
    network.load_arrays(under("best/", run.state.arrays))
    network.cpu().eval().zero_grad()
    return run.state


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


@dataclass
class _Trainer:
    network: Transformer
    recipe: Recipe
    validate: Validate
    seed: int
    team: Team
    checkpoint: Checkpoint | None
    extra_loss: ExtraLoss | None

    def __post_init__(self) -> None:
        network, recipe, team = self.network, self.recipe, self.team
        self.checkpoint = self.checkpoint if team.rank == 0 else None
        self.optimizer = Optimizer(network, recipe)
        self.experts = [part for part in network.modules() if isinstance(part, Experts)]
        self.half = _trains_in_bfloat(recipe, network.shape.width, team.device)
        self.diverged = False
        self.losses: list[Tensor] = []
        self.loads: list[Tensor] = []
        self.loss = torch.zeros((), device=team.device)  # of the step so far
        replays = team.device.type == "cuda" and not self.extra_loss
        self.replayer = Replayer(team.device) if replays else None
        self.state = team.agree(RunState.load(self.checkpoint))
        if self.state.step:
            network.load_arrays(under("network/", self.state.arrays))
            self.optimizer.load_arrays(under("optimizer/", self.state.arrays))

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
            self._validate()
        while (done := self.done) < 1:
            self._step(batches(state.step, done), done)
            state.step += 1
            state.seconds = time.perf_counter() - began
            if recipe.seconds:
                state.seconds = self.team.agree(state.seconds)
            if int(self.done * recipe.validations + 1e-9) > int(done * recipe.validations + 1e-9):
                self._validate()
            if self.diverged:
                return
            if self.checkpoint and (self.checkpoint.due or self.done == 1):
                state.keep("network/", self.network.arrays())
                state.keep("optimizer/", self.optimizer.arrays())
                state.save(self.checkpoint)
            yield self.done

    def _step(self, batch: Sequence[TokenRows], done: float) -> None:
        network, team, step = self.network, self.team, self.state.step
        if not network.training:
            network.train()
        rng = random.Random(f"{self.seed} {step}")
        loops = network.shape.loops
        if self.recipe.vary_loops and loops:
            deep = network.shape.shared and done > 0.5 and rng.random() < _DEEP_SHARE
            loops = rng.randint(loops + 1, 3 * loops) if deep else rng.randint(1, loops)
        if network.shape.dropout:
            seed_device(team.device, rng.getrandbits(62) + team.rank)
        count = max(1, sum(int((rows.targets != IGNORED).sum()) for rows in batch))
        all_rows = sum(len(rows.inputs) for rows in batch)
        backward = partial(self.replayer, self._backward) if self.replayer else self._backward
        for rows in batch:
            inputs, *rest = rows.tensors(team.device, slice(team.rank, None, team.size))
            if len(inputs):
                weights = torch.tensor([1 / count, len(inputs) / all_rows], device=team.device)
                backward(rows.loops or loops, weights, inputs, *rest)
        for tensor in (self.optimizer.gradient, self.loss, *(part.load for part in self.experts)):
            team.add_up(tensor)
        self.optimizer.step(step + 1, self.recipe.rate_share(step, done))
        self.losses.append(self.loss.clone())
        self.loss.zero_()
        self.loads += [part.rebalance() for part in self.experts]

    def _backward(self, loops: int, weights: Tensor, *rows: Any) -> None:
        """Add to the gradient. `weights` are those of a target's loss and of the extra loss."""
        inputs, targets, wanted, positions = rows
        # A cached cast, made in a loop that keeps no gradient, would lose that of the later loops.
        with torch.autocast(self.team.device.type, torch.bfloat16, self.half, cache_enabled=False):
            logits, extra = self._forward(inputs, wanted, loops, positions)
            loss: Any = summed_loss(logits, targets) * weights[0]
        (loss + extra * weights[1] if self.extra_loss else loss).backward()
        self.loss += loss.detach()

    def _forward(
        self, inputs: Tensor, wanted: Tensor | None, loops: int, positions: Tensor | None
    ) -> tuple[Tensor, Any]:
        if not self.extra_loss:
            return self.network(inputs, wanted, loops, positions=positions), 0
        probe, hidden = Probe(every_query=True), list[Tensor]()
        keeping = self.network.norm.register_forward_hook(lambda *given: hidden.append(given[2]))
        with keeping, probe.attached():
            logits = self.network(inputs, wanted, loops)
        if probe.weights is None:  # every token halted before the middle layer
            return logits, 0
        return logits, self.extra_loss(Seen(inputs, logits, hidden[-1], probe.weights))

    def _validate(self) -> None:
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
            point["expert_load"] = torch.stack(self.loads).mean(0).tolist()
        state.curve.append(point)
        if state.best is point:
            state.keep("best/", self.network.arrays())
        self.losses, self.loads = [], []


def _trains_in_bfloat(recipe: Recipe, width: int, device: torch.device) -> bool:
    if recipe.precision != "auto":
        return recipe.precision == "bfloat16"
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and get_host_cpu_features().get("avx512bf16")
    return bool(native) and width >= _BFLOAT_WIDTH
