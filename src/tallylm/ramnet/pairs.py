"""What an attention head can be wired to read of a query and a key."""

from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array, offsets_of
from tallylm.ramnet.bits import to_bits

_REACH = 8  # places further apart than this all look alike
_POSITION_FIELDS = (4, 4, 3, 3, 1)


class Pairs(NamedTuple):
    """One row for each query and each key that it may see."""

    queries: Array
    keys: Array
    bits: Array


def fields_of(query_bits: int, key_bits: int, content: bool) -> list[range]:
    """The groups of bits of a pair that are wired as one. Those that carry over best come first."""
    singles = 2 + min(query_bits, key_bits) + query_bits + key_bits if content else 0
    bounds = offsets_of([*_POSITION_FIELDS, *[1] * singles]).tolist()
    return list(map(range, bounds, bounds[1:]))


def pairs_of(queries: Array, keys: Array, allowed: Array, content: bool) -> Pairs:
    """No place is absolute: each is an offset, or a distance from either end."""
    q, k = np.nonzero(allowed)
    from_end = len(keys) - 1 - k
    numbers = [
        np.clip(k - q, -_REACH, _REACH - 1) + _REACH,
        np.clip(from_end - q, -_REACH, _REACH - 1) + _REACH,
        np.minimum(k, _REACH - 1),
        np.minimum(from_end, _REACH - 1),
        (k < q).astype(int),
    ]
    columns = list(map(to_bits, numbers, _POSITION_FIELDS))
    if content:
        shared = min(queries.shape[1], keys.shape[1])
        equal = queries[q, :shared] == keys[k, :shared]
        follows_equal = (queries[q, :shared] == keys[k - 1, :shared]).all(1) & (k > 0)
        columns += [equal.all(1), follows_equal, equal, queries[q], keys[k]]
    return Pairs(q, k, np.column_stack(columns).astype(np.uint8))
