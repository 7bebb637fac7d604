"""The RAM Transformer, `gpt` and `looped` on the Chomsky-hierarchy tasks, in the same time."""

import tallylm
from benchmarks.tools import row, table

MODELS = ("ram-transformer", "gpt", "looped")
COLUMNS = ("mean", "best", "exact")
COUNTS = ("solved", "solved_by_best_seed", "solved_exactly")  # by each of those columns


def run(options, folder):
    shared = {"seconds": options.seconds, "seeds": options.seeds, "only": options.only}
    results = [
        tallylm.task("chomsky", model=model, output=(options.keep or folder) / model, **shared)
        for model in MODELS
    ]
    details = [result.detail for result in results]
    table(
        f"Lengths 41 to 500, %; {details[0]['seeds']} seeds, up to {options.seconds:g} s a fit",
        "Task",
        "Baseline",
        *(f"`{model}`, {column}" for model in MODELS for column in COLUMNS),
    )
    for name, first in results[0].table.items():
        shares = [result.table[name][column] for result in results for column in COLUMNS]
        row(name, *(f"{100 * share:.1f}" for share in (first["baseline"], *shares)))
    row("Tasks at 90% or more", "", *(detail[count] for detail in details for count in COUNTS))
    times = [f"{detail['seconds_a_fit']:.1f}" for detail in details]
    row("Seconds a fit", "", *(cell for time in times for cell in (time, "", "")))
