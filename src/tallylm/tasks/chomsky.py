"""The 15 tasks of Delétang et al., "Neural Networks and the Chomsky Hierarchy" (2023).

Each generator draws an example of a given length, one character a symbol, from the distribution
of the authors' code. That includes its arbitrary examples at lengths too short for a task, and it
decides where the paper's text differs. An answer holds no terminator: a model ends it itself.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import isqrt, prod
from random import Random
from statistics import fmean
from typing import Any

from tallylm.ramnet.parts import Answer
from tallylm.tasks.base import Example, Split, TaskResult
from tallylm.tasks.learners import NETWORKS, Problem
from tallylm.tasks.trials import (
    TRAINING_EXAMPLES,
    ExampleTask,
    Trial,
    checked_count,
    chosen,
    with_mean,
)

TRAINED_LENGTHS, TESTED_LENGTHS = range(1, 41), range(41, 501)
SOLVED = 0.9
_EXAMPLES, _NETWORK_STRIDE = 200, 5

_MODULUS = 5
_DIGITS = "01234"
_POP, _PUSHES = "x", {"a": "0", "b": "1"}
_MASK, _PADDING = "_", "#"


def _string(rng: Random, length: int, symbols: str = "01") -> str:
    return "".join(rng.choices(symbols, k=length))


def _lowest_first(number: int, width: int = 0) -> str:
    return f"{number:0{width}b}"[::-1]


def even_pairs(rng: Random, length: int) -> Example:
    """1 if the count of `01` and `10` is odd, which is when the ends differ."""
    bits = _string(rng, length)
    return Example(bits, str(int(bits[0] != bits[-1])))


def parity(rng: Random, length: int) -> Example:
    bits = _string(rng, length)
    return Example(bits, str(bits.count("1") % 2))


def cycle_navigation(rng: Random, length: int) -> Example:
    """0 is a step back on a ring of 5, 1 stays, and 2 is a step on."""
    steps = _string(rng, length, "012")
    return Example(steps, str((steps.count("2") - steps.count("0")) % _MODULUS))


def simple_arithmetic(rng: Random, length: int) -> Example:
    """`*` binds tighter than `+` and `-`. An even length is rounded down."""
    text = "".join(rng.choice("+-*" if n % 2 else _DIGITS) for n in range(length - 1 + length % 2))
    terms = text.replace("-", "+-").split("+")
    return Example(text, str(sum(prod(map(int, term.split("*"))) for term in terms) % _MODULUS))


def reverse(rng: Random, length: int) -> Example:
    bits = _string(rng, length)
    return Example(bits, bits[::-1])


def stack_manipulation(rng: Random, length: int) -> Example:
    """A stack, bottom first, then actions: `x` pops, `a` pushes 0 and `b` pushes 1."""
    start = _string(rng, rng.randint(1, max(1, length - 1)))
    actions = _string(rng, length - len(start), _POP + "".join(_PUSHES))
    stack = start
    for action in actions:
        stack = stack[:-1] if action == _POP else stack + _PUSHES[action]
    return Example(start + actions, stack[::-1])


def _expression(rng: Random, length: int, operators: str) -> tuple[str, int]:
    if length < 5:
        digit = rng.randrange(_MODULUS)
        text = ("{}", "-{}", "({})", "(-{})")[length - 1].format(digit)
        return text, (digit if length % 2 else -digit) % _MODULUS
    cut = rng.randint(1, length - 4)
    (left, a), (right, b) = (_expression(rng, n, operators) for n in (cut, length - 3 - cut))
    operator = rng.choice(operators)
    return f"({left}{operator}{right})", {"+": a + b, "-": a - b, "*": a * b}[operator] % _MODULUS


def modular_arithmetic(rng: Random, length: int) -> Example:
    text, value = _expression(rng, length, "+-*")
    return Example(text, str(value))


def solve_equation(rng: Random, length: int) -> Example:
    """The unknown is the first digit from a random position on, going round at the end."""
    if length < 3:
        return Example("0" * length, "0")
    text, value = _expression(rng, length - 2, "+-")
    index = rng.randrange(len(text))
    while text[index] not in _DIGITS:
        index = (index + 1) % len(text)
    return Example(f"{text[:index]}x{text[index + 1 :]}={value}", text[index])


def duplicate(rng: Random, length: int) -> Example:
    bits = _string(rng, length)
    return Example(bits, 2 * bits)


def missing_duplicate(rng: Random, length: int) -> Example:
    """A string twice, with `_` for one bit. An odd length is filled with a last `#`."""
    if length == 1:
        return Example("1", "1")
    twice = 2 * _string(rng, length // 2)
    index = rng.randrange(len(twice))
    masked = twice[:index] + _MASK + twice[index + 1 :]
    return Example(masked.ljust(length, _PADDING), twice[index])


def odds_first(rng: Random, length: int) -> Example:
    """Positions count from 0, so the answer starts with the second bit."""
    bits = _string(rng, length)
    return Example(bits, bits[1::2] + bits[::2])


def _operands(rng: Random, length: int, operator: str) -> tuple[str, int, int]:
    """Two numbers above 0, lowest bit first. Their highest bits may be zeros."""
    cut = rng.randint(1, length - 2)
    widths = cut, length - 1 - cut
    a, b = (rng.randrange(1, 2**width) for width in widths)
    return operator.join(map(_lowest_first, (a, b), widths)), a, b


def binary_addition(rng: Random, length: int) -> Example:
    if length < 3:
        number = rng.randrange(2**length - 1)
        return Example(_lowest_first(number, length), _lowest_first(number))
    text, a, b = _operands(rng, length, "+")
    return Example(text, _lowest_first(a + b))


def binary_multiplication(rng: Random, length: int) -> Example:
    if length < 3:
        return Example(_lowest_first(rng.randrange(2**length - 1), length), "0" * (length - 1))
    text, a, b = _operands(rng, length, "*")
    return Example(text, _lowest_first(a * b))


def square_root(rng: Random, length: int) -> Example:
    """Highest bit first. The root is filled with zeros to half the length, rounded up."""
    number = rng.randrange(1, 2**length)
    return Example(f"{number:0{length}b}", f"{isqrt(number):0{(length + 1) // 2}b}")


def bucket_sort(rng: Random, length: int) -> Example:
    digits = _string(rng, length, _DIGITS)
    return Example(digits, "".join(sorted(digits)))


GENERATORS: dict[str, Callable[[Random, int], Example]] = {
    generator.__name__.replace("_", "-"): generator
    for generator in (
        *(even_pairs, parity, cycle_navigation, simple_arithmetic),  # regular
        *(reverse, stack_manipulation, modular_arithmetic, solve_equation),  # context-free
        *(duplicate, missing_duplicate, odds_first, binary_addition),  # context-sensitive
        *(binary_multiplication, square_root, bucket_sort),
    )
}

TERMINATED = frozenset({"stack-manipulation", "binary-addition", "binary-multiplication"})
"""The tasks in which the paper scores the end of the answer as one more token."""


def token_accuracy(given: Answer, wanted: Sequence[Any], terminated: bool) -> float:
    """The share of the wanted tokens that stand at their positions. What follows is ignored."""
    if given is None:
        return 0.0
    right = sum(a == b for a, b in zip(given, wanted, strict=False))
    return (right + (terminated and len(given) == len(wanted))) / (len(wanted) + terminated)


def spread_lengths(rng: Random, count: int) -> list[int]:
    """One from each of `count` equal parts of the tested range, which steadies the mean."""
    shares = ((part + rng.random()) / count for part in range(count))
    return [TESTED_LENGTHS[int(share * len(TESTED_LENGTHS))] for share in shares]


class Chomsky(ExampleTask):
    """15 string tasks from the Chomsky hierarchy, learned to length 40 and tested to 500."""

    default_model = "ram-transformer"
    reference = "Delétang et al., best of 10 seeds: transformers solve even pairs and bucket sort"

    def __init__(
        self,
        *,
        only: str | None = None,
        examples: int | None = None,
        training_examples: int = TRAINING_EXAMPLES,
        **options: Any,
    ) -> None:
        """`only` lists the tasks to run, and `examples` is the size of each one's test."""
        super().__init__(**options)
        self.names = chosen(only, GENERATORS)
        self.examples = checked_count(_EXAMPLES if examples is None else examples, "--examples")
        # A network takes up to a second to write one long answer.
        self._stride = _NETWORK_STRIDE if examples is None and self.model in NETWORKS else 1
        self.training_examples = checked_count(training_examples, "--training-examples")

    def problems(self, seed: int) -> Iterator[Problem]:
        for name in self.names:
            rng, draw = Random(f"{name} {seed}"), GENERATORS[name]
            test = [draw(rng, length) for length in spread_lengths(rng, self.examples)]
            if any(len(example.answer) > 1 for example in test):
                test = test[self._stride // 2 :: self._stride]
            lengths = rng.choices(TRAINED_LENGTHS, k=self.training_examples)
            yield Problem(name, [draw(rng, n) for n in lengths], {name: Split(test, False)})

    def trivial(self, train: Sequence[Example]) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The commonest symbol of the answers, as often as the longest answer could need."""
        counts = Counter(symbol for example in train for symbol in example.answer)
        commonest = [symbol for symbol, _ in counts.most_common(1)]
        return lambda prompt: commonest * 2 * len(prompt)

    def scores(
        self, split: str, given: Sequence[Answer], wanted: Sequence[Sequence[Any]]
    ) -> dict[str, float]:
        pairs = zip(given, wanted, strict=True)
        return {
            "accuracy": fmean(token_accuracy(*pair, split in TERMINATED) for pair in pairs),
            "exact": super().scores(split, given, wanted)["accuracy"],
        }

    def trial(self, seed: int) -> Trial:
        return with_mean(super().trial(seed), self.names, "mean")

    def result(self, trials: Sequence[Trial]) -> TaskResult:
        result, table = super().result(trials), {}
        for name in self.names:
            rows = [trial.figures[name] for trial in trials]
            table[name] = result.table[name] | {
                "best": max(row["accuracy"] for row in rows),
                "exact": fmean(row["exact"] for row in rows),
                "best exact": max(row["exact"] for row in rows),
            }
        counted = {"solved": "mean", "solved_by_best_seed": "best", "solved_exactly": "exact"}
        detail = {"tasks": len(table)} | {
            count: sum(row[column] >= SOLVED for row in table.values())
            for count, column in counted.items()
        }
        columns = table[self.names[0]]
        table["mean"] = {key: fmean(row[key] for row in table.values()) for key in columns}
        return replace(result, table=table, detail=detail | result.detail)
