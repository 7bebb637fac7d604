"""Scoring wirings for a search.

Each neuron reads some held-out text once. One part of that text teaches the blend, and the rest
scores it. The given wiring is blended once and always kept: its place in a genome only seeds
variations. A genome's other neurons are blended in after it, so each costs one stage.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tallylm._base.arrays import Array, offsets_of, ranges
from tallylm._base.errors import require
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.counting import Text
from tallylm.models.ram.folds import split_text
from tallylm.models.ram.search import Genes
from tallylm.models.ram_transformer.blend import Paths, correct, first_beliefs, learn_table
from tallylm.models.ram_transformer.fitting import Folds
from tallylm.models.ram_transformer.wiring import MAX_NEURONS, Head, Wiring
from tallylm.search.engine import TOO_LITTLE_TEXT
from tallylm.search.genomes import Genome, Score

Neuron = str | Head

_MOST_TOKENS, _MOST_HELD_OUT = 2_400_000, 240_000
_HALF_DISTANCES = (64, 1024, 65536)  # of a new head, by its slot
_STRETCH, _TEACHING, _SELECTING, _STRETCHES = 128, 5, 2, 8  # the last of every eight validates
_KEPT = 64  # readings, and beliefs
_FINAL_FIT_COST = 4  # on a text that is not sampled


class WiringSearch:
    def __init__(self, text: Text, wiring: Wiring, seed: int, from_random: bool) -> None:
        require(len(text.counted) >= 2000, TOO_LITTLE_TEXT)
        self.final_fit_cost = _FINAL_FIT_COST * max(1, len(text.counted) / _MOST_TOKENS)
        self.kept_options: Mapping[str, Any] = {}
        text, rng = text.sample(_MOST_TOKENS), np.random.default_rng(seed)
        self._wiring, self._genes = wiring, Genes(wiring.as_ram)
        self.space = self._genes.space
        self.start = self.space.random(rng) if from_random else self._genes.genome
        self._folds = Folds(text, split_text(text.counted, _MOST_HELD_OUT), rng)
        self._share_out()
        self._given = [] if from_random else self._neurons(self.start)
        self._readings, self._beliefs = lru_cache(_KEPT)(self._read), lru_cache(_KEPT)(self._blend)
        self._base = first_beliefs(self._readings(""))
        for stage, neuron in enumerate(self._given * wiring.layers):
            self._add_stage(neuron, self._base, is_new=stage < len(self._given))

    def settings_of(self, genome: Genome) -> Mapping[str, Any]:
        neurons = [*self._given, *self._added(genome)][:MAX_NEURONS]
        tables = tuple(neuron for neuron in neurons if isinstance(neuron, str))
        heads = tuple(neuron for neuron in neurons if isinstance(neuron, Head))
        return replace(self._wiring, tables=tables, heads=heads).settings()

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return list(map_shards(self._score, genomes))

    def _score(self, genome: Genome) -> Score:
        """A hit is counted only where a token gets more than half."""
        beliefs = self._beliefs(self._added(genome))
        first = len(self._teaching.right)
        tested = Paths(self._paths.offsets[self._taught :] - first, self._paths.right[first:])
        parts = np.split(tested.log_probs(beliefs[first:]), [self._selecting])
        return Score(*(float(x.mean()) for logs in parts for x in (-logs, logs > np.log(0.5))))

    def _added(self, genome: Genome) -> tuple[Neuron, ...]:
        return tuple(neuron for neuron in self._neurons(genome) if neuron not in self._given)

    def _neurons(self, genome: Genome) -> list[Neuron]:
        def neuron_in(slot: int, spelled: str | tuple[str, int, float, float]) -> Neuron:
            if isinstance(spelled, str):
                return spelled
            taps, positions, half, _ = spelled
            known = spelled in self._wiring.as_ram.recent
            return Head(taps, positions, int(half) if known else _HALF_DISTANCES[slot % 3])

        neurons = (neuron_in(*slot) for slot in self._genes.slots(genome).items())
        return [neuron for neuron in dict.fromkeys(neurons) if neuron != ""]

    def _share_out(self) -> None:
        """Order the held-out tokens by their use: teaching, selecting, validating."""
        paths = Paths.join(self._folds.paths())
        depths = np.diff(paths.offsets)
        stretch = np.arange(len(depths)) // max(1, min(_STRETCH, len(depths) // 64)) % _STRETCHES
        uses = np.digitize(stretch, [_TEACHING, _TEACHING + _SELECTING])
        tokens = np.argsort(uses, kind="stable")
        self._taught, self._selecting, _ = np.bincount(uses).tolist()
        self._turns = ranges(paths.offsets[tokens], depths[tokens])
        self._paths = offsets, right = Paths(offsets_of(depths[tokens]), paths.right[self._turns])
        self._teaching = Paths(offsets[: self._taught + 1], right[: offsets[self._taught]])

    def _read(self, neuron: Neuron) -> Array:
        readings: Array = self._folds.readings(neuron)[self._turns]
        return readings

    def _add_stage(self, neuron: Neuron, beliefs: Array, is_new: bool) -> None:
        table = learn_table(self._readings(neuron), self._teaching, beliefs, is_new)
        correct(table, self._readings(neuron), self._paths, beliefs)

    def _blend(self, added: tuple[Neuron, ...]) -> Array:
        if not added:
            return self._base
        beliefs = self._beliefs(added[:-1]).copy()
        self._add_stage(added[-1], beliefs, is_new=True)
        return beliefs
