"""The weightless tasks: the RAM Transformer beside each task's specialist."""

import tallylm
from benchmarks.tools import row, table

TASKS = ("parity", "arithmetic", "sorting", "deduction", "scan", "listops", "babi")
RUNS = [
    *((name, model) for name in TASKS for model in ("ram-transformer", "specialist")),
    *((name, "ram-transformer") for name in ("addition", "brackets")),
    ("code", None),
]


def run(options, folder):
    columns = "Mean", "Worst", "Baseline", "Taught", "Seconds a fit", "Seconds"
    table("Weightless tasks, %", "Task", "Model", "Split", *columns)
    for name, model in RUNS:
        output = (options.keep or folder) / f"{name}-{model or 'ram'}"
        result = tallylm.task(name, model=model, seeds=options.seeds, output=output)
        times = f"{result.detail['seconds_a_fit']:.1f}" if model else "", f"{result.seconds:.0f}"
        for split, shares in result.table.items():
            cells = [f"{100 * share:.2f}" for share in shares.values()]
            row(name, model or "ram", split, *[*cells, ""][:4], *times)
