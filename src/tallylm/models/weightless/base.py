"""What both weightless models share: fitting, storage and the two paths."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm._base.errors import require
from tallylm._io import store
from tallylm._runtime.budget import require_memory
from tallylm._runtime.parallel import map_shards
from tallylm.interface import Evidence, Leaders, ModelKind, Stored
from tallylm.models.common import TokenState, WiringSource, best_of, original_places, read_wiring
from tallylm.ramnet.clusters import Predictions, fit_gain
from tallylm.ramnet.parts import flatten, rebuild
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

# --- What weightless models read: the last few token ids, in binary.

Clusters = tuple[tuple[tuple[int, ...], ...], ...]

MAX_CONTEXT = 64
MAX_NEURONS = 1 << 14
_FADING = 6.0  # a wire to the token before is so many times less likely


@dataclass(frozen=True)
class BitWiring:
    """Input `d * token_bits + b` is bit `b`, from the highest, of the token `d + 1` back."""

    context: int
    token_bits: int
    clusters: Clusters

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "BitWiring":
        match stored:
            case {
                "context": int(context),
                "token_bits": int(bits),
                "clusters": [*clusters],
                **rest,
            } if not rest and 1 <= context <= MAX_CONTEXT and 1 <= bits <= 24:
                inputs = range(context * bits)
            case _:
                raise ValueError(
                    f"it takes the whole numbers context (1 to {MAX_CONTEXT}) and token_bits "
                    "(1 to 24), and the list clusters"
                )
        if not (clusters and all(isinstance(own, list | tuple) and own for own in clusters)):
            raise ValueError("each cluster is a list of neurons")
        if sum(map(len, clusters)) > MAX_NEURONS:
            raise ValueError(f"it has more than {MAX_NEURONS:,} neurons")
        for wires in (wires for own in clusters for wires in own):
            listed = isinstance(wires, list | tuple) and len(wires) <= 64
            if not (listed and all(isinstance(wire, int) and wire in inputs for wire in wires)):
                raise ValueError(f"a neuron is a list of up to 64 inputs, each below {len(inputs)}")
        return cls(context, bits, tuple(tuple(map(tuple, own)) for own in clusters))

    @property
    def inputs(self) -> int:
        return self.context * self.token_bits

    @property
    def neurons(self) -> list[tuple[int, ...]]:
        return [wires for own in self.clusters for wires in own]

    @property
    def odds(self) -> Array:
        """How likely each input is to be worth a wire."""
        odds: Array = _FADING ** -np.minimum(np.arange(self.inputs) // self.token_bits, 3.0)
        return odds / odds.sum()  # type: ignore[no-any-return]

    def drawn(self, widths: Array, rng: np.random.Generator) -> "BitWiring":
        """With random neurons of these `[clusters, neurons]` widths."""

        def wires(width: int) -> tuple[int, ...]:
            chosen = rng.choice(self.inputs, min(width, self.inputs), replace=False, p=self.odds)
            return tuple(sorted(chosen.tolist()))

        clusters = tuple(tuple(map(wires, own)) for own in widths.tolist())
        return BitWiring(self.context, self.token_bits, clusters)

    def rows(self, docs: Documents, positions: Array, history: Array) -> Array:
        """The input bits for the tokens at `places`. Before a document, every bit is 1."""
        back = np.arange(1, self.context + 1)
        ids = docs.tokens.take(positions[:, None] - back, mode="clip")
        ids[history[positions, None] < back] = -1
        data = (ids << 32 - self.token_bits).astype(">i4").view(np.uint8).reshape(-1, 4)
        return np.unpackbits(data, 1, self.token_bits).reshape(len(positions), self.inputs)


# --- What both weightless models share: fitting, storage and the two paths.

_CONTEXT = 4
_BLOCKS, _HELD_SHARE = 20, 0.1
_SHARD = 1 << 12
Result = TypeVar("Result")


def split_places(docs: Documents, tokenizer: Tokenizer, most: int) -> tuple[Array, Array]:
    """The places to write, and up to `most` held out in blocks. Long copies are in neither."""
    positions = original_places(docs, tokenizer)
    share = min(_HELD_SHARE, most / len(positions))
    held = np.arange(len(positions)) * _BLOCKS / len(positions) % 1 >= 1 - share
    return positions[~held], positions[held]


@dataclass(frozen=True, eq=False)
class WeightlessModel(ModelKind):
    default_tokens: ClassVar[str] = "char+byte"
    default_docs: ClassVar[str] = "file"
    searchable = True
    name: ClassVar[str]
    bytes_for_a_token: ClassVar[int] = 100  # to fit

    tokenizer: Tokenizer
    wiring: BitWiring
    layer: Any
    gain: float

    @classmethod
    @abstractmethod
    def widths(cls, ids: int, tokens: int, neurons: int | None, bits: int | None) -> Array:
        """`[clusters, neurons]` address widths for a text of this size."""

    @classmethod
    @abstractmethod
    def new_layer(cls, wiring: BitWiring, ids: int, tokens: int) -> Any: ...

    @abstractmethod
    def write(self, docs: Documents, positions: Array) -> None: ...

    @abstractmethod
    def verdict(self, rows: Array, tokens: Array) -> Predictions: ...

    @abstractmethod
    def likely(self, rows: Array, floor: float) -> tuple[Array, Array, Array]:
        """The rows and tokens whose probabilities reach the floor, and those probabilities."""

    @abstractmethod
    def testimony(self, rows: Array, tokens: Array) -> Evidence: ...

    @abstractmethod
    def distribution(self, row: Array) -> Array: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `ValueError` unless the layer, the wiring and the tokenizer fit each other."""

    @classmethod
    def fit(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int = 0,
        wiring: WiringSource | None = None,
        context: int | None = None,
        neurons: int | None = None,
        bits: int | None = None,
    ) -> Self:
        """`neurons` is the number in each cluster, and `bits` the width of their addresses."""
        require_memory(cls.bytes_for_a_token * len(docs.tokens), cls.name)
        own = cls.wiring_for(docs, tokenizer, seed, wiring, context, neurons, bits)
        model = cls(tokenizer, own, cls.new_layer(own, len(tokenizer), len(docs.tokens)), 1.0)
        written, held = split_places(docs, tokenizer, 10_000)
        model.write(docs, written)
        if len(held):
            verdict = model.verdict(own.rows(docs, held, docs.history()), docs.tokens[held])
            model.write(docs, held)
            return replace(model, gain=fit_gain(verdict.log_probs))
        return model

    @classmethod
    def wiring_for(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        seed: int,
        wiring: WiringSource | None = None,
        context: int | None = None,
        neurons: int | None = None,
        bits: int | None = None,
    ) -> BitWiring:
        token_bits, sizes = len(tokenizer).bit_length(), (context, neurons, bits)
        if wiring is not None:
            require(sizes == (None,) * 3, "--wiring already sets context, neurons and bits")
            own = read_wiring(wiring, cls.name, BitWiring.restore)
            problem = f"the wiring is for tokens of {own.token_bits} bits, not {token_bits}"
            require(own.token_bits == token_bits, problem)
            return own
        limits = {"context": MAX_CONTEXT, "neurons": MAX_NEURONS // 24, "bits": 64}
        for size, (name, most) in zip(sizes, limits.items(), strict=True):
            valid = size is None or (isinstance(size, int) and 1 <= size <= most)
            require(valid, f"{name} must be from 1 to {most}")
        widths = cls.widths(len(tokenizer), len(docs.tokens), neurons, bits)
        empty = BitWiring(context or _CONTEXT, token_bits, ())
        return empty.drawn(widths, np.random.default_rng(seed))

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        settings = stored.settings
        wiring, gain = BitWiring.restore(settings["wiring"]), float(settings["gain"])
        model = cls(tokenizer, wiring, rebuild(settings["layer"], stored.arrays), gain)
        sizes = store.count(model.layer.inputs), len(model.layer)
        if sizes != (wiring.inputs, len(wiring.neurons)) or not 0 < gain <= 200:
            raise ValueError("the neurons do not match their wiring")
        model.check()
        return model

    def stored(self) -> Stored:
        layer, arrays = flatten(self.layer)
        return Stored({"wiring": self.wiring_settings(), "gain": self.gain, "layer": layer}, arrays)

    def wiring_settings(self) -> Mapping[str, Any]:
        return asdict(self.wiring)

    def describe(self) -> Mapping[str, Any]:
        widths = list(map(len, self.wiring.neurons))
        return {
            "context": self.wiring.context,
            "neurons": len(widths),
            "address_bits": [min(widths), max(widths)],
            "temperature": 1 / self.gain,
        }

    def log_probs(self, docs: Documents) -> Array:
        return self.log_probs_and_hits(docs)[0]

    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        logs, hits = np.empty(len(docs.tokens)), np.empty(len(docs.tokens), np.bool_)

        def score(positions: Array, rows: Array) -> None:
            verdict = self.verdict(rows, docs.tokens[positions])
            logs[positions], hits[positions] = verdict.log_probs(self.gain), verdict.hits(self.gain)

        self._map(docs, score)
        return logs, hits

    def leaders(self, docs: Documents, count: int, floor: float) -> Leaders:
        def propose(positions: Array, rows: Array) -> Leaders:
            logs = self.verdict(rows, docs.tokens[positions]).log_probs(self.gain)
            return best_of(logs, *self.likely(rows, floor), count)

        return Leaders(*map(np.concatenate, zip(*self._map(docs, propose), strict=True)))

    def evidence(self, docs: Documents) -> Evidence:
        parts = self._map(
            docs, lambda positions, rows: self.testimony(rows, docs.tokens[positions])
        )
        say, own, totals = map(np.concatenate, zip(*(part[2:5] for part in parts), strict=True))
        return parts[0]._replace(say=say, own=own, totals=totals)

    def _map(self, docs: Documents, work: Callable[[Array, Array], Result]) -> list[Result]:
        """Over shards of places, with their rows of input bits."""
        history = docs.history()
        shards = (np.arange(*span) for span in spans(len(history), _SHARD))
        return list(map_shards(lambda own: work(own, self.wiring.rows(docs, own, history)), shards))

    def start(self) -> TokenState:
        def predict(context: list[int]) -> Array:
            docs, last = Documents.of([[*context, 0]]), np.array([len(context)])
            return self.distribution(self.wiring.rows(docs, last, docs.history()))

        return TokenState(predict, self.wiring.context, len(self.tokenizer))
