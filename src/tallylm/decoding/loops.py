"""Keeping narrowed sampling out of loops."""

from collections import deque

import numpy as np

from tallylm.arrays import Array
from tallylm.text.tokenizers import Tokenizer

_SPAN_BYTES = 20
_CERTAIN = 0.95
_MOST_BARRED = 16
_MEMORY = 2048  # spans


class LoopGuard:
    """Where the last few words have just been written, bars what followed them then.

    A token that the model is `certain` of may still follow, so text that really is periodic goes
    on. That takes more the longer the repeat lasts.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sizes = tokenizer.printed_sizes
        self._unknown = tokenizer.unknown
        self.nothing_more = np.array([self._unknown], np.int64)
        self.forget()

    def forget(self) -> None:
        self._span: deque[int] = deque()
        self._bytes = 0
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self._remembered: deque[tuple[int, ...]] = deque()
        self._last: list[int] = []
        self._repeated = 0
        self.certain = _CERTAIN

    def after(self, token: int) -> Array:
        """Note a generated token. Return the unknown token, then those barred from coming next."""
        span, sizes = self._span, self._sizes
        if token not in self._last:
            self._last.append(token)
            del self._last[:-_MOST_BARRED]
        span.append(token)
        self._bytes += sizes[token]
        while self._bytes - sizes[span[0]] >= _SPAN_BYTES:
            self._bytes -= sizes[span.popleft()]
        key = tuple(span)
        self._last = self._followers.setdefault(key, [])
        if self._last:
            self._repeated += 1
            self.certain = max(_CERTAIN, 0.5 ** (1 / self._repeated))
            return np.array([self._unknown, *self._last], np.int64)
        self._repeated = 0
        self._remembered.append(key)
        if len(self._remembered) > _MEMORY:
            del self._followers[self._remembered.popleft()]
        return self.nothing_more
