"""Models that go on learning from the text that they are scored on."""

from typing import Any, cast

import numpy as np

from tallylm.arrays import Array, offsets_of
from tallylm.errors import OptionError
from tallylm.interface import Adaptation, Adapts, LanguageModel, RanksTokens, Updatable
from tallylm.text.documents import Documents

_FEWEST_TOKENS = 256
_SHARE = 1 / 128  # of the model's text, since an update costs as much as the model is large
_CONTEXT = 1024


def adaptation_of(model: LanguageModel, tokens: int) -> Adaptation:
    """`tokens` is the size of the model's training text. The model itself never changes."""
    if isinstance(model, Adapts):
        return model.adapting()
    if not (isinstance(model, Updatable) and isinstance(model, RanksTokens)):
        raise OptionError("--adapt needs a model whose tables can learn: ram, kn or beam")
    model.check_updatable()
    return _ByUpdates(model, tokens)


class _ByUpdates:
    """Scores a stretch of text, then updates the model with it."""

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._pending: list[Documents] = []
        self._unended = np.zeros(0, np.int32)  # a line or record is learned whole
        self.every = self._due = self._stretch()

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        size, start = len(docs.tokens), 0
        logs, hits = np.zeros(size), np.zeros(size, np.bool_)
        while start < size:
            if self._due <= 0:
                self._update()
            stop = min(size, start + self._due)
            part = docs.section(start, stop, _CONTEXT)
            found = self._model.log_probs_and_hits(part)
            logs[start:stop], hits[start:stop] = (each[start - stop :] for each in found)
            self._pending.append(self._new_in(part))
            self._due -= stop - start
            start = stop
        return logs, hits

    def _new_in(self, docs: Documents) -> Documents:
        """Without the context, which was learned where it was scored. Windows are joined again."""
        tokens, tokenizer = docs.tokens[docs.predicted()], self._model.tokenizer
        if tokenizer.unit == "stream":
            return Documents(tokens, offsets_of(docs.lengths - docs.given), np.zeros(len(docs)))
        tokens = np.append(self._unended, tokens)
        ends = np.append(0, np.flatnonzero(tokens == tokenizer.end) + 1)
        self._unended = tokens[ends[-1] :]
        return Documents(tokens[: ends[-1]], ends, np.zeros(len(ends) - 1)).as_lines(tokenizer.end)

    def _update(self) -> None:
        docs, self._pending = Documents.join(self._pending), []
        if docs.predicted().any():
            self._model = cast(Updatable, self._model).updated(docs, self._model.tokenizer, seed=0)
        self._tokens += len(docs.tokens)
        self._due = self._stretch()

    def _stretch(self) -> int:
        return max(_FEWEST_TOKENS, int(_SHARE * self._tokens))
