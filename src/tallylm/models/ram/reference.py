"""`ram` in plain Python, thousands of times slower than the kernels, which are tested against it.

It takes a fitted model's tree, fields, matches and weights, and counts the training text itself.
It leaves out vectors, and `once` and `max` in a table.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tallylm._base.arrays import Array
from tallylm.models.ram.features import HORIZON, ContextFeatures
from tallylm.models.ram.mixer import Mixer
from tallylm.models.ram.network import Network
from tallylm.models.ram.wiring import Wiring, parse_taps

Successors = list[tuple[int, float, float]]
"""What a neuron has seen in a context: each leaf, with its two tallies."""


def log_probs(
    network: Network, wiring: Wiring, train: ContextFeatures, text: ContextFeatures
) -> Iterator[float]:
    """Of each token of `text`. Both texts are single documents."""
    neurons = [_table(wiring, table, train, text) for table in range(len(wiring.counted))]
    for _, lengths, tokens in text.matches:
        pairs = zip(tokens, lengths, strict=True)
        neurons.append([[(network.tree.leaves[t], n, 1)] if t >= 0 else [] for t, n in pairs])
    neurons += [_cache(*cache, text) for cache in wiring.recent if network.recency]
    nodes = network.tree.nodes
    for position, leaf in enumerate(text.leaves):
        seen, total = [neuron[position] for neuron in neurons], 0.0
        for low, middle, high, depth in nodes[(nodes[:, 0] <= leaf) & (leaf < nodes[:, 2])]:
            left, right = _tallies(seen, low, middle), _tallies(seen, middle, high)
            sizes = _log(high - low), 5 * network.recency, _log(min(position, 4096) + 1)
            facts = np.append(0.15 * depth, 0.2 * np.array(sizes))
            logit = _mix(
                network.mixer, left, right, np.log((high - middle) / (middle - low)), facts
            )
            total -= np.logaddexp(0, -logit if leaf >= middle else logit)
        yield total


def _contexts(neuron: str, text: ContextFeatures) -> list[tuple[int, ...] | None]:
    """What a neuron reads before each token, or `None` if that starts before the text."""
    taps, fields = parse_taps(neuron), text.fields.tolist()
    return [
        tuple(fields[tap.field][i - tap.distance] >> tap.dropped for tap in taps)
        if all(tap.distance <= i for tap in taps)
        else None
        for i in range(len(text.tokens))
    ]


def _table(
    wiring: Wiring, table: int, train: ContextFeatures, text: ContextFeatures
) -> list[Successors]:
    rows: dict[object, Counter[int]] = defaultdict(Counter)
    order, seen = wiring.continuation(table), set()
    for i, context in enumerate(_contexts(wiring.counted[table], train)):
        # A continuation count takes a token only once after each longer context.
        occasion = context, *train.tokens[i - order : i + 1]
        if context is not None and not (0 < order <= i and occasion in seen):
            rows[context][train.leaves[i]] += 1
            seen.add(occasion)
    least, found = (
        wiring.count_limits(table)[0],
        map(rows.get, _contexts(wiring.counted[table], text)),
    )
    return [
        [(leaf, count, 1) for leaf, count in row.items()] if row and row.total() >= least else []
        for row in found
    ]


def _cache(
    neuron: str, recall: int, slow: float, fast: float, text: ContextFeatures
) -> list[Successors]:
    contexts, lists = _contexts(neuron, text), []
    for i, context in enumerate(contexts):
        ago = [d for d in range(1, min(i, HORIZON) + 1) if contexts[i - d] == context is not None]
        lists.append(
            [(text.leaves[i - d], slow / (slow + d), 2 * fast / (fast + d)) for d in ago[:recall]]
        )
    return lists


def _tallies(neurons: list[Successors], low: int, high: int) -> Array:
    """`[neurons, 2]`: the sums over the leaves `low:high`."""
    inside = ([tallies for leaf, *tallies in each if low <= leaf < high] for each in neurons)
    return np.array([np.reshape(each, (-1, 2)).sum(axis=0) for each in inside])


def _mix(mixer: Mixer, left: Array, right: Array, prior: float, facts: Array) -> float:
    """The log odds of the right branch."""
    if not (left + right).any():
        return prior
    odds = _log(right + 0.3) - _log(left + 0.3)
    flip = -1 if odds[:, 0].sum() < 0 else 1
    taken = np.column_stack([np.ones(len(odds), bool), np.arange(len(odds)) >= mixer.single])
    terms = np.zeros(mixer.signed)
    terms[: mixer.tallies + 2] = [*(flip * odds[taken]), flip * prior, 1]
    evidence = 0.4 * _log(1 + left[:, 0] + right[:, 0])
    one_sided = flip * (np.sign(right[:, 0]) - np.sign(left[:, 0]))
    values = np.concatenate([terms, np.column_stack([evidence, one_sided])[taken], facts])
    for matrix in mixer.matrices():
        weights = values @ matrix[: len(values)] + matrix[-1]
        values = np.maximum(weights, 0.05 * weights)
    return float(np.clip(flip * weights @ terms, -16, 16))


def _log(x: Array | float) -> Array:
    """The natural log, with straight lines between the powers of two."""
    mantissa, exponent = np.frexp(x)
    logs: Array = (exponent + 2 * mantissa - 2) * np.log(2)
    return logs
