"""A search for a language model's wiring, from its text to the options of its `fit`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tallylm._base.errors import require
from tallylm._io.files import Output, beside, refuse_overwriting
from tallylm._io.store import CHECKPOINT_SECONDS, Checkpoint, fingerprint
from tallylm._kernels.jit import compile_seconds
from tallylm._runtime.parallel import Local
from tallylm.api.model import Model
from tallylm.api.options import paths_among
from tallylm.api.storage import check_model_destination, check_side_file
from tallylm.api.trainer import fit_after
from tallylm.models.common import WiringSource
from tallylm.models.ram.counting import Text
from tallylm.models.ram.efforts import choose_plan
from tallylm.models.ram.room import require_room
from tallylm.models.ram.search import RamProblem
from tallylm.models.weightless import BitClusters, TokenClusters
from tallylm.models.weightless.search import BitClustersProblem, TokenClustersProblem
from tallylm.search.engine import Outcome, Settings, Spread, run_search
from tallylm.text.documents import Documents
from tallylm.text.formats.readers import Inputs
from tallylm.text.tokenizers import Tokenizer

SEARCHABLE = ("ram", "token-clusters", "bit-clusters")
# The last fit takes about so many times as long as setting up and scoring the first genome.
_LAST_FIT = {"fast": 2, "default": 4, "max": 30}
_LEAST_SEARCH = 0.25  # of the time, however long the rest takes

_Problem = RamProblem | TokenClustersProblem | BitClustersProblem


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
        made = Local(partial(self._problem, docs, tokenizer, options))
        problem = made()
        problem.score([problem.start])
        effort, now = options.get("effort", "default"), time.monotonic()
        last_fit = (
            _LAST_FIT[effort] * (now - prepared - compile_seconds(prepared)) / problem.sampled
        )
        spent = min(now - self.began + last_fit, (1 - _LEAST_SEARCH) * (self.settings.seconds or 0))
        keeper = None
        if self.checkpoint:
            start = self.kind, self.settings.course, effort, problem.settings_of(problem.start)
            run = fingerprint((*start, tokenizer.vocabulary), docs.tokens, docs.offsets)
            keeper = Checkpoint(self.checkpoint, run, CHECKPOINT_SECONDS)
        self.outcome = run_search(Spread(made), self.settings, keeper, spent)
        kept = {"effort": effort} if self.kind == "ram" else {}
        return kept | {"wiring": problem.settings_of(self.outcome.best)}

    def _problem(
        self, docs: Documents, tokenizer: Tokenizer, options: Mapping[str, Any]
    ) -> _Problem:
        seed, from_random = self.settings.seed, self.settings.from_random
        rng = np.random.default_rng(seed)
        if self.kind == "ram":
            require(self.device is None, "--device is for bit-clusters alone")
            require_room(docs, tokenizer, options.get("effort") == "max")
            text = Text.of(docs, tokenizer)
            plan = choose_plan(options.get("effort", "default"), self.wiring, text)
            return RamProblem(text, plan, rng, from_random)
        bits = self.kind == "bit-clusters"
        model = BitClusters if bits else TokenClusters
        wiring = model.wiring_for(docs, tokenizer, seed, self.wiring, **options)
        problem = BitClustersProblem if bits else TokenClustersProblem
        return problem(docs, tokenizer, wiring, rng if from_random else None, self.device)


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
