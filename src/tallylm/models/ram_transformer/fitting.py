"""Fitting: count the text, then learn the blend from held-out parts of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, frozen, ranges
from tallylm._runtime import scratch
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.counting import TableCounter, Text
from tallylm.models.ram.efforts import Plan, token_kind
from tallylm.models.ram.features import read_features
from tallylm.models.ram.fitting import fold_sample, initialise
from tallylm.models.ram.folds import FoldSplit, split_text
from tallylm.models.ram.memory import within_budget
from tallylm.models.ram.similarity import Similarity
from tallylm.models.ram.tree import Tree
from tallylm.models.ram_transformer.blend import CELLS, Paths, correct, first_beliefs, learn_table
from tallylm.models.ram_transformer.forward import Layers, Reader
from tallylm.models.ram_transformer.wiring import Head, Wiring
from tallylm.tables.counts import Counts
from tallylm.tables.packed import Tables
from tallylm.tables.packing import pack
from tallylm.text.documents import Documents

_ALIKE_WORDS = Similarity(neighbours=(1, -1, 2, -2), passages=0.5, spelling=0.7)


class Fitted(NamedTuple):
    traits: Array  # what the derived columns need to know of each token
    tree: Tree
    tables: Tables
    blend: Array  # int8[stages, CELLS]

    def layers(self, wiring: Wiring, heads: bool = True) -> Layers:
        """Without heads, the blend ends before the first of them."""
        sizes = np.reshape([head[1:] for head in wiring.heads] * heads, (-1, 2))
        stages = wiring.stages if heads or not wiring.heads else wiring.stages[: len(wiring.tables)]
        return Layers(
            wiring.as_ram.taps,
            self.tables,
            frozen(sizes, np.int64),
            self.tree,
            frozen(self.tree.depths(), np.int64),
            frozen(stages, np.int64),
            self.blend[: len(stages)],
        )


class Folds:
    """Held-out parts of a text, each to be read with tables that have not counted it."""

    def __init__(self, text: Text, split: FoldSplit, rng: np.random.Generator) -> None:
        similarity = Similarity() if token_kind(text) == "letters" else _ALIKE_WORDS
        initial = initialise(text, Plan(Wiring((), ()).as_ram), similarity, split, rng)
        self._traits, self._tree, shape = initial.traits, initial.tree, initial.shape
        folds = list(map(np.concatenate, split.folds))
        self.counter = TableCounter(text, self._traits, self._tree, [*folds, split.rest], shape)
        self._empty = Tables.join([pack(Counts.allocate(0), shape)])
        self.parts: list[tuple[Documents, Array]] = []
        for blocks, fold in zip(split.folds, folds, strict=True):
            sample = fold_sample(text, blocks, len(fold), rng)
            runs = np.concatenate([sample.mixed(), sample.test])
            self.parts.append((sample.docs, np.unique(ranges(runs[:, 0], runs[:, 1] - runs[:, 0]))))

    def fitted(self, tables: Tables, blend: Sequence[Array] = ()) -> Fitted:
        blend_array = frozen(np.reshape(blend, (-1, CELLS)), np.int8)
        return Fitted(self._traits, self._tree, tables, blend_array)

    def reader(self, fold: int, wiring: Wiring, tables: Tables) -> Reader:
        docs, positions = self.parts[fold]
        features = read_features(docs, wiring.as_ram, self._traits, self._tree, True)
        return Reader(
            self.fitted(tables).layers(wiring), features, positions, docs.tokens[positions]
        )

    def paths(self) -> list[Paths]:
        return [self.reader(n, Wiring((), ()), self._empty).paths for n in range(len(self.parts))]

    def readings(self, neuron: str | Head) -> Array:
        """One neuron's, along all the `paths`."""
        if isinstance(neuron, Head):
            wiring, tables = Wiring((), (neuron,)), [self._empty] * len(self.parts)
        else:
            wiring = Wiring((neuron,), ())
            counted = self.counter.count(wiring.as_ram, None, 1)[:-1]
            tables = [Tables.join([self._empty, table]) for table in counted]
        return np.concatenate([self.reader(n, wiring, t).read(1)[0] for n, t in enumerate(tables)])


def fit_text(text: Text, wiring: Wiring, seed: int) -> Fitted:
    folds = Folds(text, split_text(text.counted), np.random.default_rng(seed))
    columns = folds.counter.columns(wiring.as_ram)
    *fold_tables, tables = within_budget(wiring.as_ram, columns, 1)[0]
    del columns

    def read(fold: int) -> tuple[Paths, list[Array]]:
        reader = folds.reader(fold, wiring, fold_tables[fold])
        neurons = range(wiring.as_ram.neurons)
        return reader.paths, [scratch.keep(reader.read(neuron)[0]) for neuron in neurons]

    count = len(fold_tables)
    parts = list(progress.track(map_shards(read, range(count)), "Reading held-out text", count))
    paths = Paths.join([paths for paths, _ in parts])

    def readings_of(neuron: int) -> Array:
        return np.concatenate([readings[neuron] for _, readings in parts])

    beliefs, blend = first_beliefs(readings_of(0)), list[Array]()
    for neuron in progress.track(wiring.stages, "Blending", len(wiring.stages)):
        readings = readings_of(neuron)
        blend.append(learn_table(readings, paths, beliefs, is_new=len(blend) < neuron))
        correct(blend[-1], readings, paths, beliefs)
    return folds.fitted(tables, blend)
