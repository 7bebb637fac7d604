"""From text to a model whose wiring was searched for it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tallylm.api.destinations import check_model_destination, check_side_file
from tallylm.api.fitting import fit_after
from tallylm.api.model import Model
from tallylm.api.options import paths_among
from tallylm.errors import require
from tallylm.files import Output, beside, refuse_overwriting
from tallylm.models.wirings import WiringSource
from tallylm.search.engine import Outcome, Settings
from tallylm.search.texts import SEARCHABLE, TextSearch
from tallylm.text.readers import Inputs

_SECONDS = 300.0


@dataclass(frozen=True)
class SearchResult:
    model: Model
    outcome: Outcome

    @property
    def wiring(self) -> Mapping[str, Any]:
        """What `fit` takes as `wiring`."""
        return self.model.wiring()

    def summary(self) -> dict[str, Any]:
        outcome = self.outcome
        return {
            "evaluations": outcome.evaluations,
            "stopped_by": outcome.stopped_by,
            "start": outcome.start._asdict(),
            "best": outcome.score._asdict(),
            "curve": outcome.curve,
        }


def search_wiring(
    texts: Inputs,
    model: str = "ram",
    *,
    output: Output | None = None,
    method: str = Settings.method,
    fitness: str = Settings.fitness,
    seconds: float | None = None,
    evaluations: int | None = None,
    population: int | None = None,
    from_random: bool = False,
    wiring: WiringSource | None = None,
    save_wiring: Output | None = None,
    plot: Output | None = None,
    checkpoint: Output | None = None,
    device: str | None = None,
    seed: int = 0,
    **options: Any,
) -> SearchResult:
    """Search a wiring for this text, and fit a model with it.

    It starts from the default wiring, or from `wiring`, or `from_random`. `seconds` is for the
    whole call, and is five minutes unless there is a budget of `evaluations`; only that budget
    gives the same result each time. `options` are those of `fit`.
    """
    began = time.monotonic()
    require(model in SEARCHABLE, f"--model takes {', '.join(SEARCHABLE)} here")
    seconds = _SECONDS if seconds is None and evaluations is None else seconds
    settings = Settings(method, fitness, seconds, evaluations, population, from_random, seed)
    if output is not None:
        check_model_destination(Path(output))
        checkpoint = checkpoint or beside(Path(output), "resume")
    inputs = paths_among(texts) + paths_among(options.get("vocab_from"))
    written = [Path(name) for name in (save_wiring, plot, checkpoint) if name]
    others = [Path(name) for name in (output, options.get("rejects")) if name]
    refuse_overwriting(inputs, written)
    refuse_overwriting((), written + others)
    for name, suffix in ((save_wiring, ".toml"), (plot, ".png")):
        if name:
            check_side_file(Path(name), suffix)
    search = TextSearch(
        model, settings, wiring, device, Path(checkpoint) if checkpoint else None, began
    )
    fitted = fit_after(search.run, texts, model, output=output, seed=seed, **options)
    if save_wiring:
        fitted.export(save_wiring)
    if plot:
        search.outcome.plot(Path(plot))
    if checkpoint:
        Path(checkpoint).unlink(missing_ok=True)
    return SearchResult(fitted, search.outcome)
