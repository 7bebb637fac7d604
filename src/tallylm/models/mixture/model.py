"""The mixture behind the common interface."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from tallylm.arrays import Array, under
from tallylm.interface import (
    PEAK_FLOOR,
    Adjustable,
    Borrows,
    Describable,
    Evidence,
    LanguageModel,
    Leaders,
    ModelKind,
    Peaks,
    Stored,
    adjusted,
    find_kind,
)
from tallylm.models.leaders import best_of, leaders_of, peaks_of
from tallylm.models.mixture.gate import NO_LAST_TOKEN, Gate, log_sum
from tallylm.models.mixture.members import brought_to, shared_tokenizer
from tallylm.models.mixture.ranking import find_hits
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN, Tokenizer, restore_tokenizer

_PROPOSED = 32


@dataclass(frozen=True, eq=False)
class Mixture:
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
            own, tokenizer = cast(ModelKind, member).stored(), member.tokenizer
            facts = {"kind": kind, "tokenizer": tokenizer.spec, "unit": tokenizer.unit}
            listed.append(facts | {"settings": dict(own.settings)})
            parts[f"{number}.model"] = dict(own.arrays)
            parts[f"{number}.tokenizer"] = tokenizer.arrays()
        arrays = {f"{part}.{name}": a for part, own in parts.items() for name, a in own.items()}
        return Stored({"members": listed, "tuning": self.tuning}, arrays)

    def borrowed(self) -> Iterator[Array]:
        borrowing = (member for member in self.members if isinstance(member, Borrows))
        return (array for member in borrowing for array in member.borrowed())

    @property
    def options(self) -> Mapping[str, Any]:
        adjustable = (member for member in self.members if isinstance(member, Adjustable))
        return {name: value for member in adjustable for name, value in member.options.items()}

    def with_options(self, **options: Any) -> Self:
        return replace(self, members=[adjusted(member, **options) for member in self.members])

    def describe(self) -> Mapping[str, Any]:
        facts = {"members": list(self.kinds), **self.tuning}
        own = [member.describe() for member in self.members if isinstance(member, Describable)]
        contexts = sum(each.get("contexts", 0) for each in own)
        facts["context"] = max((each["context"] for each in own if "context" in each), default=None)
        return facts | ({"contexts": contexts} if contexts else {})

    @cached_property
    def models(self) -> list[LanguageModel]:
        return [brought_to(self.tokenizer, member) for member in self.members]

    @property
    def gate(self) -> Gate:
        return self.gates[-1 if self.options.get("recency") else 0]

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
