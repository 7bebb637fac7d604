"""Finding copied text. Copies in the tables would teach the gate to trust long contexts blindly."""

import numpy as np

from tallylm.arrays import Array
from tallylm.kernels.hashing import GOLDEN, find_slot, finish, new_map
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import read, write

SPAN_BYTES = 64
_SAMPLING = 8  # one span in so many is remembered, chosen by its content


def later_copies(tokens: Array, piece_sizes: Array) -> Array:
    """A mask of the tokens in long spans that also stand earlier in the text."""
    span = max(8, round(SPAN_BYTES / piece_sizes[tokens].mean()))
    copied = np.zeros(len(tokens), np.bool_)
    room = 2 * len(tokens) // _SAMPLING + 1024
    _mark_copies(tokens, span, max(4, span - 2 * _SAMPLING), new_map(room), room, copied)
    return copied


@kernel
def _mark_copies(
    tokens: Array, span: int, seed: int, first_seen: Array, room: int, copied: Array
) -> None:
    """Find repeats of sampled spans of `seed` tokens, and extend each in both directions."""
    leaving = np.uint64(1)
    for _ in range(seed):
        leaving *= GOLDEN
    rolling = np.uint64(0)
    covered = 0
    for i in range(len(tokens)):
        rolling = rolling * GOLDEN + np.uint64(read(tokens, i) + 1)
        if i >= seed:
            rolling -= leaving * np.uint64(read(tokens, i - seed) + 1)
        key = finish(rolling)
        if i < max(seed, covered) or (key >> np.uint64(56)) % np.uint64(_SAMPLING) != 0:
            continue
        slot = find_slot(first_seen, key)
        if read(first_seen, slot) == 0:
            if room > 0:
                write(first_seen, slot, key)
                write(first_seen, slot + 1, i)
                room -= 1
            continue
        gap = i - int64(read(first_seen, slot + 1))
        start = stop = i
        while start > max(gap, covered) and tokens[start - 1] == tokens[start - 1 - gap]:
            start -= 1
        while stop < len(tokens) and tokens[stop] == tokens[stop - gap]:
            stop += 1
        if stop - start >= span or start == covered:
            for place in range(start, stop):
                copied[place] = True
            covered = stop
