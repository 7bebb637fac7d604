"""EntropyBeam's formula. A token's boost is its log score above one that no order has seen."""

from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import read, write
from tallylm.models.options import BeamOptions
from tallylm.tables.counts import Taps, fill_addresses, ngram
from tallylm.tables.packed import Tables, cursor_of, find_rows, symbol_at, total_at

_LOOKUPS = 256
_TABULATED = 4096


class Beam(NamedTuple):
    """The model as the kernel takes it.

    Order 0 has one row, as wide as the vocabulary, so it is worked out once. Its tokens fall into
    few distinct boosts, and a step then costs those and the other orders' rows.
    """

    taps: Taps
    tables: Tables
    symbols: int
    alpha: float
    tau: float
    min_count: float
    small_boosts: Array  # float64[_TABULATED], by count
    order_zero: int  # its table, or one past the last if there is none
    zero_sums: Array  # float64[2]: its total, and its sum of (count + alpha) * boost
    base: Array  # float64[vocabulary]: each token's boost in it
    distinct: Array  # float64[2, n]: its distinct boosts, rising, and how many symbols have each

    @classmethod
    def of(cls, options: BeamOptions, tables: Tables, tokens: int, reserved: int) -> "Beam":
        orders, alpha = options.order_tuple, float(options.alpha)
        counts, zero = np.zeros(tokens), [*orders, 0].index(0)
        if zero < len(orders):
            keys, tallies = tables.unpack(zero)
            counts[keys & np.uint64((1 << tables.shape(zero).symbol_bits) - 1)] = tallies
        base = np.log1p(counts / alpha)
        distinct = np.array(np.unique(np.sort(base)[reserved:], return_counts=True))
        sums = np.array([counts.sum(), ((counts + alpha) * base).sum()])
        taps, small = Taps.of(list(map(ngram, orders))), np.log1p(np.arange(_TABULATED) / alpha)
        numbers = tokens - reserved, alpha, float(options.tau), float(options.min_count)
        return cls(taps, tables, *numbers, small, zero, sums, base, distinct)


class BeamWorkspace(NamedTuple):
    """One thread's working memory."""

    addresses: Array  # uint64[_LOOKUPS]
    rows: Array  # int64[orders, _LOOKUPS, 2]: the first and past-the-last entry of each row
    open_rows: Array  # int64[_LOOKUPS, 2], for `find_rows`
    weights: Array  # float64[orders + 1]: of each order, then a 0
    boosts: Array  # float64[vocabulary]: of each token, from the orders above 0
    boosted: Array  # int64[vocabulary + 1]: how many tokens have one, then those tokens

    @classmethod
    def for_beam(cls, beam: Beam) -> "BeamWorkspace":
        orders, size = len(beam.tables.layout), len(beam.base)
        return cls(
            np.empty(_LOOKUPS, np.uint64),
            np.zeros((orders, _LOOKUPS, 2), np.int64),
            np.empty((_LOOKUPS, 2), np.int64),
            np.zeros(orders + 1),
            np.zeros(size),
            np.zeros(size + 1, np.int64),
        )


class Survey(NamedTuple):
    """What `survey` finds at some positions."""

    weights: Array  # float64[positions, orders]
    scores: Array  # float64[positions, 2]: the logs of the true token and of the likeliest
    pairs: Array  # int64[capacity]: row << 32 | token, for each token that is likely enough
    logs: Array  # float64[capacity]: of those tokens


@kernel
def blend(
    beam: Beam,
    field: Array,
    history: Array,
    start: int,
    work: BeamWorkspace,
    logs: Array,
    max_logs: Array,
) -> None:
    """Score the tokens from `start` on, and the likeliest at each position.

    The last position's weights and boosts are left in `work`.
    """
    for block in range(0, len(logs), _LOOKUPS):
        addresses = work.addresses[: min(_LOOKUPS, len(logs) - block)]
        for order in range(len(work.rows)):
            if order != beam.order_zero:
                fill_addresses(beam.taps, order, field, history, start + block, addresses)
                find_rows(beam.tables, order, addresses, work.rows[order], work.open_rows)
        for i in range(len(addresses)):
            _weigh_orders(beam, work, i)
            _boost_tokens(beam, work, i)
            weight = work.weights[beam.order_zero]
            normaliser, best = 0.0, weight * beam.distinct[0, -1]
            for group in range(beam.distinct.shape[1]):
                normaliser += beam.distinct[1, group] * np.exp(weight * beam.distinct[0, group])
            for token in work.boosted[1 : 1 + work.boosted[0]]:
                base = weight * beam.base[token]
                normaliser += np.exp(base + work.boosts[token]) - np.exp(base)
                best = max(best, base + work.boosts[token])
            token = field[0, start + block + i]
            score = weight * beam.base[token] + work.boosts[token]
            normaliser = np.log(normaliser)
            logs[block + i], max_logs[block + i] = score - normaliser, best - normaliser


@kernel
def survey(
    beam: Beam,
    field: Array,
    history: Array,
    positions: Array,
    work: BeamWorkspace,
    min_log: float,
    found: Survey,
) -> int:
    """Fill `found` for these positions, and return how many tokens it lists."""
    size = 0
    for i in range(len(found.weights)):
        log, max_log = found.scores[i][:1], found.scores[i][1:]
        blend(beam, field, history, positions[i], work, log, max_log)
        for order in range(len(work.rows)):
            found.weights[i, order] = work.weights[order]
        weight, target = work.weights[beam.order_zero], field[0, positions[i]]
        offset = log[0] - weight * beam.base[target] - work.boosts[target]
        if max_log[0] < min_log:
            continue
        # Mostly no token can pass on order 0 alone, and then only the boosted ones are tried.
        any_may_pass = offset + weight * beam.distinct[0, -1] >= min_log
        for n in range(len(beam.base) if any_may_pass else work.boosted[0]):
            token = n if any_may_pass else work.boosted[1 + n]
            score = offset + weight * beam.base[token] + work.boosts[token]
            if score >= min_log and size < len(found.logs):
                found.pairs[size], found.logs[size] = i << 32 | token, score
                size += 1
    return size


@inlined
def _boost_of(beam: Beam, count: int) -> float:
    boost: float = (
        read(beam.small_boosts, count)
        if 0 <= count < _TABULATED
        else np.log1p(abs(count) / beam.alpha)
    )
    return boost


@inlined
def _weigh_orders(beam: Beam, work: BeamWorkspace, lookup: int) -> None:
    orders, highest, softmax = len(work.rows), 0.0, 0.0
    for order in range(orders):
        cursor, total, weighted = cursor_of(beam.tables, order), int64(0), 0.0
        if order == beam.order_zero:
            total, weighted = int64(beam.zero_sums[0]), beam.zero_sums[1]
        for entry in range(work.rows[order, lookup, 0], work.rows[order, lookup, 1]):
            before, total = total, total_at(beam.tables.entries, cursor, entry)
            weighted += (total - before + beam.alpha) * _boost_of(beam, total - before)
        mass = total + beam.alpha * beam.symbols
        entropy = np.log(mass / beam.alpha) - weighted / mass
        reliability = 1 - np.exp(-total / beam.min_count)
        work.weights[order] = (1 - entropy / np.log(max(beam.symbols, 2))) * reliability
        highest = max(highest, work.weights[order])
    for order in range(orders):
        work.weights[order] = np.exp((work.weights[order] - highest) / beam.tau)
        softmax += work.weights[order]
    for order in range(orders):
        work.weights[order] /= softmax


@inlined
def _boost_tokens(beam: Beam, work: BeamWorkspace, lookup: int) -> None:
    entries, boosts, boosted = beam.tables.entries, work.boosts, work.boosted
    for token in boosted[1 : 1 + boosted[0]]:
        boosts[token] = 0.0
    count = 0
    for order in range(len(work.rows)):
        cursor, total = cursor_of(beam.tables, order), int64(0)
        for entry in range(work.rows[order, lookup, 0], work.rows[order, lookup, 1]):
            before, total = total, total_at(entries, cursor, entry)
            token = min(symbol_at(entries, cursor, entry), len(boosts) - 1)
            boost = work.weights[order] * _boost_of(beam, total - before)
            if boost > 0:
                if read(boosts, token) == 0:
                    count += 1
                    write(boosted, count, token)
                write(boosts, token, read(boosts, token) + boost)
    boosted[0] = count
