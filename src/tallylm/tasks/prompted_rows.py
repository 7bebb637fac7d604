"""A `PromptTask`'s examples as batches for a transformer.

An example is one row of tokens: prompt, separator, answer, end marker, and only then padding.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from random import Random

import numpy as np

from tallylm._base.errors import require
from tallylm.models.neural.design import Recipe, Shape
from tallylm.models.neural.trainer import IGNORED, TokenRows
from tallylm.tasks.base import Example
from tallylm.tasks.prompted import PromptTask

_PADDING, _SEPARATOR, END = range(3)
_POOL = 16  # steps whose examples are drawn and sorted together
_LEVELS = 12  # of the curriculum


def length_of(example: Example) -> int:
    return len(example.prompt) + 1 + len(example.answer)


class Coder:
    def __init__(self, symbols: Sequence[str]) -> None:
        self.ids = {symbol: token for token, symbol in enumerate(symbols, END + 1)}
        self._symbols, self.vocabulary = list(symbols), len(self.ids) + END + 1

    def decoded(self, tokens: Sequence[int]) -> tuple[str, ...]:
        return tuple(self._symbols[token - END - 1] for token in tokens if token > END)

    def check(self, examples: Sequence[Example], context: int) -> None:
        require(examples, "a split has no examples")
        longest = max(map(length_of, examples))
        require(longest <= context, f"an example passes the context of {context}")
        symbols = {symbol for example in examples for part in example for symbol in part}
        unknown = symbols - self.ids.keys()
        require(not unknown, f"the task's symbols lack {min(map(repr, unknown), default='')}")

    def rows(
        self, examples: Sequence[Example], places: Sequence[Sequence[int] | None] = ()
    ) -> TokenRows:
        token_of = self.ids.__getitem__
        inputs = np.full((len(examples), max(map(length_of, examples))), _PADDING)
        targets = np.full((len(examples), max(len(e.answer) for e in examples) + 1), IGNORED)
        for row, (prompt, answer) in enumerate(examples):
            coded = list(map(token_of, answer))
            tokens = [*map(token_of, prompt), _SEPARATOR, *coded]
            inputs[row, : len(tokens)] = tokens
            targets[row, : len(coded) + 1] = [*coded, END]
        firsts, lasts = np.array([(len(e.prompt), length_of(e) - 1) for e in examples]).T
        wanted = np.minimum(firsts[:, None] + np.arange(targets.shape[1]), lasts[:, None])
        if not any(places):
            return TokenRows(inputs, targets, wanted)
        positions = np.tile(np.arange(inputs.shape[1]), (len(inputs), 1))
        for row, given in zip(positions, places, strict=True):
            row[: len(given or ())] = given or ()
        return TokenRows(inputs, targets, wanted, positions)


def by_length(examples: Sequence[Example], tokens: float) -> Iterator[list[Example]]:
    """Groups of about so many tokens, shortest first, so that little is padding."""
    group: list[Example] = []
    capacity = tokens
    for example in sorted(examples, key=length_of):
        group.append(example)
        capacity -= length_of(example)
        if capacity <= 0:
            yield group
            group, capacity = [], capacity + tokens
    if group:
        yield group


class TaskRows:
    """A task's examples as a network of some shape takes them."""

    def __init__(self, task: PromptTask, shape: Shape) -> None:
        self.task, self.coder, self._positions = task, Coder(task.symbols), shape.positions
        is_free = shape.shared and shape.loops > 1 and not shape.halting
        self.rule = task.loop_rule if is_free else "any"

    @cached_property
    def trivial_answer(self) -> tuple[str, ...]:
        """Kept, since finding it draws thousands of examples."""
        return tuple(self.task.trivial_answer())

    def groups(self, examples: Sequence[Example], tokens: float) -> Iterator[list[Example]]:
        """`by_length`, among those that get the same loops."""
        for _, alike in groupby(sorted(examples, key=self._loops), self._loops):
            yield from by_length(list(alike), tokens)

    def __call__(self, group: Sequence[Example], rng: Random | None = None) -> TokenRows:
        given = (self._tied(example)[0] for example in group)
        placed = (self.task.placed(example, self._positions, rng) for example in given)
        rows = self.coder.rows(*zip(*placed, strict=True))
        rows = rows._replace(loops=self._loops(group[0]) or None)
        return self._with_prefixes(rows, group) if rng and self.task.trains_on_prefixes else rows

    def _with_prefixes(self, rows: TokenRows, group: Sequence[Example]) -> TokenRows:
        """With a target at each position of a prompt too."""
        assert rows.wanted is not None
        targets = np.full(rows.inputs.shape, IGNORED)
        for row, example, given, wanted in zip(
            targets, group, rows.targets, rows.wanted, strict=True
        ):
            row[wanted[given != IGNORED]] = given[given != IGNORED]
            answers = self.task.prefix_answers(example)[-wanted[0] :]
            row[: wanted[0]] = [self.coder.ids.get(answer, IGNORED) for answer in answers]
        return rows._replace(targets=targets, wanted=None)

    def _loops(self, example: Example) -> int:
        return self._tied(example)[1]

    def _tied(self, example: Example) -> tuple[Example, int]:
        return self.task.tied(example) if self.rule == "tied" else (example, 0)


class TaskBatches:
    def __init__(self, rows: TaskRows, recipe: Recipe, seed: int) -> None:
        self._rows, self._task, self._recipe, self._seed = rows, rows.task, recipe, seed
        self._pool = lru_cache(1)(self._new_pool)

    def __call__(self, step: int, done: float) -> list[TokenRows]:
        recipe, rng = self._recipe, Random(f"train {self._seed} {step}")
        opened = min(1.0, done / recipe.curriculum) if recipe.curriculum else 1.0
        level = int(opened * _LEVELS) / _LEVELS
        if recipe.batch:
            examples = [self._task.draw(rng, level) for _ in range(recipe.batch)]
            return [self._rows(g, rng) for g in self._rows.groups(examples, recipe.batch_tokens)]
        pool = self._pool(step // _POOL, level)
        return [self._rows(pool[step % _POOL % len(pool)], rng)]

    def _new_pool(self, number: int, level: float) -> list[list[Example]]:
        rng, examples, total = Random(f"train {self._seed} {(number, level)}"), [], 0
        while total < _POOL * self._recipe.batch_tokens:
            examples.append(self._task.draw(rng, level))
            total += length_of(examples[-1])
        pool = list(self._rows.groups(examples, total / _POOL))
        rng.shuffle(pool)
        return pool
