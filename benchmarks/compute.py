"""EntropyBeam's compute table, for four kinds. Operations are counted by formula."""

import time

import tallylm
from benchmarks.tools import row, shakespeare, table
from tallylm.models.neural.design import design_of

KINDS = {"beam": {}, "kn": {"order": 7, "docs": "file"}, "ram": {}, "gpt": {"preset": "small"}}


def operations(model, size):
    """Trained parameters, operations to fit, and operations to score one token."""
    facts = model.info()
    if model.kind == "beam":  # an increment for each order; as published, 8 for each count read
        return 0, size * len(facts["orders"]), 8 * len(facts["orders"]) * facts["symbols"]
    if model.kind == "kn":  # the same, then 5 to discount and interpolate each n-gram
        return 0, size * facts["order"] + 5 * facts["transitions"], facts["order"]
    if model.kind == "ram":  # the gate runs at each turn of the path
        masses = model.core.members[0].network.tree.masses
        each = 2 * facts["gate_weights"] * masses.sum() / masses[0]
        counting = size * facts["neurons"]
        return facts["gate_weights"], counting + 3 * each * model.wiring()["lessons"], each
    shape, recipe = design_of("gpt", facts["preset"])
    each = 2 * facts["parameters"] + 4 * shape.layers * shape.context * shape.width
    return facts["parameters"], 3 * each * recipe.steps * recipe.batch * shape.context, each


def run(options, folder):
    train, test = shakespeare()
    columns = "Parameters", "GFLOP to fit", "FLOP a prediction", "GFLOP in all", "Seconds in all"
    table("Compute on Tiny Shakespeare", "Model", *columns, "Nats", "Accuracy")
    for kind, settings in KINDS.items():
        warm = settings | {"steps": 1} if kind == "gpt" else settings
        tallylm.fit(train[:2000], kind, tokens="char", **warm).evaluate(test[:100])
        started = time.perf_counter()
        model = tallylm.fit(train, kind, tokens="char", **settings)
        result = model.evaluate(test, **{"window": 33, "stride": 32} if kind == "gpt" else {})
        seconds = time.perf_counter() - started
        parameters, fitting, each = operations(model, len(train))
        total = fitting + each * len(test)
        costs = f"{fitting / 1e9:.3g}", f"{each:,.0f}", f"{total / 1e9:.3g}", f"{seconds:.1f}"
        row(
            kind, f"{parameters:,}", *costs, f"{result.cross_entropy:.3f}", f"{result.accuracy:.1%}"
        )
    print(
        "\ngpt's held-out loss:", *(f"{p['step']}: {p['loss']:.3f}" for p in model.info()["curve"])
    )
