"""Finding copied text. A model validated on copies learns to trust long contexts blindly."""

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array, frozen, ranges
from tallylm.budget import working_bytes
from tallylm.kernels.hashing import GOLDEN, find_slot, finish, mix, new_map, slots_for
from tallylm.kernels.jit import int64, kernel
from tallylm.kernels.memory import read, write
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_LONG_BYTES = 1024
_SHORT_BYTES = (256, 64, 24)
_MOSTLY_COPIED = 0.6
_PATTERN_TOKENS = 1000
_COPY, _ORIGINAL = 1, 2


def original_places(docs: Documents, tokenizer: Tokenizer) -> Array:
    """The positions of the predicted tokens that are not later copies."""
    counted = docs.predicted()
    tokens = scratch.select(docs.tokens, counted)
    counted[counted.copy()] = ~later_copies(tokens, tokenizer.pieces.sizes, tokenizer.end)
    return scratch.select(None, counted)


def later_copies(tokens: Array, piece_sizes: Array, end: int) -> Array:
    """A mask of the copies that should not be counted. `end` is the token that ends a line.

    Long copies always go. Short ones are part of how code and logs are written, and the gate
    should learn from them. They go only where most of the text has one, since the gate would then
    see too little that is new.
    """
    token_bytes = max(piece_sizes @ scratch.histogram(tokens, len(piece_sizes)) / len(tokens), 1)
    copied = _copies(_marks(tokens, _LONG_BYTES / token_bytes))

    def others() -> Array:
        return scratch.select(tokens, ~copied)

    copied[~copied] = _surplus_lines(others(), end)
    if _is_mostly_copied(_marks(others(), _SHORT_BYTES[-1] / token_bytes)):
        for size in _SHORT_BYTES:
            marks = _marks(others(), size / token_bytes)
            if _is_mostly_copied(marks):
                copied[~copied] = _copies(marks)
    # A few words over and over are a pattern to learn, with no other text to be wrong about.
    left = len(tokens) - int(copied.sum())
    return copied & (left > min(_PATTERN_TOKENS, len(tokens) // 4))


def _surplus_lines(tokens: Array, end: int) -> Array:
    """If the typical line stands k times, mark all but one in k of each line's copies."""
    starts = np.append(0, np.flatnonzero(tokens[:-1] == end) + 1)
    lengths = np.diff(starts, append=len(tokens))
    keys = np.zeros(len(starts), np.uint64)
    _key_lines(frozen(tokens, np.int32), end, keys)
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    times = np.quantile(counts, 1 - _MOSTLY_COPIED, method="inverted_cdf", weights=lengths[first])
    surplus = np.empty(len(keys), np.bool_)
    earlier = ranges(np.zeros_like(counts), counts)
    surplus[np.argsort(keys, kind="stable")] = earlier * times >= np.repeat(counts, counts)
    return np.repeat(surplus, lengths)


@kernel
def _key_lines(tokens: Array, end: int, keys: Array) -> None:
    line = 0
    for token in tokens:
        keys[line] = mix(keys[line], np.uint64(token + 1))
        line += token == end


def _copies(marks: Array) -> Array:
    """The marks are used up."""
    marks &= _COPY
    return marks.view(np.bool_)


def _is_mostly_copied(marks: Array) -> bool:
    originals = np.count_nonzero(marks == _ORIGINAL)
    return bool(originals > _MOSTLY_COPIED * (originals + len(marks) - np.count_nonzero(marks)))


def _marks(tokens: Array, length: float) -> Array:
    """Mark spans of about this length that stand twice, as copies and as their originals."""
    span = max(4, round(length))
    sampling = min(max(span // 8, 1), 64)  # one place in so many is remembered, chosen by content
    marks, room = scratch.zeros(len(tokens), np.uint8), 5 * len(tokens) // (4 * sampling) + 1024
    passes = -(-8 * slots_for(room) // working_bytes())  # each remembers a share of those places
    tokens, seed, room = frozen(tokens, np.int32), span - 4 * (sampling - 1), room // passes
    for number in range(passes):
        lots = sampling * passes, sampling * number
        _mark_copies(tokens, span, seed, *lots, new_map(room), room, marks)
    return marks


@kernel
def _mark_copies(
    tokens: Array,
    span: int,
    seed: int,
    lots: int,
    own: int,
    first_seen: Array,
    room: int,
    marks: Array,
) -> None:
    """Find repeats of sampled spans of `seed` tokens, and extend each in both directions."""
    leaving = np.uint64(1)
    for _ in range(seed):
        leaving *= GOLDEN
    rolling = np.uint64(0)
    covered = examined = 0
    for i in range(len(tokens)):
        rolling = rolling * GOLDEN + np.uint64(read(tokens, i) + 1)
        if i >= seed:
            rolling -= leaving * np.uint64(read(tokens, i - seed) + 1)
        key = finish(rolling)
        # The choice needs bits of its own: those of the key also pick its slot, and would crowd it.
        lot = np.uint32(finish(key) >> np.uint64(48))
        if i < max(seed, examined) or lot % np.uint32(lots) != own:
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
        if stop - start >= span:
            for place in range(start, stop):
                marks[place] |= _COPY
                marks[place - gap] |= _ORIGINAL
            covered = stop
        examined = stop
