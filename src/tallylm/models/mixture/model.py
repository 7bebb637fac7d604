"""A mixture: its members on one tokenizer, its scores, and the tuning of its weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, spans, under
from tallylm._base.errors import OptionError
from tallylm.interface import (
    PEAK_FLOOR,
    Evidence,
    LanguageModel,
    Leaders,
    Peaks,
    State,
    Stored,
    find_kind,
)
from tallylm.models.common import best_of, check_rewind, leaders_of, peaks_of
from tallylm.models.mixture.gate import NO_LAST_TOKEN, Gate, find_hits, log_sum, tune, tune_fixed
from tallylm.text.documents import Documents
from tallylm.text.framing import windows
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer, restore_tokenizer

# --- Bringing models to one tokenizer.

_UNITS = ("record", "stream", "line")  # a later one can be brought to an earlier one


def shared_tokenizer(models: Sequence[LanguageModel]) -> Tokenizer:
    tokenizers = [model.tokenizer for model in models]
    chosen = min(tokenizers, key=lambda each: (_UNITS.index(each.unit), not each.leads))
    for model, own in zip(models, tokenizers, strict=True):
        if own.spec != chosen.spec and not own.has_tokens_of(chosen):
            cause = f"{own.spec} and {chosen.spec} differ; fit them with the same --tokens"
        elif chosen.unit == "record" != own.unit and model.with_tokenizer(chosen) is None:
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
    return model.with_tokenizer(tokenizer) or LineByLine(tokenizer, model)


@dataclass(frozen=True)
class LineByLine(LanguageModel):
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


# --- The mixture behind the common interface.

_PROPOSED = 32


@dataclass(frozen=True, eq=False)
class Mixture(LanguageModel):
    tokenizer: Tokenizer
    kinds: Sequence[str]
    members: Sequence[LanguageModel]
    gates: Sequence[Gate]  # for recency off, and for on if any member has it
    tuning: Mapping[str, Any]

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        listed, members = stored.settings["members"], []
        for number, member in enumerate(listed):
            arrays = under(f"{number}.tokenizer.", stored.arrays)
            own = restore_tokenizer(member["tokenizer"], member["unit"], arrays)
            saved = Stored(member["settings"], under(f"{number}.model.", stored.arrays))
            members.append(find_kind(member["kind"], may_import=False).restore(saved, own))
        gates = [
            Gate.restore(under(f"gate{number}.", stored.arrays), len(members))
            for number in range(1 + ("gate1.bias" in stored.arrays))
        ]
        kinds = [member["kind"] for member in listed]
        shared = shared_tokenizer(members).normalizing(tokenizer.normalization)
        return cls(shared, kinds, members, gates, dict(stored.settings["tuning"]))

    def stored(self) -> Stored:
        listed, parts = [], {f"gate{n}": gate._asdict() for n, gate in enumerate(self.gates)}
        for number, (kind, member) in enumerate(zip(self.kinds, self.members, strict=True)):
            own, tokenizer = member.stored(), member.tokenizer
            facts = {"kind": kind, "tokenizer": tokenizer.spec, "unit": tokenizer.unit}
            listed.append(facts | {"settings": dict(own.settings)})
            parts[f"{number}.model"] = dict(own.arrays)
            parts[f"{number}.tokenizer"] = tokenizer.arrays()
        arrays = {f"{part}.{name}": a for part, own in parts.items() for name, a in own.items()}
        return Stored({"members": listed, "tuning": self.tuning}, arrays)

    def borrowed(self) -> Iterator[Array]:
        return (array for member in self.members for array in member.borrowed())

    def runtime_options(self) -> Mapping[str, Any]:
        return {
            name: value
            for member in self.members
            for name, value in member.runtime_options().items()
        }

    @cached_property
    def reveals_text(self) -> bool:  # type: ignore[override]
        return any(member.reveals_text for member in self.members)

    def with_options(self, **options: Any) -> Self:
        return replace(self, members=[member.with_options(**options) for member in self.members])

    def describe(self) -> Mapping[str, Any]:
        facts = {"members": list(self.kinds), **self.tuning}
        own = [member.describe() for member in self.members]
        contexts = sum(each.get("contexts", 0) for each in own)
        facts["context"] = max((each["context"] for each in own if "context" in each), default=None)
        return facts | ({"contexts": contexts} if contexts else {})

    @cached_property
    def models(self) -> list[LanguageModel]:
        return [brought_to(self.tokenizer, member) for member in self.members]

    @property
    def gate(self) -> Gate:
        return self.gates[-1 if self.runtime_options().get("recency") else 0]

    def log_probs(self, docs: Documents) -> Array:
        if self.gate.is_fixed:
            logs = np.column_stack([model.log_probs(docs) for model in self.models])
            return log_sum(logs + self.gate.bias)
        return self._blend(docs, [peaks_of(model, docs) for model in self.models])[0]

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        peaks = [peaks_of(model, docs) for model in self.models]
        logs, log_weights = self._blend(docs, peaks)
        return logs, find_hits(self.models, docs, peaks, np.exp(log_weights))

    def leaders(self, docs: Documents, count: int, floor: float) -> Leaders:
        """From each member's own few, so a probability may be a little too low."""
        own = [leaders_of(model, docs, _PROPOSED, floor / 4) for model in self.models]
        peaks = [Peaks(each.log_probs, np.maximum(each.probs[:, 0], PEAK_FLOOR)) for each in own]
        logs, log_weights = self._blend(docs, peaks)
        tokens = np.hstack([each.tokens for each in own])
        probs = np.hstack(
            [each.probs * w[:, None] for each, w in zip(own, np.exp(log_weights.T), strict=True)]
        )
        listed = np.nonzero(tokens != NO_TOKEN)
        pairs, which = np.unique(listed[0] << 32 | tokens[listed], return_inverse=True)
        return best_of(
            logs, pairs >> 32, pairs & 0xFFFFFFFF, np.bincount(which, probs[listed]), count
        )

    def evidence(self, docs: Documents) -> Evidence:
        peaks = [peaks_of(model, docs) for model in self.models]
        logs, log_weights = self._blend(docs, peaks)
        own = np.column_stack([each.log_probs for each in peaks]) + log_weights
        names = [f"{number}: {kind}" for number, kind in enumerate(self.kinds, 1)]
        return Evidence(names, "share", np.exp(own - logs[:, None]))

    def start(self) -> "MixtureState":
        return MixtureState(self.models, self.gate)

    def _blend(self, docs: Documents, peaks: Sequence[Peaks]) -> tuple[Array, Array]:
        logs, highest, last = gate_inputs(docs, peaks)
        log_weights = self.gate.log_weights(highest, last)
        return log_sum(logs + log_weights), log_weights


def gate_inputs(docs: Documents, peaks: Sequence[Peaks]) -> tuple[Array, Array, Array]:
    """For each token: every model's score, every model's highest probability, the token before."""
    last = np.where(docs.history() > 0, np.roll(docs.tokens, 1), NO_LAST_TOKEN)
    logs = np.column_stack([each.log_probs for each in peaks])
    return logs, np.column_stack([each.highest for each in peaks]), last


class MixtureState:
    def __init__(self, models: Sequence[LanguageModel], gate: Gate) -> None:
        self._states, self._gate = [model.start() for model in models], gate
        self._tokens = [NO_LAST_TOKEN]

    def next_log_probs(self) -> Array:
        logs = np.array([state.next_log_probs() for state in self._states])
        highest = np.maximum(np.exp(logs.max(1)), PEAK_FLOOR)
        log_weights = self._gate.log_weights(highest[None], np.array(self._tokens[-1:]))
        return log_sum((logs + log_weights.T).T)

    def push(self, token: int) -> None:
        for state in self._states:
            state.push(token)
        self._tokens.append(token)

    def rewind(self, count: int) -> None:
        for state in self._states:
            state.rewind(count)
        del self._tokens[len(self._tokens) - count :]


# --- Choosing a mixture's weights on held-out text.

_BLOCK = 4096  # tokens, where a long text is sampled
_TOKENS_A_TICK = 8192


def sample_of(docs: Documents, window: int | None, most: int) -> Documents:
    """Evenly spaced blocks with about `most` tokens in all."""
    if window is None and len(docs.tokens) <= most:
        return docs
    blocks = Documents.join(list(windows(docs, window or min(_BLOCK, most), None)))
    count = int(np.clip(round(len(blocks) * most / len(blocks.tokens)), 1, len(blocks)))
    return blocks.take((2 * np.arange(count) + 1) * len(blocks) // (2 * count))


def tuned(mixture: Mixture, docs: Documents, fixed: bool, seed: int) -> Mixture:
    """Recency changes how far a model can be trusted, so each setting gets its own gate."""
    gates: list[Gate] = []
    peaks: dict[int, Peaks] = {}
    for recency in (False, True)[: 1 + ("recency" in mixture.runtime_options())]:
        variant = mixture.with_options(recency=recency)
        for number, (member, model) in enumerate(zip(variant.members, variant.models, strict=True)):
            if not recency or "recency" in member.runtime_options():
                peaks[number] = _read(model, docs, f"Reading with {mixture.kinds[number]}")
        inputs = gate_inputs(docs, list(peaks.values()))
        logs, highest, last = (column[docs.predicted()] for column in inputs)
        gates.append(tune_fixed(logs) if fixed else tune(logs, highest, last, seed))
    return replace(mixture, gates=gates, tuning=_report(gates[-1], logs, highest, last))


def _read(model: LanguageModel, docs: Documents, label: str) -> Peaks:
    parts = list(spans(len(docs), max(1, len(docs) * _TOKENS_A_TICK // len(docs.tokens))))
    found = [
        peaks_of(model, docs.take(np.arange(*part)))[:2]
        for part in progress.track(parts, label, len(parts))
    ]
    return Peaks(*np.concatenate(found, 1))


def _report(gate: Gate, logs: Array, highest: Array, last: Array) -> dict[str, Any]:
    log_weights = gate.log_weights(highest, last)
    return {
        "weights": np.exp(log_weights).mean(0).tolist(),
        "weighted_by": "fixed" if gate.is_fixed else "confidence",
        "tuning_tokens": len(logs),
        "tuning_cross_entropy": {
            "members": (-logs.mean(0)).tolist(),
            "fixed": float(-log_sum(tune_fixed(logs).bias + logs).mean()),
            "mixture": float(-log_sum(log_weights + logs).mean()),
        },
    }
