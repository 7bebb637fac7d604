"""Examples as rows of tokens: prompt, separator, answer, end mark, and only then padding."""

from collections.abc import Iterator, Sequence
from random import Random

import numpy as np

from tallylm.errors import require
from tallylm.models.transformer.design import Recipe
from tallylm.models.transformer.training import IGNORED, Rows
from tallylm.tasks.interface import Example
from tallylm.tasks.prompted.base import PromptTask

_PADDING, _SEPARATOR, _END = range(3)
_POOL = 16  # steps whose examples are drawn and sorted together
_LEVELS = 12


def length_of(example: Example) -> int:
    return len(example.prompt) + 1 + len(example.answer)


class Coder:
    def __init__(self, symbols: Sequence[str]) -> None:
        self._ids = {symbol: token for token, symbol in enumerate(symbols, _END + 1)}
        self.vocabulary = len(self._ids) + _END + 1

    def check(self, examples: Sequence[Example], context: int) -> None:
        require(examples, "a split has no examples")
        require(
            max(map(length_of, examples)) <= context, f"an example passes the context of {context}"
        )
        unknown = {
            own for example in examples for part in example for own in part
        } - self._ids.keys()
        require(not unknown, f"the task's symbols lack {min(map(repr, unknown), default='')}")

    def rows(self, examples: Sequence[Example]) -> Rows:
        token_of = self._ids.__getitem__
        inputs = np.full((len(examples), max(map(length_of, examples))), _PADDING)
        targets = np.full((len(examples), max(len(e.answer) for e in examples) + 1), IGNORED)
        for row, (prompt, answer) in enumerate(examples):
            coded = list(map(token_of, answer))
            tokens = [*map(token_of, prompt), _SEPARATOR, *coded]
            inputs[row, : len(tokens)] = tokens
            targets[row, : len(coded) + 1] = [*coded, _END]
        firsts, lasts = np.array([(len(e.prompt), length_of(e) - 1) for e in examples]).T
        wanted = np.minimum(firsts[:, None] + np.arange(targets.shape[1]), lasts[:, None])
        return Rows(inputs, targets, wanted)


def by_length(examples: Sequence[Example], tokens: float) -> Iterator[list[Example]]:
    """Groups of about so many tokens, shortest first, so that little is padding."""
    group: list[Example] = []
    room = tokens
    for example in sorted(examples, key=length_of):
        group.append(example)
        room -= length_of(example)
        if room <= 0:
            yield group
            group, room = [], room + tokens
    if group:
        yield group


class TaskBatches:
    def __init__(self, task: PromptTask, recipe: Recipe, seed: int) -> None:
        self._task, self._recipe, self._seed = task, recipe, seed
        self._coder = Coder(task.symbols)
        self._pool_key: tuple[int, float] | None = None
        self._pool: list[list[Example]] = []

    def __call__(self, step: int, done: float) -> list[Rows]:
        recipe = self._recipe
        opened = min(1.0, done / recipe.curriculum) if recipe.curriculum else 1.0
        level = int(opened * _LEVELS) / _LEVELS
        if recipe.batch:
            chance = Random(f"train {self._seed} {step}")
            examples = [self._task.draw(chance, level) for _ in range(recipe.batch)]
            return list(map(self._coder.rows, by_length(examples, recipe.batch_tokens)))
        if self._pool_key != (key := (step // _POOL, level)):
            self._pool_key, self._pool = (
                key,
                self._new_pool(Random(f"train {self._seed} {key}"), level),
            )
        return [self._coder.rows(self._pool[step % _POOL % len(self._pool)])]

    def _new_pool(self, chance: Random, level: float) -> list[list[Example]]:
        examples, total = [], 0
        while total < _POOL * self._recipe.batch_tokens:
            examples.append(self._task.draw(chance, level))
            total += length_of(examples[-1])
        pool = list(by_length(examples, total / _POOL))
        chance.shuffle(pool)
        return pool
