"""A search for a language model's wiring, from its text to the options of its `fit`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tallylm._base.errors import require
from tallylm._io.files import Output, beside, refuse_overwriting
from tallylm._io.store import CHECKPOINT_SECONDS, Checkpoint, fingerprint
from tallylm._kernels.jit import compile_seconds
from tallylm._runtime.parallel import Local
from tallylm.api.model import Model
from tallylm.api.options import paths_among
from tallylm.api.storage import check_model_destination, check_side_file
from tallylm.api.trainer import fit_after
from tallylm.interface import find_kind
from tallylm.models.options import WiringSource
from tallylm.search.engine import DistributedProblem, Outcome, Settings, run_search
from tallylm.text.documents import Documents
from tallylm.text.formats.readers import Inputs
from tallylm.text.tokenizers import Tokenizer

_LEAST_SEARCH = 0.25  # of the time, however long the rest takes


@dataclass
class TextSearch:
    kind: str
    settings: Settings
    wiring: WiringSource | None
    device: str | None
    checkpoint: Path | None
    began: float
    outcome: Outcome = field(init=False)

    def run(
        self, docs: Documents, tokenizer: Tokenizer, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`options` are the kind's own, and come back with the wiring that was found."""
        prepared = time.monotonic()
        how = {"seed": self.settings.seed, "from_random": self.settings.from_random}
        options = {**options, **how, "device": self.device, "wiring": self.wiring}
        made = Local(partial(find_kind(self.kind).wiring_problem, docs, tokenizer, **options))
        problem = made()
        problem.score([problem.start])
        kept, now = dict(problem.kept_options), time.monotonic()
        last_fit = problem.final_fit_cost * (now - prepared - compile_seconds(prepared))
        spent = min(now - self.began + last_fit, (1 - _LEAST_SEARCH) * (self.settings.seconds or 0))
        keeper = None
        if self.checkpoint:
            start = self.kind, self.settings.resume_key, kept, problem.settings_of(problem.start)
            run = fingerprint((*start, tokenizer.vocabulary), docs.tokens, docs.offsets)
            keeper = Checkpoint(self.checkpoint, run, CHECKPOINT_SECONDS)
        self.outcome = run_search(DistributedProblem(made), self.settings, keeper, spent)
        return kept | {"wiring": problem.settings_of(self.outcome.best)}


# --- From text to a model whose wiring was searched for it.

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
    require(find_kind(model).searchable, f"--model takes a kind with a wiring, not {model}")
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
