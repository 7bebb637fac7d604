"""The regulators on GPT-2 and SmolLM2. `--keep` gets every output, and lets a killed run resume."""

import json

import tallylm
from benchmarks.tools import row, table
from tallylm.tasks.drift import GPT2, SMOLLM

PARTS = {GPT2: "answers,cost,fluency,ablations,training", SMOLLM: "answers,cost,fluency,rules"}


def run(options, folder):
    for model, parts in PARTS.items():
        output = (options.keep or folder) / model.rpartition("/")[2]
        detail = dict(tallylm.task("drift", model=model, parts=parts, output=output).detail)
        means = detail.pop("means")
        table(model, "Method", *means["greedy"])
        for name, figures in means.items():
            row(name, *(f"{value:.3f}" for value in figures.values()))
        print(json.dumps(detail, indent=1))
