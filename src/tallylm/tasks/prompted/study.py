"""Training a transformer on a task for several seeds, and the two experiments on its loops."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch

from tallylm import progress
from tallylm.checkpoints import CHECKPOINT_SECONDS, Checkpoint, mark_of
from tallylm.errors import require
from tallylm.models.neural.devices import choose_device, torch_threads
from tallylm.models.transformer.network import Network
from tallylm.models.transformer.presets import design_of
from tallylm.models.transformer.team import Team
from tallylm.models.transformer.training import train
from tallylm.parallel import cluster_size, map_processes
from tallylm.tasks.interface import TaskResult
from tallylm.tasks.prompted.base import PromptTask
from tallylm.tasks.prompted.batches import Coder, TaskBatches, by_length
from tallylm.tasks.prompted.measuring import TOKENS_AT_ONCE, measure, validate

LOOP_COUNTS = (1, 2, 4, 8, 16, 32)
_LEAST_STEPS = 600
_ENOUGH_TO_CHOOSE = 50  # validation examples


class Study:
    def __init__(
        self, task: PromptTask, model: str, preset: str, device: str, settings: Mapping[str, Any]
    ) -> None:
        require(1 <= task.examples <= 10**6, "--examples must be from 1 to 1,000,000")
        design = design_of(model, preset, context=task.context)
        if preset == "default":  # an answer may name a place in the prompt
            design = design.changed(**{"positions": "digits", **task.defaults})
        shape, recipe = design.changed(**settings)
        require(shape.context >= task.context, f"this task needs a context of {task.context}")
        if task.training_size and not recipe.batch:
            recipe = recipe.for_data(task.training_size / recipe.batch_tokens, _LEAST_STEPS)
        self.task, self.model, self.preset = task, model, preset
        self.shape, self.recipe, self.device = shape, recipe, choose_device(device)
        looped = shape.loop != "none" and shape.shared
        self.counts = sorted({shape.loops, *(LOOP_COUNTS if looped else ())})

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        alone = self.device.type == "cpu" and Team.join(self.device).size == 1
        trials = (map_processes if alone or cluster_size() else map)(
            partial(self._trial, folder), seeds
        )
        runs = list(progress.track(trials, "Seeds", len(seeds)))
        result = self._result(runs)
        if folder:
            self._plot(result, folder)
        return result

    def _checkpoint_path(self, folder: Path, seed: int) -> Path:
        """Of these very settings and data, since a file may change under the same options."""
        run = type(self.task).__qualname__, self.task.facts(), self.shape, self.recipe, seed
        return folder / f".{mark_of((*run, self.task.symbols))}.resume"

    def _trial(self, folder: Path | None, seed: int) -> dict[str, Any]:
        task, coder = self.task, Coder(self.task.symbols)
        held_out = task.validation(Random(f"validate {seed}"))
        tests = task.splits(Random(f"test {seed}"))
        for examples in (held_out, *(split.examples for split in tests.values())):
            coder.check(examples, self.shape.context)
        validation = list(map(coder.rows, by_length(held_out, TOKENS_AT_ONCE)))

        def check(network: Network) -> dict[str, float]:
            figures = validate(network, validation)
            if task.training_size:  # on a fixed set, the loss rises long before the answers worsen
                figures["error"] = (1 - figures["accuracy"]) * (len(held_out) >= _ENOUGH_TO_CHOOSE)
            return figures

        path = folder and self._checkpoint_path(folder, seed)
        checkpoint = Checkpoint(path, path.name, CHECKPOINT_SECONDS) if path else None
        network = Network.seeded(self.shape, coder.vocabulary, seed)
        batches = TaskBatches(task, self.recipe, seed)
        state = train(network, self.recipe, batches, check, seed, self.device, checkpoint)
        network.to(Team.join(self.device).device)
        trivial = task.trivial_answer()
        with torch_threads(), torch.inference_mode():
            splits = {
                name: measure(network, coder, split.examples, self.counts, trivial)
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
                name: np.mean(own, 0).tolist() for name, own in found.items() if None not in own
            }

        def by_loops(figure: str) -> dict[str, dict[str, float]]:
            return {
                name: dict(zip(columns, own, strict=True)) for name, own in mean(figure).items()
            }

        names = list(runs[0]["splits"])
        columns = [{0: "accuracy", 1: "1 loop"}.get(n, f"{n} loops") for n in self.counts]
        headline = [name for name in names if runs[0]["splits"][name]["headline"]]
        # Seeds, splits, and loop counts from the trained one up.
        scored = np.array([[run["splits"][n]["accuracy"] for n in headline] for run in runs])
        scored = scored[:, :, self.counts.index(self.shape.loops) :]
        detail = {
            "model": self.model,
            "preset": self.preset,
            "parameters": runs[0]["parameters"],
            "seeds": len(runs),
            "steps": runs[0]["curve"][-1]["step"],
            "earliest_kept_step": min(run["kept_step"] for run in runs),
            "worst_seed": float(scored.min()),
            "most_lost_to_more_loops": float(np.max((means := scored.mean(0))[:, :1] - means)),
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
            float(means.min()),
            baseline,
            self.task.reference,
            "learned",
            self._structure(),
            by_loops("accuracy"),
            detail,
        )

    def _structure(self) -> str:
        shape = self.shape
        parts = {
            "a loop": shape.loop != "none",
            "each token's index": shape.positions != "none",
            "attention that counts and finds the nearest or first match": shape.attention
            == "stick",
            "short examples first": self.recipe.curriculum and not self.task.training_size,
        }
        return "; ".join(part for part, present in parts.items() if present) or "none"

    def _plot(self, result: TaskResult, folder: Path) -> None:
        from tallylm.plots import curves, heat_map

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
