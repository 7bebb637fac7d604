"""Bringing models to one tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tallylm.arrays import Array
from tallylm.errors import OptionError
from tallylm.interface import LanguageModel, Leaders, Peaks, Reframable, State
from tallylm.models.leaders import leaders_of, peaks_of
from tallylm.models.states import check_rewind
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_UNITS = ("record", "stream", "line")  # a later one can be brought to an earlier one


def shared_tokenizer(models: Sequence[LanguageModel]) -> Tokenizer:
    tokenizers = [model.tokenizer for model in models]
    chosen = min(tokenizers, key=lambda each: (_UNITS.index(each.unit), not each.leads))
    for model, own in zip(models, tokenizers, strict=True):
        if own.spec != chosen.spec and not own.has_tokens_of(chosen):
            cause = f"{own.spec} and {chosen.spec} differ; fit them with the same --tokens"
        elif chosen.unit == "record" != own.unit and not isinstance(model, Reframable):
            cause = "only one was fitted on records; fit them on the same kind of --docs"
        elif not own.has_tokens_of(chosen):
            cause = "their vocabularies differ; fit them with the same --vocab-from FILE"
        else:
            continue
        raise OptionError(f"the models must share a tokenizer, but {cause}")
    return chosen


def brought_to(tokenizer: Tokenizer, model: LanguageModel) -> LanguageModel:
    if model.tokenizer.unit == tokenizer.unit:
        return model
    return model.over(tokenizer) if isinstance(model, Reframable) else LineByLine(tokenizer, model)


@dataclass(frozen=True)
class LineByLine:
    """A model of lines on a stream: it starts afresh after each newline."""

    tokenizer: Tokenizer
    model: LanguageModel

    def log_probs(self, docs: Documents) -> Array:
        lines = self._lines(docs)
        logs: Array = self.model.log_probs(lines)[lines.predicted()]
        return logs

    def peaks(self, docs: Documents) -> Peaks:
        lines = self._lines(docs)
        own = lines.predicted()
        logs, highest, *rest = peaks_of(self.model, lines)
        return Peaks(logs[own], highest[own], *(a if a is None else a[own] for a in rest))

    def leaders(self, docs: Documents, count: int, floor: float) -> Leaders:
        lines = self._lines(docs)
        return Leaders(*(a[lines.predicted()] for a in leaders_of(self.model, lines, count, floor)))

    def start(self) -> "_LineState":
        return _LineState(self.model.start(), self.tokenizer.end)

    def _lines(self, docs: Documents) -> Documents:
        offsets = np.union1d(docs.offsets, np.flatnonzero(docs.tokens == self.tokenizer.end) + 1)
        tokens = np.insert(docs.tokens, offsets[:-1], self.tokenizer.end)
        return Documents(tokens, offsets + np.arange(len(offsets)), np.ones(len(offsets) - 1))


class _LineState:
    def __init__(self, state: State, newline: int) -> None:
        self._state, self._newline = state, newline
        self._lines: list[list[int]] = [[]]
        state.push(newline)

    def next_log_probs(self) -> Array:
        return self._state.next_log_probs()

    def push(self, token: int) -> None:
        if token == self._newline:
            self._state.rewind(len(self._lines[-1]))
            self._lines.append([])
        else:
            self._state.push(token)
            self._lines[-1].append(token)

    def rewind(self, count: int) -> None:
        if not 0 <= count <= len(self._lines[-1]):
            check_rewind(count, sum(map(len, self._lines)) + len(self._lines) - 1)
        self._state.rewind(len(self._lines[-1]))
        while count > len(self._lines[-1]):
            count -= len(self._lines.pop()) + 1
        del self._lines[-1][len(self._lines[-1]) - count :]
        for token in self._lines[-1]:
            self._state.push(token)
