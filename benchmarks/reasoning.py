"""The weightless tasks, with default settings."""

import tallylm
from benchmarks.tools import row, table

TASKS = ("parity", "arithmetic", "sorting", "deduction", "scan", "listops", "babi", "code")


def run(options, folder):
    table("Weightless tasks, %", "Task", "Split", "Mean", "Worst", "Baseline", "Taught", "Seconds")
    for name in TASKS:
        result = tallylm.task(name, output=(options.keep or folder) / name)
        for split, shares in result.table.items():
            cells = [f"{100 * share:.2f}" for share in shares.values()]
            row(name, split, *[*cells, ""][:4], f"{result.seconds:.0f}")
