"""Token codes: a binary tree over the vocabulary, with similar tokens close together."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array, frozen, offsets_of, ranges
from tallylm.models.ram.similarity import sparse_product

CODE_BITS = 32
_HOSTS = 2048
_REFINEMENTS = 5
_LIGHTEST_SIDE = 0.15
_UNSEEN_MASS = 0.02


class Tree(NamedTuple):
    """Nodes are in preorder, and node `n` splits the leaves `low:high` at `middle`.

    Its left child is node `n + 1` and its right child node `n + middle - low`, unless that side
    is a single leaf.
    """

    nodes: Array  # (low, middle, high, depth) for each node
    masses: Array  # the training tokens under each node
    tokens: Array  # the token at each leaf
    leaves: Array  # the leaf of each token

    @classmethod
    def of(cls, nodes: Array, masses: Array, tokens: Array) -> "Tree":
        leaves = np.argsort(tokens)
        return cls(
            frozen(nodes, np.int32),
            frozen(masses, np.float32),
            frozen(tokens, np.int32),
            frozen(leaves, np.int32),
        )

    @classmethod
    def restore(cls, arrays: Mapping[str, Array], size: int) -> "Tree":
        """Take a stored tree, once it is sure that every walk ends at a token."""
        tree = cls.of(
            arrays["nodes"].reshape(size - 1, 4),
            arrays["masses"].reshape(size - 1),
            arrays["tokens"].reshape(size),
        )
        low, middle, high = tree.nodes[:, :3].astype(np.int64).T
        left, right = np.flatnonzero(middle - low > 1), np.flatnonzero(high - middle > 1)
        children = np.concatenate([[0], left + 1, right + (middle - low)[right]])
        if not (
            ((low < middle) & (middle < high)).all()
            and np.array_equal(np.sort(children), np.arange(size - 1))
            and np.array_equal(low[children], np.concatenate([[0], low[left], middle[right]]))
            and np.array_equal(high[children], np.concatenate([[size], middle[left], high[right]]))
            and np.array_equal(tree.tokens[tree.leaves], np.arange(size))
        ):
            raise ValueError("the token tree is not a tree")
        return tree

    def depths(self) -> Array:
        """The number of turns on each token's path."""
        low, _, high, _ = self.nodes.T
        size = len(self.tokens) + 1
        steps = np.bincount(low, minlength=size) - np.bincount(high, minlength=size)
        depths: Array = np.cumsum(steps)[self.leaves]
        return depths

    def paths(self, tokens: Array) -> tuple[Array, Array, Array]:
        """The tokens' paths end to end: whose each step is, its node, and if it turns right."""
        offsets, leaves = offsets_of(self.depths()[tokens]), self.leaves[tokens]
        nodes, turns = np.zeros(offsets[-1], np.int64), np.zeros(offsets[-1], np.bool_)
        walking, node, depth = np.arange(len(tokens)), np.zeros(len(tokens), np.int64), 0
        while len(walking):
            (low, middle), steps = self.nodes[node, :2].T, offsets[walking] + depth
            nodes[steps], turns[steps] = node, leaves[walking] >= middle
            going = steps + 1 < offsets[walking + 1]
            node = (node + np.where(turns[steps], middle - low, 1))[going]
            walking, depth = walking[going], depth + 1
        return np.repeat(np.arange(len(tokens)), np.diff(offsets)), nodes, turns

    def codes(self) -> Array:
        """Each token's first turns, from the highest bit down. A prefix names a token class."""
        _, middle, high, depth = self.nodes[self.nodes[:, 3] < CODE_BITS].astype(np.int64).T
        steps = np.zeros(len(self.tokens) + 1, np.int64)
        np.add.at(steps, middle, 1 << (CODE_BITS - 1 - depth))
        np.subtract.at(steps, high, 1 << (CODE_BITS - 1 - depth))
        codes: Array = np.cumsum(steps)[self.leaves].astype(np.uint32)
        return codes


def build_tree(vectors: Array, counts: Array, rng: np.random.Generator) -> Tree:
    """Cluster tokens by their vectors, balancing `counts`.

    Every cluster of one depth is split at once, so the work is a few array passes a level.
    """
    mass = counts + _UNSEEN_MASS
    tokens = np.arange(len(counts))

    def split(low: Array, high: Array) -> Array:
        positions = ranges(low, high - low)
        members = tokens[positions]
        order, left_sizes = _bisect(vectors[members], mass[members], high - low, rng)
        tokens[positions] = members[order]
        return left_sizes

    nodes = _split_down(len(counts), split)
    running = np.append(0, np.cumsum(mass[tokens]))
    return Tree.of(nodes, running[nodes[:, 2]] - running[nodes[:, 0]], tokens)


def find_hosts(vectors: Array, counts: Array, known: int) -> Array:
    """For each token after the `known` ones, the common known one that is most like it."""
    candidates = np.argsort(-counts[:known], kind="stable")[:_HOSTS]
    new = np.array_split(vectors[known:], 1 + (len(vectors) - known) // 1024)
    return np.concatenate(
        [candidates[(part @ vectors[candidates].T).argmax(axis=1)] for part in new]
    )


def add_leaves(tree: Tree, hosts: Array) -> tuple[Tree, Array]:
    """The tree with new tokens, each in a small subtree where its host's leaf was.

    With it comes what each node was in the old tree, or -1.
    """
    old_leaves = np.concatenate([tree.leaves, tree.leaves[hosts]])
    tokens = np.argsort(old_leaves, kind="stable")
    old_leaves = old_leaves[tokens]
    first = np.searchsorted(old_leaves, np.arange(len(tree.tokens) + 1))
    names = tree.nodes[:, 0].astype(np.int64) << 32 | tree.nodes[:, 2]
    by_name = np.argsort(names)

    def old_nodes(low: Array, high: Array) -> tuple[Array, Array]:
        """The old node over the same leaves, and whether there is one."""
        start, stop = old_leaves[low].astype(np.int64), old_leaves[high - 1] + 1
        found = np.searchsorted(names, start << 32 | stop, sorter=by_name)
        return by_name.take(found, mode="clip"), stop - start > 1

    def split(low: Array, high: Array) -> Array:
        node, is_old = old_nodes(low, high)
        # A host, as the commonest token of its subtree, goes to one side alone.
        extended = np.where(tokens[low] < len(tree.tokens), 1, (high - low) // 2)
        return np.where(is_old, first[tree.nodes[node, 1]] - low, extended)

    nodes = _split_down(len(tokens), split)
    node, is_old = old_nodes(nodes[:, 0], nodes[:, 2])
    masses = np.where(is_old, tree.masses[node], nodes[:, 2] - nodes[:, 0])
    return Tree.of(nodes, masses, tokens), np.where(is_old, node, -1)


def _split_down(leaves: int, left_sizes: Callable[[Array, Array], Array]) -> Array:
    """The nodes of a tree. `left_sizes` splits all the leaf ranges `low:high` of one depth."""
    nodes = np.empty((leaves - 1, 4), np.int64)
    node, low, high = np.array([0]), np.array([0]), np.array([leaves])
    depth = 0
    while len(node):
        middle = low + left_sizes(low, high)
        nodes[node] = np.column_stack([low, middle, high, np.full(len(node), depth)])
        node = np.concatenate([node + 1, node + middle - low])
        low, high = np.concatenate([low, middle]), np.concatenate([middle, high])
        inner = high - low > 1
        node, low, high = node[inner], low[inner], high[inner]
        depth += 1
    return nodes


def _bisect(
    vectors: Array, mass: Array, sizes: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Split each run of `sizes` by 2-means. Return the new order, and each left side's size."""
    offsets = offsets_of(sizes)
    starts = offsets[:-1]
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    weights = np.sqrt(mass).astype(np.float32)

    def total(factors: Array) -> Array:
        return sparse_product(cluster, np.arange(len(mass)), factors, vectors, len(sizes))

    def mean(factors: Array) -> Array:
        means: Array = total(factors) / np.maximum(np.add.reduceat(factors, starts), 1e-9)[:, None]
        return means

    def along(directions: Array) -> Array:
        projected: Array = np.einsum("ij,ij->i", vectors, directions[cluster])
        return projected

    vectors = vectors - mean(weights)[cluster]
    direction = rng.standard_normal((len(sizes), vectors.shape[1]), np.float32)
    for _ in range(_REFINEMENTS):  # the main axis is where 2-means starts
        direction = total(weights * along(direction))
        direction /= np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-9)
    score = along(direction)
    for _ in range(_REFINEMENTS):
        near, far = mean(weights * (score <= 0)), mean(weights * (score > 0))
        score = along(far - near) - ((far * far - near * near).sum(axis=1) / 2)[cluster]

    order = np.lexsort((score, cluster))
    running = np.cumsum(mass[order])
    before = (running - mass[order])[starts]
    share = (running - before[cluster]) / np.add.reduceat(mass, starts)[cluster]
    natural = np.add.reduceat(mass * (score <= 0), starts) / np.add.reduceat(mass, starts)
    alike = np.maximum.reduceat(score, starts) - np.minimum.reduceat(score, starts) < 1e-6
    wanted = np.where(alike, 0.5, np.clip(natural, _LIGHTEST_SIDE, 1 - _LIGHTEST_SIDE))
    centres = share - mass[order] / np.add.reduceat(mass, starts)[cluster] / 2
    left_sizes = np.add.reduceat(centres < wanted[cluster], starts, dtype=np.int64)
    return order, np.clip(left_sizes, 1, sizes - 1)
