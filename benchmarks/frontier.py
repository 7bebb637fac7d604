"""Quality against fitting time, for every model kind. `--keep` gets the plot."""

import time

import tallylm
from benchmarks.tools import row, shakespeare, table
from tallylm._io import plots

RUNS = {
    "ram": [{"effort": effort} for effort in ("fast", "default", "max")],
    "kn": [{"order": order, "docs": "file"} for order in (3, 7)],
    "beam": [{}],
    "token-clusters": [{}],
    "bit-clusters": [{}],
    "gpt": [{"seconds": 4}, {"seconds": 30}],
    "looped": [{"seconds": 4}, {"seconds": 30}],
}


def run(options, folder):
    train, test = shakespeare()
    table("Tiny Shakespeare, window 256", "Model", "Options", "Seconds to fit", "Nats")
    lines = {}
    for kind, runs in RUNS.items():
        tallylm.fit(train[:2000], kind, **({"steps": 1} if "seconds" in runs[0] else {}))
        points = []
        for settings in runs:
            started = time.perf_counter()
            model = tallylm.fit(train, kind, tokens="char", **settings)
            points.append(
                (time.perf_counter() - started, model.evaluate(test, window=256).cross_entropy)
            )
            row(kind, settings or "", f"{points[-1][0]:.2f}", f"{points[-1][1]:.3f}")
        lines[kind] = tuple(zip(*points, strict=True))
    path, title = (options.keep or folder) / "quality-by-time.png", "Tiny Shakespeare, window 256"
    plots.curves(path, title, "seconds to fit on two cores", "nats a character", lines, False, True)
