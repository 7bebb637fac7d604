"""The vector neuron: learned vectors in place of a table, so that like contexts share evidence.

The vectors of the last few tokens and of the passage before them are summed and squashed, once a
token. Their product with a node's vector is that node's log odds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen
from tallylm._kernels.jit import inlined, int64, kernel, subroutine
from tallylm._kernels.lanes import WIDTH, lane_sum, load, splat, store, where_less
from tallylm._kernels.memory import prefetch, read, write
from tallylm.models.ram.mixer import Mixer, tally_rows
from tallylm.models.ram.tree import Tree
from tallylm.models.ram.workspace import NODES, Workspace, column_of, pattern_of

MAX_WIDTH = 512
SILENT = -1  # the row of a node that has too little text under it
_NEAR = 3  # tokens that have a vector for their very place
_PASSAGE = 96
_RUN = _NEAR + 1  # so many tokens share one sum over the passage
_MOST_ROWS = 1 << 16
_RARE = 2
_TOKEN_RATE, _DECAY, _DROPOUT = 4.0, 1e-3, 0.15
_NOISE = 1 << 16
_SURE, _HEDGED = 1000.0, 3.0  # it speaks as if it had counted so many tokens


class Vectors(NamedTuple):
    contexts: Array  # [row, place, width]; the last place stands for the passage
    nodes: Array  # [row, width]
    token_rows: Array
    node_rows: Array

    @classmethod
    def of(cls, contexts: Array, nodes: Array, token_rows: Array, node_rows: Array) -> "Vectors":
        floats, rows = (contexts, nodes), (token_rows, node_rows)
        return cls(*(frozen(a, np.float32) for a in floats), *(frozen(a, np.int32) for a in rows))

    @classmethod
    def none(cls) -> "Vectors":
        return cls.of(np.zeros((0, 0, 0)), np.zeros((0, 0)), np.zeros(0), np.zeros(0))

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], width: int, tokens: int) -> "Vectors":
        if not width:
            return cls.none()
        vectors = cls.of(
            _weights(arrays, "contexts").reshape(-1, _RUN, width),
            _weights(arrays, "nodes").reshape(-1, width),
            arrays["token_rows"].reshape(tokens),
            arrays["node_rows"].reshape(tokens - 1),
        )
        contexts, nodes, token_rows, node_rows = vectors
        known = 0 <= token_rows.min() <= token_rows.max() < len(contexts)
        if not (known and SILENT <= node_rows.min() <= node_rows.max() < len(nodes)):
            raise ValueError("a token has no vector")
        return vectors

    @classmethod
    def start(
        cls, width: int, tree: Tree, similarity: Array, counts: Array, rng: np.random.Generator
    ) -> "Vectors":
        """Tokens start as alike as they are in `similarity`, and nodes at the odds of `counts`."""
        owns = _commonest(counts[tree.tokens])
        # A rare token shares the vectors of a commoner neighbour in the tree.
        token_rows = np.maximum(np.cumsum(owns) - 1, 0)[tree.leaves]
        turn = 0.15 * rng.standard_normal((similarity.shape[1], _RUN * width), np.float32)
        contexts = (similarity[tree.tokens[owns]] @ turn).reshape(-1, _RUN, width)
        low, middle, high = np.append(0, np.cumsum(counts[tree.tokens]))[tree.nodes[:, :3].T]
        speaks = _commonest(high - low)
        nodes = np.zeros((speaks.sum(), width), np.float32)
        nodes[:, -1] = np.log((high - middle + 0.5) / (middle - low + 0.5))[speaks]
        return cls.of(contexts, nodes, token_rows, np.where(speaks, np.cumsum(speaks) - 1, SILENT))

    def arrays(self) -> dict[str, Array]:
        """Weights take a byte each, unless they come from an older file that has floats."""
        if not len(self.nodes):
            return {}
        arrays = self._asdict()
        for name in ("contexts", "nodes"):
            steps, scales = _quantised(arrays[name])
            if np.array_equal(steps * scales, arrays[name]):
                arrays |= {name: steps, f"{name}_scales": scales}
        return arrays

    def rounded(self) -> "Vectors":
        """With weights that a file can hold in a byte each."""
        weights = (np.multiply(*_quantised(each)) for each in (self.contexts, self.nodes))
        return self.of(next(weights), next(weights), self.token_rows, self.node_rows)

    def extended(self, hosts: Array, old_nodes: Array) -> "Vectors":
        """For the tree that `add_leaves` made."""
        if not len(self.nodes):
            return self
        token_rows = np.append(self.token_rows, self.token_rows[hosts])
        node_rows = np.where(old_nodes < 0, SILENT, self.node_rows[old_nodes])
        return self.of(self.contexts, self.nodes, token_rows, node_rows)

    def trained(
        self,
        tree: Tree,
        text: tuple[Array, Array],
        positions: Array,
        tokens: int,
        rate: float,
        rng: np.random.Generator,
    ) -> "Vectors":
        """Learn from about `tokens` of these positions of a text: its tokens and history."""
        if not (len(self.nodes) and len(positions)):
            return self
        copy = self._replace(contexts=self.contexts.copy(), nodes=self.nodes.copy())
        wanted = np.zeros(len(text[0]), np.bool_)
        wanted[positions] = True
        runs = np.unique(positions - text[1][positions] % _RUN)
        size = max(1, len(runs) * tokens // len(positions))
        order = np.concatenate([rng.permutation(runs) for _ in range(-(-size // len(runs)))])
        noise = ((rng.random(_NOISE + MAX_WIDTH) > _DROPOUT) / (1 - _DROPOUT)).astype(np.float32)
        scratch = np.zeros((5, self.nodes.shape[1]), np.float32)
        # In pieces, so that Ctrl-C is heard.
        for start in range(0, size, 1 << 15):
            part = order[start : min(size, start + (1 << 15))]
            rates = rate * (1 - (start + np.arange(len(part))) / size)
            _learn(copy, tree, *text, wanted, part, rates, noise, scratch)
        return self.of(*copy)


def _quantised(weights: Array) -> tuple[Array, Array]:
    """Each vector as int8 times a power of two. Rounding the product again changes nothing."""
    largest = np.abs(weights).max(axis=-1, keepdims=True, initial=0)
    scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - 7)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.rint(weights / scales).clip(-127, 127).astype(np.int8), scales


def _weights(arrays: Mapping[str, Array], name: str) -> Array:
    weights, scales = arrays[name], arrays.get(f"{name}_scales")
    return weights if scales is None else weights * scales.reshape(*weights.shape[:-1], 1)


def _commonest(counts: Array) -> Array:
    chosen = np.zeros(len(counts), np.bool_)
    chosen[np.argsort(-counts, kind="stable")[:_MOST_ROWS]] = True
    chosen &= counts >= min(_RARE, counts.max())
    return chosen


@inlined
def _vector_at(vectors: Vectors, token: int, place: int) -> int:
    return (int64(read(vectors.token_rows, token)) * _RUN + place) * int64(vectors.nodes.shape[1])


@inlined
def _passage_weight(ago: int) -> float:
    return 2.5 / (ago + 5)


@inlined
def _add_scaled(to: Array, at: int, source: Array, start: int, factor: float, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(to, at + i, load(to, at + i) + load(source, start + i) * factor)


@subroutine
def _sum_passage(vectors: Vectors, tokens: Array, stop: int, history: int, total: Array) -> None:
    for i in range(0, len(total), WIDTH):
        store(total, i, splat(0.0))
    for ago in range(min(history, _PASSAGE)):
        at = _vector_at(vectors, read(tokens, stop - 1 - ago), _NEAR)
        _add_scaled(total, 0, vectors.contexts, at, _passage_weight(ago), len(total))


@subroutine
def _squash_with_near(
    vectors: Vectors, tokens: Array, position: int, history: int, passage: Array, hidden: Array
) -> None:
    for i in range(0, len(hidden), WIDTH):
        store(hidden, i, load(passage, i))
    for ago in range(min(history, _NEAR)):
        at = _vector_at(vectors, read(tokens, position - 1 - ago), ago)
        _add_scaled(hidden, 0, vectors.contexts, at, 1.0, len(hidden))
    for i in range(0, len(hidden), WIDTH):
        value = load(hidden, i)
        store(hidden, i, value / where_less(value, 0.0, 1.0 - value, 1.0 + value))
    write(hidden, len(hidden) - 1, 1.0)


@subroutine
def embed_context(vectors: Vectors, tokens: Array, position: int, history: int, out: Array) -> None:
    """Work out the context's vector for the token at `position`."""
    since = history % _RUN
    _sum_passage(vectors, tokens, position - since, history - since, out)
    _squash_with_near(vectors, tokens, position, history, out, out)


@inlined
def _share_right(vectors: Vectors, row: int, context: Array) -> float:
    total = splat(0.0)
    for i in range(0, len(context), WIDTH):
        total += load(vectors.nodes, row * len(context) + i) * load(context, i)
    return 1.0 / (1.0 + np.exp(-lane_sum(total)))  # type: ignore[no-any-return]


@inlined
def tally_vectors(
    vectors: Vectors, neuron: int, mixer: Mixer, work: Workspace, group: int, columns: int
) -> None:
    """Fill a group's columns, from the embedding of its position."""
    rows = tally_rows(mixer, neuron)
    for lane in range(columns):
        node = read(work.patterns, pattern_of(work, group) + NODES + lane)
        row, column = int64(vectors.node_rows[node]), column_of(work, group) + lane
        left = right = 0.0
        if row != SILENT:
            right = _share_right(vectors, row, work.embedding)
            left = 1 - right
        write(work.tile, rows[0] + column, _SURE * left)
        write(work.tile, rows[1] + column, _SURE * right)
        write(work.tile, rows[2] + column, _HEDGED * left)
        write(work.tile, rows[3] + column, _HEDGED * right)


@kernel
def _learn(
    vectors: Vectors,
    tree: Tree,
    tokens: Array,
    history: Array,
    wanted: Array,
    runs: Array,
    rates: Array,
    noise: Array,
    scratch: Array,
) -> None:
    """Plain gradient descent with dropout, a run of tokens at a time."""
    passage, hidden, dropped = scratch[0], scratch[1], scratch[2]
    pull, passage_pull = scratch[3], scratch[4]
    width, contexts = len(hidden), vectors.contexts
    for run in range(len(runs)):
        start, rate = runs[run], rates[run]
        before, kept = int64(history[start]), splat(1.0 - rate * _DECAY)
        prefetch(tokens, runs[min(run + 1, len(runs) - 1)])
        _sum_passage(vectors, tokens, start, before, passage)
        for i in range(0, width, WIDTH):
            store(passage_pull, i, splat(0.0))
        for position in range(start, min(start + _RUN, len(tokens))):
            known = before + position - start
            if history[position] != known or not wanted[position]:
                continue
            _squash_with_near(vectors, tokens, position, known, passage, hidden)
            mask = (position * 977 + run * 31) % _NOISE
            for i in range(0, width, WIDTH):
                store(dropped, i, load(hidden, i) * load(noise, mask + i))
                store(pull, i, splat(0.0))
            write(dropped, width - 1, 1.0)
            leaf, node = tree.leaves[tokens[position]], int64(0)
            while vectors.node_rows[node] != SILENT:
                low, middle, high = tree.nodes[node, 0], tree.nodes[node, 1], tree.nodes[node, 2]
                row, right = int64(vectors.node_rows[node]), leaf >= middle
                error = splat(rate * (right - _share_right(vectors, row, dropped)))
                # Nodes near the root see every token, and need the least from each.
                node_error = error * min(1.0, 2.0 / np.sqrt(np.sqrt(high - low)))
                for i in range(0, width, WIDTH):
                    weights = load(vectors.nodes, row * width + i)
                    store(pull, i, load(pull, i) + weights * error)
                    store(
                        vectors.nodes,
                        row * width + i,
                        weights * kept + load(dropped, i) * node_error,
                    )
                if (high - middle if right else middle - low) == 1:
                    break
                node += middle - low if right else 1
            for i in range(0, width, WIDTH):
                value = load(hidden, i)
                slope = where_less(value, 0.0, 1.0 + value, 1.0 - value)
                step = load(pull, i) * load(noise, mask + i) * slope * slope * _TOKEN_RATE
                store(pull, i, step)
                store(passage_pull, i, load(passage_pull, i) + step)
            for ago in range(min(known, _NEAR)):
                at = _vector_at(vectors, tokens[position - 1 - ago], ago)
                for i in range(0, width, WIDTH):
                    store(contexts, at + i, load(contexts, at + i) * kept + load(pull, i))
        for ago in range(min(before, _PASSAGE)):
            at = _vector_at(vectors, tokens[start - 1 - ago], _NEAR)
            _add_scaled(contexts, at, passage_pull, 0, _passage_weight(ago), width)
