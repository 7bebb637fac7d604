"""String programs that the RAM Transformer learns from short examples, tested on long ones.

The programs are in `benchmarks.programs`. Those of `FIRST_TEN` and `SECOND_TEN` were written blind
for earlier designs; the learner has changed since, so they are blind no longer. Those of
`THIRD_TEN`, reported last, were written without sight of the learner and committed before it ran on
them. No ten is to be changed.
"""

import random
import time
from functools import partial
from statistics import mean

from benchmarks.programs import BASIC, FIRST_TEN, SECOND_TEN, THIRD_TEN
from benchmarks.tools import row, table
from tallylm._runtime.parallel import map_processes
from tallylm.ramnet import RAMTransformer

TRAIN_EXAMPLES, TRAIN_SIZE = 2000, 20
TEST_EXAMPLES, TEST_SIZE = 200, 200
SHOWN_SIZE = 6
TABLES = [
    ("Basic programs", BASIC),
    ("Programs written blind for an earlier design, first ten", FIRST_TEN),
    ("Programs written blind for an earlier design, second ten", SECOND_TEN),
    ("Programs written blind", THIRD_TEN),
]


def trial(program, seed):
    """The share of long prompts that are answered exactly, and the seconds of the fit."""
    rng = random.Random(seed)
    train = [program(rng, rng.randint(1, TRAIN_SIZE)) for _ in range(TRAIN_EXAMPLES)]
    test = [program(rng, TEST_SIZE) for _ in range(TEST_EXAMPLES)]
    model = RAMTransformer(seed=seed)
    started = time.perf_counter()
    model.fit([prompt for prompt, _ in train], [answer for _, answer in train])
    seconds = time.perf_counter() - started
    found = model.answers([prompt for prompt, _ in test])
    return mean(got == tuple(want) for got, (_, want) in zip(found, test, strict=True)), seconds


def report(title, programs, seeds):
    table(
        f"{title}: sizes 1 to {TRAIN_SIZE}, tested at {TEST_SIZE}; {seeds} seeds",
        "Program",
        "Example",
        "Exact, mean %",
        "Exact, worst %",
        "Seconds a fit, mean",
        "Seconds a fit, longest",
    )
    for program in programs:
        shares, times = zip(*map_processes(partial(trial, program), range(seeds)), strict=True)
        prompt, answer = program(random.Random(0), SHOWN_SIZE)
        figures = 100 * mean(shares), 100 * min(shares), mean(times), max(times)
        name = program.__name__.replace("_", " ")
        row(name, f"`{prompt}` → `{answer}`", *(f"{figure:.1f}" for figure in figures))


def run(options, folder):
    for title, programs in TABLES:
        if options.only:
            programs = [each for each in programs if each.__name__ in options.only.split(",")]
        if programs:
            report(title, programs, options.seeds)
