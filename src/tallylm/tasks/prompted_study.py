"""Training a transformer on a `PromptTask` for several seeds, and testing it.

A looped network is also tested at other loop counts, and for whether its state settles.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from tallylm._base import progress
from tallylm._base.errors import require
from tallylm._io.store import CHECKPOINT_SECONDS, Checkpoint, fingerprint
from tallylm._runtime.devices import Team, choose_device, torch_threads
from tallylm._runtime.parallel import cluster_size, map_processes
from tallylm.models.neural.attention import pick
from tallylm.models.neural.design import design_of
from tallylm.models.neural.network import LoopTrace, Transformer
from tallylm.models.neural.trainer import IGNORED, Batches, RunState, TokenRows, summed_loss, train
from tallylm.models.options import NetworkOptions
from tallylm.tasks.base import Example, TaskResult
from tallylm.tasks.learners import T
from tallylm.tasks.prompted import PromptTask
from tallylm.tasks.prompted_rows import TaskBatches, TaskRows

_TOKENS_AT_ONCE = {"cpu": 1536, "gpu": 1 << 15}
_MOST_TO_SETTLE = 256  # loops
_LEAST_STEPS = 600  # however small the training set
_ENOUGH_TO_CHOOSE = 50  # validation examples, for their accuracy to choose the weights


def _tokens_at_once(device: torch.device) -> int:
    return _TOKENS_AT_ONCE["cpu" if device.type == "cpu" else "gpu"]


def validate(network: Transformer, batches: Sequence[TokenRows]) -> dict[str, float]:
    loss, right = 0.0, []
    for rows in batches:
        inputs, targets, wanted, positions = rows.tensors(network.tokens.device)
        logits = network(inputs, wanted, rows.loops, positions=positions)
        loss += summed_loss(logits, targets).item()
        right += _all_right(logits, targets).tolist()
    count = sum(int((rows.targets != IGNORED).sum()) for rows in batches)
    return {"loss": loss / count, "accuracy": sum(right) / len(right)}


def measure(
    network: Transformer, task_rows: TaskRows, examples: Sequence[Example], counts: Sequence[int]
) -> dict[str, Any]:
    """Accuracy for each loop count, and how the state at the separator moves from loop to loop.

    A last accuracy is that under the task's rule for loops, if it has one.
    """
    right, cosines, halted, hard = [], [], [], []
    for group in task_rows.groups(examples, _tokens_at_once(network.tokens.device)):
        rows, trace = task_rows(group), LoopTrace(counts)
        inputs, targets, wanted, positions = rows.tensors(network.tokens.device)
        run = partial(network, inputs, wanted, positions=positions)
        run(max(counts), trace=trace)
        logits = [trace.logits[count] for count in counts]
        if task_rows.rule == "tied":
            logits.append(trace.logits[n] if (n := rows.loops or 0) in counts else run(n))
        elif task_rows.rule == "settled":
            logits.append(run(_MOST_TO_SETTLE, trace=(settling := LoopTrace(settles=True))))
            halted.append(cast(Tensor, settling.spent).gather(1, wanted[:, :1]))
        right.append(torch.stack([_all_right(each, targets) for each in logits], 1))
        hard += [tuple(example.answer) != task_rows.trivial_answer for example in group]
        if trace.states:
            states = torch.cat([pick(state, wanted[:, :1]) for state in trace.states], 1)
            states = states.cpu().double()
            cosines.append(cosine_similarity(states[:, 1:], states[:, :-1], 2))
        if trace.weights:
            halted.append((torch.stack(trace.weights) > 0).sum(0).gather(1, wanted[:, :1]))
    hits = torch.cat(right).cpu().numpy()
    figures = {"accuracy": hits.mean(0).tolist(), "baseline": 1 - float(np.mean(hard))}
    if any(hard):
        figures["accuracy_where_baseline_fails"] = hits[hard].mean(0).tolist()
    if cosines:
        figures["cosine"] = torch.cat(cosines).mean(0).tolist()
    if halted:
        figures["halts_after"] = torch.cat(halted).float().mean().item()
    return figures


def _all_right(logits: Tensor, targets: Tensor) -> Tensor:
    """Greedy decoding writes the answer just when each of its tokens is the likeliest in turn."""
    return ((logits.argmax(2) == targets) | (targets == IGNORED)).all(1)


def map_seeds(trial: Callable[[int], T], seeds: range, device: torch.device) -> Iterator[T]:
    """Seeds take turns on a GPU, or where processes train one network together."""
    alone = device.type == "cpu" and Team.join(device).size == 1
    return map_processes(trial, seeds) if alone or cluster_size() else map(trial, seeds)


class Study:
    def __init__(
        self,
        task: PromptTask,
        model: str,
        /,
        preset: str = NetworkOptions.preset,
        device: str = NetworkOptions.device,
        ablation: str | None = None,
        **settings: Any,
    ) -> None:
        design = design_of(model, preset, context=task.context)
        if preset == "default":  # an answer may name a position in the prompt
            design = design.changed(**{"positions": "digits", **task.defaults})
        shape, recipe = design.changed(**settings)
        if task.training_size and not recipe.batch:
            recipe = recipe.for_data(task.training_size / recipe.batch_tokens, _LEAST_STEPS)
        if ablation == "unshared":
            shape, recipe = replace(shape, shared=False), replace(recipe, vary_loops=False)
        elif ablation:  # it takes more steps, for as many passes through a block
            steps = recipe.steps * (shape.layers + shape.loops) // (shape.layers + 1)
            shape, recipe = replace(shape, loops=1), replace(recipe, steps=steps, vary_loops=False)
        require(shape.context >= task.context, f"this task needs a context of {task.context}")
        self.task, self.model, self.preset, self.ablation = task, model, preset, ablation
        self.shape, self.recipe, self.device = shape, recipe, choose_device(device)
        looped = shape.loop != "none" and shape.shared
        self.counts = sorted({shape.loops, *(task.loop_counts if looped else ())})
        self.rows = TaskRows(task, shape)

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        trials = map_seeds(partial(self._trial, folder), seeds, self.device)
        runs = list(progress.track(trials, "Seeds", len(seeds)))
        result = self._result(runs)
        if folder:
            self._plot(result, folder)
        return result

    def _checkpoint(self, folder: Path, seed: int) -> Checkpoint:
        """Of these very settings and data, since a file may change under the same options."""
        task = type(self.task).__qualname__, self.task.facts(), self.task.symbols
        run = fingerprint((task, self.shape, self.recipe, seed))
        return Checkpoint(folder / f".{run}.resume", run, CHECKPOINT_SECONDS)

    def trained(self, seed: int, folder: Path | None = None) -> tuple[Transformer, RunState]:
        task, coder = self.task, self.rows.coder
        held_out = task.validation(Random(f"validate {seed}"))
        coder.check(held_out, self.shape.context)
        at_once = _tokens_at_once(self.device)
        validation = list(map(self.rows, self.rows.groups(held_out, at_once)))

        def check(network: Transformer) -> dict[str, float]:
            figures = validate(network, validation)
            if task.training_size:  # on a fixed set, the loss rises long before the answers worsen
                figures["error"] = (1 - figures["accuracy"]) * (len(held_out) >= _ENOUGH_TO_CHOOSE)
            return figures

        checkpoint = self._checkpoint(folder, seed) if folder else None
        network = Transformer.seeded(self.shape, coder.vocabulary, seed)
        batches = self.batches(seed)
        state = train(network, self.recipe, batches, check, seed, self.device, checkpoint)
        return network.to(Team.join(self.device).device), state

    def batches(self, seed: int) -> Batches:
        """Padding costs a GPU less than more passes would, or shapes that never recur."""
        recipe, context = self.recipe, self.shape.context
        if self.device.type == "cpu":
            return TaskBatches(self.rows, recipe, seed)
        if recipe.batch:
            recipe = replace(recipe, batch_tokens=_tokens_at_once(self.device))
        ragged = TaskBatches(self.rows, recipe, seed)
        return lambda step, done: [rows.padded(context) for rows in ragged(step, done)]

    def _trial(self, folder: Path | None, seed: int) -> dict[str, Any]:
        task, coder = self.task, self.rows.coder
        tests = task.splits(Random(f"test {seed}"))
        for split in tests.values():
            coder.check(split.examples, self.shape.context)
        network, state = self.trained(seed, folder)
        with torch_threads(), torch.inference_mode():
            splits = {
                name: measure(network, self.rows, split.examples, self.counts)
                | {"headline": split.headline}
                for name, split in tests.items()
            }
        facts = {"seed": seed, "parameters": network.size, "kept_step": state.best["step"]}
        return facts | {"curve": state.curve, "splits": splits}

    def _result(self, runs: list[dict[str, Any]]) -> TaskResult:
        def mean(figure: str) -> dict[str, Any]:
            """By split, where every seed has it."""
            found = {name: [run["splits"][name].get(figure) for run in runs] for name in names}
            return {
                name: np.mean(row, 0).tolist() for name, row in found.items() if None not in row
            }

        def by_loops(figure: str) -> dict[str, dict[str, float]]:
            return {
                name: dict(zip(columns, row, strict=True)) for name, row in mean(figure).items()
            }

        names = list(runs[0]["splits"])
        columns = [{0: "accuracy", 1: "1 loop"}.get(n, f"{n} loops") for n in self.counts]
        headline = [name for name in names if runs[0]["splits"][name]["headline"]]
        # Seeds, splits, and loop counts from the trained one up.
        scored = np.array([[run["splits"][n]["accuracy"] for n in headline] for run in runs])
        scored = scored[:, :, self.counts.index(self.shape.loops) :]
        if self.rows.rule != "any":
            columns, scored = [*columns, self.rows.rule], scored[:, :, -1:]
        lost = float(np.max((means := scored.mean(0))[:, :1] - means))
        if self.shape.loops == 1:  # it never learned to loop, so more would only mark it down
            scored = scored[:, :, :1]
        detail = {
            "model": self.model,
            "preset": self.preset,
            "control": self.ablation,
            "parameters": runs[0]["parameters"],
            "seeds": len(runs),
            "steps": runs[0]["curve"][-1]["step"],
            "seconds_a_fit": round(float(np.mean([r["curve"][-1]["seconds"] for r in runs])), 3),
            "earliest_kept_step": min(run["kept_step"] for run in runs),
            "worst_seed": float(scored.min()),
            "most_lost_to_more_loops": lost,
            **self.task.facts(),
            "accuracy_where_baseline_fails": by_loops("accuracy_where_baseline_fails"),
            "cosine": mean("cosine"),
            "halts_after": mean("halts_after"),
            "settings": asdict(self.shape) | asdict(self.recipe),
            "runs": runs,
        }
        baseline = float(np.mean([mean("baseline")[name] for name in headline]))
        return TaskResult(
            type(self.task).__name__.lower(),
            float(scored.mean(0).min()),
            baseline,
            self.task.reference,
            "learned",
            self._structure(),
            by_loops("accuracy"),
            detail,
        )

    def _structure(self) -> str:
        shape, sticks = self.shape, self.shape.attention == "stick"
        _, places = self.task.placed(self.task.draw(Random(0), 1.0), shape.positions, None)
        parts = {
            "a loop": shape.loop != "none",
            "as many loops as the task says": self.rows.rule == "tied",
            "each token's index": shape.positions in ("learned", "digits") and not places,
            "positions that the task gives": places,
            "attention to neighbouring positions alone": shape.positions == "coupled",
            "attention that finds the nearest or first match": sticks,
            "attention that counts": sticks and shape.counting,
            "a loss on each prefix of a prompt": self.task.trains_on_prefixes,
            "short examples first": self.recipe.curriculum and not self.task.training_size,
        }
        return "; ".join(part for part, present in parts.items() if present) or "none"

    def _plot(self, result: TaskResult, folder: Path) -> None:
        from tallylm._io.plots import curves, heat_map

        heat_map(folder / "accuracy.png", f"{result.task}: exact answers", result.table)
        losses = {
            f"seed {run['seed']}, {name}": (
                [point["step"] for point in run["curve"] if figure in point],
                [max(point[figure], 1e-6) for point in run["curve"] if figure in point],
            )
            for run in result.detail["runs"][:10]
            for name, figure in (("training", "training_loss"), ("validation", "loss"))
        }
        curves(folder / "training.png", f"{result.task}: training", "step", "nats a token", losses)
        moves = {
            name: (range(1, len(cosines) + 1), [max(1 - cosine, 1e-12) for cosine in cosines])
            for name, cosines in result.detail["cosine"].items()
        }
        if moves:
            title, y = f"{result.task}: the state settles", "1 - cosine with the loop before"
            curves(folder / "fixed-point.png", title, "loop", y, moves)
