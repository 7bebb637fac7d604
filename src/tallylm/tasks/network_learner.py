"""`gpt` and `looped` as learners: trained on a list of examples, and tested on what they write."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tallylm._runtime.devices import choose_device, torch_threads
from tallylm.models.neural.attention import Cache
from tallylm.models.neural.design import design_of
from tallylm.models.neural.network import Transformer
from tallylm.ramnet.parts import Answer
from tallylm.tasks.base import Example
from tallylm.tasks.learners import Fitted, Learner, Problem, T
from tallylm.tasks.prompted import ListedTask
from tallylm.tasks.prompted_rows import END, Coder, by_length, length_of
from tallylm.tasks.prompted_study import map_seeds

_TOKENS_AT_ONCE = 4096  # of the prompts that are continued together


@dataclass(frozen=True)
class NetworkLearner(Learner):
    model: str
    settings: Mapping[str, Any]

    structure = "a transformer, trained by gradient descent"

    def __post_init__(self) -> None:
        """Refuse a bad setting before any data is read."""
        settings = {name: value for name, value in self.settings.items() if name != "device"}
        design_of(self.model, settings.pop("preset", "default"), **settings)

    def map_seeds(self, trial: Callable[[int], T], seeds: range) -> Iterator[T]:
        return map_seeds(trial, seeds, choose_device(self.settings.get("device", "auto")))

    def fit(self, problem: Problem, seed: int) -> Fitted:
        tests = [example for split in problem.tests.values() for example in split.examples]
        settings = dict(self.settings)
        if max(map(length_of, tests)) > max(map(length_of, problem.train)):
            # The embeddings of the later positions would never be trained.
            settings |= {} if settings.keys() & {"preset", "positions"} else {"positions": "none"}
        task = ListedTask(problem.train, tests, model=self.model, **settings)
        network, state = task.study.trained(seed)
        coder = Coder(task.symbols)

        def erase() -> None:
            network.load_arrays(Transformer.seeded(network.shape, coder.vocabulary, seed).arrays())

        facts = {
            "parameters": network.size,
            "steps": state.step,
            "validation_accuracy": state.best["accuracy"],
        }
        return Fitted(network, partial(greedy_answers, network, coder), erase, facts)


def greedy_answers(
    network: Transformer, coder: Coder, prompts: Sequence[Sequence[Any]], most: Sequence[int]
) -> list[Answer]:
    """What the network writes after each prompt, up to its end marker or `most` symbols."""
    limits: dict[Sequence[Any], int] = {}
    for prompt, limit in zip(map(tuple, prompts), most, strict=True):
        limits[prompt] = max(limit, limits.get(prompt, 0))
    written: dict[Sequence[Any], list[int]] = {}
    with torch_threads(), torch.inference_mode():
        for group in by_length([Example(prompt, ()) for prompt in limits], _TOKENS_AT_ONCE):
            rows = [coder.rows([example]).inputs[0].tolist() for example in group]
            stops = [len(row) + limits[e.prompt] for row, e in zip(rows, group, strict=True)]
            _extend(network, rows, stops)
            written |= {e.prompt: row[length_of(e) :] for e, row in zip(group, rows, strict=True)}
    return [coder.decoded(written[tuple(p)][:n]) for p, n in zip(prompts, most, strict=True)]


def _extend(network: Transformer, rows: list[list[int]], stops: list[int]) -> None:
    """Rows share a cache, so a longer one is still fed its prompt while the others write."""
    cache, device = Cache(network.shape.loops), network.tokens.device
    position = min(map(len, rows))
    fed = [row[:position] for row in rows]
    while running := [n for n, row in enumerate(rows) if row[-1] != END and len(row) < stops[n]]:
        tokens = torch.tensor(fed, device=device)
        last = torch.full((len(rows), 1), tokens.shape[1] - 1, device=device)
        best = (network(tokens, last, cache=cache)[:, 0, END:].argmax(1) + END).tolist()
        for n in running:
            if len(rows[n]) == position:
                rows[n].append(best[n])
        fed = [row[position : position + 1] or [END] for row in rows]
        position += 1
