"""Scoring `ram` wirings.

Each neuron is counted once, and its tallies along the paths of some held-out tokens are kept. A
genome then costs one pass of a small mixer over its neurons' tallies. That mixer starts from the
one that the first wiring trained, and scores each token before it learns from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tallylm._base.arrays import Array, ranges
from tallylm._base.errors import require
from tallylm._kernels.jit import int64, kernel
from tallylm._kernels.lanes import WIDTH, load, store
from tallylm._kernels.memory import array_at, prefetch, read
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.adam import AdamState
from tallylm.models.ram.batch import Reader
from tallylm.models.ram.counting import TableCounter, Text
from tallylm.models.ram.efforts import Plan
from tallylm.models.ram.features import read_features
from tallylm.models.ram.fields import Field
from tallylm.models.ram.fitting import fold_sample, initialise
from tallylm.models.ram.folds import FoldSplit, split_text
from tallylm.models.ram.mixer import COLUMNS, FACTS, STRIDE, Mixer, logit_row
from tallylm.models.ram.network import Network
from tallylm.models.ram.paths import Walk, floored_log, score_tile
from tallylm.models.ram.text_index import NO_INDEX, TextIndex
from tallylm.models.ram.wiring import MAX_NEURONS, SETTINGS, Wiring, parse_taps
from tallylm.models.ram.workspace import OWNER, TURN
from tallylm.search.engine import TOO_LITTLE_TEXT
from tallylm.search.genomes import Genome, Neuron, Score, Space, genome_of
from tallylm.tables.counts import Counts
from tallylm.tables.packed import Tables
from tallylm.tables.packing import pack

# A wiring is a genome in which each cluster is a slot for one neuron, and a wire is a tap.
_SPARE_COUNTED, _SPARE_RECENT = 18, 12
_RECALLS = (256, 48, 16)  # by the number of taps
_FAR, _NEAR = 65536, 128


def _taps() -> dict[str, float]:
    """Each tap that a search may choose, and how likely it is to."""
    odds = {str(back): 8 / back**1.7 for back in range(1, 17)}
    odds |= {f"1-{order}": 4 / order for order in (2, 3, 4, 5, 6, 8, 11, 16, 24)}
    for bits in (1, 2, 3, 4, 6, 8, 11):
        odds |= {f"{back}:{bits}": 0.5 / back for back in range(1, 7)}
        odds |= {f"1-{order}:{bits}": 0.12 for order in (2, 3, 4, 6, 10) if order * bits <= 24}
    odds |= {field.name.lower(): 1.5 for field in Field if field > Field.CODE}
    odds |= {f"shapes:{bits}": 0.8 for bits in (4, 8, 12, 16, 24)}
    odds |= {"word": 5, "brackets:4": 1, "brackets:8": 0.5, "once": 2, "once:256": 1}
    return odds | {f"continuation:{order}": 0.7 for order in (2, 4, 6, 8)}


def _implied(tap: str, others: str) -> bool:
    """Whether the other taps already read all that this one does."""
    wires, known = parse_taps(tap), parse_taps(others)
    return bool(wires) and all(
        any(
            other.distance == each.distance
            and (
                (other.field == each.field and other.dropped <= each.dropped)
                or (other.field, each.field) == (Field.TOKEN, Field.CODE)
            )
            for other in known
        )
        for each in wires
    )


class Genes:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        recent = [taps for taps, *_ in wiring.recent]
        present = {tap: 0.2 for taps in (*wiring.counted, *recent) for tap in taps.split()}
        odds = present | _taps()
        self._taps = list(odds)
        spare = MAX_NEURONS - 1 - wiring.neurons
        self.counted = len(wiring.counted) + min(_SPARE_COUNTED, spare // 2)
        slots = self.counted + len(recent) + min(_SPARE_RECENT, spare // 2)
        sizes = [(1, 1)] + [(0, 1)] * (slots - 1)
        self.space = Space(sizes, (0, 6), (1, 3), np.array(list(odds.values())))
        filled = dict(enumerate(wiring.counted)) | dict(enumerate(recent, self.counted))
        self.genome = genome_of(
            [set(map(self._taps.index, filled[slot].split()))] if slot in filled else []
            for slot in range(slots)
        )

    def slots(self, genome: Genome) -> dict[int, str | tuple[str, int, float, float]]:
        """The neuron in each filled slot, as a wiring spells it."""
        return {
            slot: self._neuron(slot, cluster[0]) for slot, cluster in enumerate(genome) if cluster
        }

    def wiring(self, genome: Genome) -> Wiring:
        neurons = dict.fromkeys(self.slots(genome).values())
        counted = tuple(each for each in neurons if isinstance(each, str))
        recent = tuple(each for each in neurons if not isinstance(each, str))
        return replace(self._wiring, counted=counted, recent=recent)

    def _neuron(self, slot: int, wires: Neuron) -> str | tuple[str, int, float, float]:
        taps, known = [self._taps[wire] for wire in wires], self._wiring.recent
        for tap in list(taps):
            if _implied(tap, " ".join(other for other in taps if other != tap)):
                taps.remove(tap)
        if slot < self.counted:
            return " ".join(sorted(taps))
        if slot - self.counted < len(known) and (wires,) == self.genome[slot]:
            return known[slot - self.counted]
        taps = sorted(tap for tap in taps if not tap.startswith(SETTINGS))
        return " ".join(taps), _RECALLS[min(len(taps), 2)], _FAR, _NEAR


# For scoring a wiring:
_MOST_TOKENS = 2_400_000
_MOST_HELD_OUT, _HELD_SHARE = 300_000, 0.3
_TILES = 3_500
_HIDDEN = (32,)
_FIRST_RATE, _RATE = 0.0015, 0.0007
_FIRST_PASSES = 3
_LESSONS = 1_500_000  # for the last fit: more neurons need a longer-trained mixer
_WARM_UP = 0.15
_FINAL_FIT_COST = {"fast": 2, "default": 4, "max": 30}  # on a text that is not sampled
_KEPT_NEURONS = 128
_STRETCH = 128
_UNCOUNTED = "1024 1024"  # a recency neuron needs a table beside it; this one stays empty


class RamProblem:
    def __init__(
        self,
        text: Text,
        plan: Plan,
        rng: np.random.Generator,
        from_random: bool = False,
        effort: str = "default",
    ) -> None:
        require(len(text.counted) >= 2000, TOO_LITTLE_TEXT)
        self.final_fit_cost = _FINAL_FIT_COST[effort] * max(1, len(text.counted) / _MOST_TOKENS)
        self.kept_options: Mapping[str, Any] = {"effort": effort}
        text = text.sample(_MOST_TOKENS)
        self._genes = Genes(plan.wiring)
        self.space = self._genes.space
        self.start = self.space.random(rng) if from_random else self._genes.genome
        folds, rest = split_text(
            text.counted, min(_MOST_HELD_OUT, int(_HELD_SHARE * len(text.counted)))
        )
        blocks = sorted((block for fold in folds for block in fold), key=lambda block: block[0])
        plain = plan._replace(wiring=replace(plan.wiring, vectors=0))
        self._initial = initialise(text, plain, plan.trees[0], FoldSplit([blocks], rest), rng)
        self._held = np.concatenate(blocks)
        traits, tree, shape = self._initial.traits, self._initial.tree, self._initial.shape
        self._counter = TableCounter(text, traits, tree, [rest], shape)
        # A search leaves these as they are.
        self._matches, self._kinds = plan.wiring.matches, plan.wiring.tallies
        self._index = TextIndex.build(text.docs.tokens[rest], self._matches, len(traits))
        sample = fold_sample(text, blocks, len(self._held), rng)
        self._docs = sample.docs
        self._runs, first_runs = self._divided(sample.mixed())
        self._tallies = lru_cache(_KEPT_NEURONS + 2 * len(self.start))(self._trace)
        self._lay_out_paths()
        self._first, self._first_slots = self._first_mixer(first_runs, rng)

    def settings_of(self, genome: Genome) -> Mapping[str, Any]:
        wiring = self._genes.wiring(genome)
        return asdict(replace(wiring, lessons=max(wiring.lessons, _LESSONS)))

    def score(self, genomes: Sequence[Genome]) -> list[Score]:
        return list(map_shards(self._score, genomes))

    def _score(self, genome: Genome) -> Score:
        slots = self._genes.slots(genome)
        fixed = range(self._first_tables, self._first_tables + len(self._matches))
        tables = sum(isinstance(each, str) for each in slots.values())
        known = list(map(self._first_slots.get, slots))
        traced = list(map_shards(self._tallies, slots.values()))
        single = (tables + len(fixed)) * (self._kinds == 1)
        mixer = self._first.rewired([*known[:tables], *fixed, *known[tables:]], single)
        tallies = [self._facts, *traced[:tables], *self._match_tallies, *traced[tables:]]
        rows = [mixer.fact_rows(), *map(mixer.rows_of, range(mixer.neurons))]
        # Each source row goes to one row of the tile.
        sources = [row.ctypes.data for each in tallies for row in each]
        probs, hits = np.ones((2, self._owners + 1))
        walk = Walk.learning(AdamState.for_mixer(mixer), _RATE, 4)
        feed = np.array([sources, np.concatenate(rows)], np.int64)
        _learn(mixer, mixer.new_tile(), feed, self._columns, walk, probs, hits)
        logs, hits = floored_log(probs[:-1]), hits[:-1]
        parts = self._scored & self._selects, self._scored & ~self._selects
        return Score(*(float(each[part].mean()) for part in parts for each in (-logs, hits)))

    def _reader(self, wiring: Wiring, mixer: Mixer) -> Reader:
        _, traits, tree, vectors, _, _, shape, _ = self._initial
        index = self._index if wiring.matches else NO_INDEX

        def count(table: int) -> Tables:
            if wiring.counted == (_UNCOUNTED,):
                return pack(Counts.allocate(0), shape)
            return self._counter.count(wiring, None, table)[0]

        tables = Tables.join(list(map_shards(count, range(len(wiring.counted)))))
        network = Network(wiring.taps, tables, vectors, index, wiring.recall, tree, mixer)
        return Reader(network, read_features(self._docs, wiring, traits, tree, True, index=index))

    def _divided(self, runs: Array) -> tuple[Array, Array]:
        """The runs that genomes are scored on, and the others."""
        tree = self._initial.tree
        steps = np.append(0, np.cumsum(tree.depths()[self._docs.tokens]))
        enough = int((np.cumsum(steps[runs[:, 1]] - steps[runs[:, 0]]) < _TILES * COLUMNS).sum())
        scored, others = np.split(runs, [min(enough, len(runs) * 2 // 3)])
        return scored, others

    def _lay_out_paths(self) -> None:
        """Which token each column belongs to, which way it turns, and what else the mixer reads."""
        positions = ranges(self._runs[:, 0], self._runs[:, 1] - self._runs[:, 0])
        owners, _, turns = self._initial.tree.paths(self._docs.tokens[positions])
        tiles = len(owners) // COLUMNS
        self._owners = int(owners[tiles * COLUMNS - 1])  # the last token may be cut short
        self._columns = np.zeros((tiles, TURN + 1, STRIDE), np.int32)
        self._columns[:, OWNER, :COLUMNS] = owners[: tiles * COLUMNS].reshape(tiles, COLUMNS)
        self._columns[:, TURN, :COLUMNS] = 2 * turns[: tiles * COLUMNS].reshape(tiles, COLUMNS) - 1
        self._scored = np.arange(self._owners) >= _WARM_UP * self._owners
        within = positions[: self._owners] % (len(self._docs.tokens) // 2)  # the text stands twice
        self._selects = within // max(1, min(_STRETCH, self._owners // 64)) % 3 > 0
        mixer, record = self._record(Wiring((_UNCOUNTED,), (), (), matches=self._matches))
        self._match_tallies = [_rows_of(record, mixer.rows_of(n)) for n in range(1, mixer.neurons)]
        self._facts = _rows_of(record, mixer.fact_rows())

    def _trace(self, neuron: str | tuple[str, int, float, float]) -> Array:
        wiring = (
            Wiring((neuron,), (), ())
            if isinstance(neuron, str)
            else Wiring((_UNCOUNTED,), (neuron,), ())
        )
        mixer, record = self._record(wiring)
        return _rows_of(record, mixer.rows_of(mixer.neurons - 1))

    def _record(self, wiring: Wiring) -> tuple[Mixer, Array]:
        wiring = replace(wiring, tallies=self._kinds)
        mixer = wiring.mixer(True)
        rows = mixer.signed + mixer.tallies + FACTS
        record = np.empty((len(self._columns), 1, rows, COLUMNS), np.float32)
        probs = np.ones(len(self._docs.tokens))
        self._reader(wiring, mixer).walk(self._runs, probs, Walk.plain(record=record))
        return mixer, record

    def _first_mixer(self, runs: Array, rng: np.random.Generator) -> tuple[Mixer, dict[int, int]]:
        """The mixer of the first wiring, and which of its neurons stands in each slot."""
        slots = self._genes.slots(self.start)
        counted = tuple(each for each in slots.values() if isinstance(each, str))
        recent = tuple(each for each in slots.values() if not isinstance(each, str))
        wiring, self._first_tables = (
            Wiring(counted, recent, _HIDDEN, matches=self._matches, tallies=self._kinds),
            len(counted),
        )
        mixer = wiring.mixer(True).initialised(rng)
        reader = self._reader(wiring, mixer)
        adam = AdamState.for_mixer(mixer, reader.sample_inputs(runs))
        for number, part in enumerate(np.array_split(np.tile(runs, (_FIRST_PASSES, 1)), 8)):
            walk = Walk.learning(adam, _FIRST_RATE * (1 - number / 10))
            reader.walk(part, np.ones(len(self._docs.tokens)), walk)
        return mixer, dict(
            zip(slots, [*range(len(counted)), *range(wiring.lasting, wiring.neurons)], strict=True)
        )


def _rows_of(record: Array, rows: list[int]) -> Array:
    return np.array([record[:, 0, row] for row in rows])


@kernel
def _learn(
    mixer: Mixer, tile: Array, feed: Array, columns: Array, walk: Walk, probs: Array, hits: Array
) -> None:
    """`feed` has the address of each row of tallies, and the row of the tile that it fills.

    A token stays a hit while every turn of its path is the likelier one.
    """
    for number in range(len(columns)):
        for i in range(feed.shape[1]):
            source = array_at(feed[0, i], len(columns) * COLUMNS, np.float32)
            for column in range(0, COLUMNS, WIDTH):
                store(tile, feed[1, i] * STRIDE + column, load(source, number * COLUMNS + column))
                prefetch(source, (number + 1) * COLUMNS + column)
        score_tile(mixer, tile, columns[number], int64(COLUMNS), probs, walk, number)
        for column in range(COLUMNS):
            hits[columns[number, OWNER, column]] *= abs(read(tile, logit_row(tile) + column)) < 0.5
