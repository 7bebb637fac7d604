"""A first run that needs no download."""

import time
from dataclasses import dataclass

from tallylm.api.fitting import fit
from tallylm.evaluation.metrics import Evaluation

PROMPT = "The value of the "


@dataclass(frozen=True)
class Demo:
    characters: int
    seconds: dict[str, float]
    held_out: dict[str, Evaluation]
    sample: str


def demo(seed: int = 0) -> Demo:
    """Fit `ram` and `beam` on Python's language reference, and test them on its last tenth."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would leak the held-out text into the tables.
    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    text = "\n\n".join(paragraphs)
    cut = len(text) * 9 // 10
    models, seconds = {}, {}
    for kind in ("ram", "beam"):
        fit(text[:1000], kind)  # so that the time below leaves out compiling and loading kernels
        started = time.perf_counter()
        models[kind] = fit(text[:cut], kind, seed=seed)
        seconds[kind] = time.perf_counter() - started
    held_out = {kind: model.evaluate(text[cut:]) for kind, model in models.items()}
    return Demo(
        cut, seconds, held_out, PROMPT + models["ram"].generate(PROMPT, length=400, seed=seed)
    )
