"""How the gates shape a Node's tokens: boosts, banned openings and the entropy pump."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.dry import Dry
from tallylm.decoding.generation import Reshape
from tallylm.decoding.regulators.words import Anchor, stems_of
from tallylm.decoding.sampling import Sampling
from tallylm.text.documents import Texts
from tallylm.text.tokenizers import Framed, Tokenizer

_PUMPED_TOKENS, _PUMP_POOL = 3, 200
_BARRED = 1e4  # nats; finite, so that a model with nothing else to say still has a token
_NO_REPEAT = Sampling(dry=8.0, dry_allowed=2)


def entropy_of(logs: Array) -> float:
    weights = np.exp(logs - logs.max())
    probs = weights[weights > 0] / weights.sum()
    return float(-(probs * np.log(probs)).sum())


def temperature_for(logs: Array, entropy: float, backward: bool = False) -> float:
    """By bisection. The note's five steps run `backward`, away from the entropy that it wants."""
    low, high = math.log(0.01), math.log(10)
    for _ in range(5 if backward else 20):
        middle = (low + high) / 2
        too_high = entropy_of(logs / math.exp(middle)) > entropy
        low, high = (low, middle) if too_high != backward else (middle, high)
    return math.exp((low + high) / 2)


class Spelling:
    """How a tokenizer starts words."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.by_letters = tokenizer.by_letters
        self.repeats = Dry(tokenizer, _NO_REPEAT, across_lines=True)

    def tokens_of(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            Framed(Texts.of([text]))
        ).documents.tokens.tolist()
        return tokens

    def word(self, text: str) -> list[int]:
        """As it stands after another word. Letter by letter, that is with its space."""
        tokens = self.tokens_of(" " + text)
        return [] if self._tokenizer.unknown in tokens else tokens

    def variants(self, token: int, text: str) -> set[int]:
        """The token, and its like with and without a space in front."""
        spelled = (self.tokens_of(lead + text.strip()) for lead in ("", " "))
        return {token, *(tokens[0] for tokens in spelled if len(tokens) == 1)}


@dataclass
class Steering:
    """For one Node."""

    spelling: Spelling
    boost: float = 0.0
    anchors: Sequence[Anchor] = ()
    banned: set[int] = field(default_factory=set)
    pump: Callable[[float, int], float] | None = None  # H*, from the entropy and the vocabulary
    backward: bool = False
    bars_repeats: bool = False
    temperatures: Array | None = None
    entropy: float | None = None  # what the pump last reached
    _spelled: dict[Anchor, list[int]] = field(default_factory=dict)

    @property
    def shapes_tokens(self) -> bool:
        return bool(self.boost and self.anchors) or bool(self.banned or self.pump)

    def for_token(
        self, text: str, since_opening: int, history: Sequence[int]
    ) -> tuple[Reshape | None, bool]:
        """What shapes the token after `text`, and whether to draw from just what that gives."""
        changes: dict[int, float] = {}
        if self.boost and self.anchors:
            stems = stems_of(text)
            self.anchors = [anchor for anchor in self.anchors if not anchor.stands_in(stems)]
            boosted = (self._next_of(anchor, history) for anchor in self.anchors)
            changes = {token: self.boost for token in boosted if token is not None}
        if self.bars_repeats:
            tokens, nats = self.spelling.repeats.penalties(history)
            changes |= dict(zip(tokens.tolist(), (-nats).tolist(), strict=True))
        if not since_opening:
            changes |= dict.fromkeys(self.banned, -_BARRED)
        in_first_word = len(text.split()) <= 1 and not (since_opening and text[-1].isspace())
        opening = in_first_word if self.spelling.by_letters else since_opening < _PUMPED_TOKENS
        pumped = self.pump is not None and opening

        def reshape(logs: Array) -> Array:
            logs = logs.copy()
            logs[list(changes)] += list(changes.values())
            return self._pumped(logs) if pumped else logs

        return reshape if changes or pumped else None, pumped

    def _next_of(self, anchor: Anchor, history: Sequence[int]) -> int | None:
        if anchor not in self._spelled:
            self._spelled[anchor] = self.spelling.word(anchor.text)
        tokens = self._spelled[anchor]
        if not self.spelling.by_letters:
            return tokens[0] if tokens else None
        begun = (size for size in range(len(tokens) - 1, 0, -1) if history[-size:] == tokens[:size])
        return next((tokens[size] for size in begun), None)

    def _pumped(self, logs: Array) -> Array:
        assert self.pump
        wanted = self.pump(entropy_of(logs), len(logs))
        pool = np.argpartition(-logs, min(_PUMP_POOL, len(logs)) - 1)[:_PUMP_POOL]
        own = logs[pool] / temperature_for(logs[pool], wanted, self.backward)
        self.entropy, shaped = entropy_of(own), np.full(len(logs), -np.inf)
        shaped[pool] = own
        return shaped
