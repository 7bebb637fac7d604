"""Variants, controls and open questions on the bracket task, on a short budget."""

import numpy as np

import tallylm
from benchmarks.tools import row, table
from tallylm.tasks.prompted import Addition

SHORT = {"steps": 1500, "seeds": 2, "examples": 100}
SOFTMAX = {"variant": "three-errors", "attention": "softmax", "rotary_base": 100}
STUDIES = {
    "The default, trained on 1 to 4 loops": {},
    "Trained on 4 loops only": {"vary_loops": False},
    "Trained on 8 loops only": {"vary_loops": False, "loops": 8},
    "Trained on 1 loop only": {"vary_loops": False, "loops": 1},
    "4 unshared layers": {"shared": False},
    "Ten times the parameters": {"width": 160, "hidden": 320},
    "Learned halting, 4 loops": {"vary_loops": False, "halting": True},
    "Balanced or not": {"variant": "balanced"},
    "Three errors": {"variant": "three-errors"},
    "Three errors, softmax attention": SOFTMAX,
    "The same, trained on 4 loops only": SOFTMAX | {"vary_loops": False},
    "The same, trained on 1 loop only": SOFTMAX | {"vary_loops": False, "loops": 1},
    "`--model gpt`": {"model": "gpt", "batch_tokens": 512},
}
SUMS = tuple(f"{digits} digits" for digits in range(2, 6))
COLUMNS = ["1 loop", *(f"{count} loops" for count in (2, 4, 8, 32))]


def report(name, result, prefixes=("cap", "peak")):
    splits = [split for split in result.table if split.startswith(prefixes)]
    means = {
        column: np.mean([result.table[split][column] for split in splits])
        for column in result.table[splits[0]]
    }
    trained = result.detail["settings"]["loops"]
    as_trained = list(means).index({0: "accuracy", 1: "1 loop"}.get(trained, f"{trained} loops"))
    by_seed = (
        np.mean([run["splits"][split]["accuracy"][as_trained] for split in splits])
        for run in result.detail["runs"]
    )
    cells = [f"{100 * means[column]:.1f}" if column in means else "" for column in COLUMNS]
    halts = result.detail["halts_after"]
    notes = [
        f"halts at {split} after {halts[split]:.1f}"
        for split in halts
        if split[-2:] in (" 2", "20")
    ]
    each = " / ".join(f"{100 * share:.1f}" for share in by_seed)
    row(name, f"{result.detail['parameters']:,}", *cells, each, "; ".join(notes))


def run(options, folder):
    table(
        "Brackets, mean % over depths", "Run", "Parameters", *COLUMNS, "Each seed, as trained", ""
    )
    for name, settings in STUDIES.items():
        report(name, tallylm.task("brackets", **SHORT | settings))
    # Brackets have 70% of the joint task's tokens, so each task gets what it gets alone.
    joint = tallylm.task("joint", **SHORT | {"steps": 2150})
    report("Brackets, trained with addition", joint)
    report("Addition, trained with brackets", joint, SUMS)
    alike = {name: joint.detail["settings"][name] for name in Addition.defaults} | {"steps": 650}
    report("Addition alone", tallylm.task("addition", **SHORT | alike), SUMS)
