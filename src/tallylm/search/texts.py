"""A search for a language model's wiring, from its text to the options of its `fit`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tallylm.checkpoints import CHECKPOINT_SECONDS, Checkpoint, mark_of
from tallylm.errors import require
from tallylm.kernels.jit import compile_seconds
from tallylm.models.ram.counting import Text
from tallylm.models.ram.efforts import choose_plan
from tallylm.models.ram.room import require_room
from tallylm.models.weightless import BitClusters, TokenClusters
from tallylm.models.wirings import WiringSource
from tallylm.parallel import Local
from tallylm.search.engine import Outcome, Settings, Spread, run_search
from tallylm.search.ram import RamProblem
from tallylm.search.weightless import BitClustersProblem, TokenClustersProblem
from tallylm.text.documents import Documents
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
            run = mark_of((*start, tokenizer.vocabulary), docs.tokens, docs.offsets)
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
