"""The open questions of the OpenMythos study: on `lookup`, where loops matter, and on text.

`--only` takes `questions` or `text`.
"""

import time

import numpy as np

import tallylm
from benchmarks.tools import row, shakespeare, table
from tallylm._runtime.parallel import limit_threads
from tallylm.models.neural.design import PRESETS
from tallylm.tasks.addition import Addition
from tallylm.tasks.composition import Lookup

SEEDS, EXAMPLES, STEPS = 4, 200, Lookup.defaults["steps"]
SOLVED = 0.95
WIDE = {"width": 160, "hidden": 320}
# The steps that take as long as the default's, on one thread.
STUDIES = {
    "The default, 4 loops": {},
    "8 loops": {"loops": 8, "steps": 1400},
    "Learned halting": {"halting": True, "steps": 1400},
    "Ten times the parameters": WIDE | {"steps": 450},
}
TEXT_LOOPS = (1, 2, 4, 8)


class Depths(Lookup):
    TESTED = (1, 5, 6, 7, 8, 16, 32)
    loop_counts = (*range(1, 64), 64)


class WithAddition(Depths):
    """Sums have half of the tokens, so in twice the steps each task gets what it gets alone."""

    symbols = tuple(sorted({*Lookup.symbols, *Addition.symbols}))
    share_of_sums = 1 / 3

    def __init__(self, **options):
        self.addition = Addition(examples=EXAMPLES)
        super().__init__(**options)

    def draw(self, rng, level):
        is_sum = rng.random() < self.share_of_sums
        return self.addition.draw(rng, 1.0) if is_sum else super().draw(rng, level)

    def placed(self, example, kind, rng):
        is_sum = "+" in example.prompt
        return (self.addition if is_sum else super()).placed(example, kind, rng)

    def splits(self, rng):
        sums = self.addition.splits(rng)
        return super().splits(rng) | {name: sums[name] for name in ("5 digits", "15 digits")}


class AdditionAlone(WithAddition):
    TESTED, loop_counts, loop_rule = (), (4,), "any"
    share_of_sums = 1.0


def run(options, folder):
    for name in options.only.split(",") if options.only else ("questions", "text"):
        {"questions": questions, "text": text}[name]()


def questions():
    shown = [f"Depth {depth}" for depth in (5, 6, 8)]
    deep = "Depth 32, best count", "Worst seed", "Fewest loops for 95%", "Loops spent at 1; 8; 32"
    table("`lookup`, % right", "Run", "Parameters", *shown, *deep)
    for name, settings in STUDIES.items():
        report(name, study(Depths, **settings))
    report("The same, for as many steps as the default", study(Depths, seeds=2, **WIDE))
    joint = study(WithAddition, steps=2 * STEPS)
    report("Trained with addition", joint)
    alone = study(AdditionAlone)
    table("Addition by the recipe of `lookup`, % right at 4 loops", "Run", "5 digits", "15 digits")
    for name, result in (("Alone", alone), ("With `lookup`", joint)):
        row(name, *(f"{100 * result.table[f'{n} digits']['4 loops']:.1f}" for n in (5, 15)))


def study(task, seeds=SEEDS, **settings):
    return tallylm.task(task, seeds=seeds, examples=EXAMPLES, **settings)


def report(name, result):
    """The first three depths are tested with the loops of training."""
    loops, deepest = result.detail["settings"]["loops"], result.table["depth 32"]
    as_trained = (result.table[f"depth {d}"][f"{loops} loop{'s' * (loops > 1)}"] for d in (5, 6, 8))
    fixed = {column: share for column, share in deepest.items() if column != "settled"}
    by_seed = [max(run["splits"]["depth 32"]["accuracy"]) for run in result.detail["runs"]]
    shares = *as_trained, max(fixed.values()), min(by_seed)
    fewest = next((column.split()[0] for column in fixed if fixed[column] >= SOLVED), "none")
    halts = result.detail["halts_after"]
    spent = "; ".join(f"{halts[f'depth {depth}']:.1f}" for depth in (1, 8, 32) if halts)
    size = f"{result.detail['parameters']:,}"
    row(name, size, *(f"{100 * share:.1f}" for share in shares), fewest, spent)


def text():
    """Time is that of one thread. A run gets the steps that a short trial says will fill it."""
    train, test = shakespeare()
    shape, recipe = PRESETS["gpt"]["default"]
    # One block in the loop and one after it, so that only the looping differs.
    alike = vars(shape) | vars(recipe) | {"layers": 1, "loop": "gated", "loops": 4}
    alike |= {"vary_loops": True}

    def fit(kind, settings, steps, seed=0):
        started = time.process_time()
        with limit_threads(1):
            model = tallylm.fit(
                train, kind, tokens="char", seed=seed, **settings | {"steps": steps}
            )
        return model, time.process_time() - started

    def step_seconds(kind, settings):
        _, few, many = (fit(kind, settings, steps)[1] for steps in (1, 20, 220))
        return (many - few) / 200

    budget = recipe.steps * step_seconds("gpt", {})
    runs = {
        "`gpt`": ("gpt", {}, recipe.steps),
        "`looped` of `gpt`'s blocks, as many steps": ("looped", alike, recipe.steps),
        "The same, as much time": ("looped", alike, round(budget / step_seconds("looped", alike))),
        "The default `looped`, as much time": (
            "looped",
            {},
            round(budget / step_seconds("looped", {})),
        ),
    }
    columns = "Parameters", "Steps", "CPU-seconds", *(f"Loops: {n}" for n in TEXT_LOOPS)
    table("Tiny Shakespeare in blocks of 64, nats a character", "Model", *columns, "Range of seeds")
    for name, (kind, settings, steps) in runs.items():
        models, times = zip(*(fit(kind, settings, steps, n) for n in range(SEEDS)), strict=True)
        ways = [{"loops": loops} for loops in TEXT_LOOPS] if kind == "looped" else [{}]
        with limit_threads(1):
            losses = np.array(
                [
                    [
                        model.with_options(**way).evaluate(test, window=65, stride=64).cross_entropy
                        for model in models
                    ]
                    for way in ways
                ]
            )
        cells = [f"{loss:.3f}" for loss in losses.mean(1)] + [""] * (len(TEXT_LOOPS) - len(ways))
        size, spread = f"{models[0].info()['parameters']:,}", f"{np.ptp(losses, 1).max():.3f}"
        row(name, size, f"{steps:,}", f"{np.mean(times):.0f}", *cells, spread)
