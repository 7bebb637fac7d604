"""What both weightless models share: their wiring, fitting, storage and the two paths.

They read the last few token ids in binary. A `BitWiring` says which bits each neuron reads.
"""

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
from tallylm.interface import Evidence, ModelKind, Stored, TokenScores, TopK, WiringProblem
from tallylm.models.common import TokenState, held_out_mask, original_positions, read_wiring
from tallylm.models.options import ClustersOptions
from tallylm.ramnet.clusters import Predictions, fit_gain
from tallylm.ramnet.parts import flatten, rebuild
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

Clusters = tuple[tuple[tuple[int, ...], ...], ...]

MAX_CONTEXT = 64
MAX_NEURONS = 1 << 14
_FADING = 6.0  # a wire to the token before is so many times less likely
_CONTEXT = 4
_BLOCKS, _HELD_SHARE = 20, 0.1
_SHARD = 1 << 12
_BYTES_FOR_A_TOKEN = 100  # to fit

_Result = TypeVar("_Result")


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
        if not (
            clusters and all(isinstance(cluster, list | tuple) and cluster for cluster in clusters)
        ):
            raise ValueError("each cluster is a list of neurons")
        if sum(map(len, clusters)) > MAX_NEURONS:
            raise ValueError(f"it has more than {MAX_NEURONS:,} neurons")
        for wires in (wires for cluster in clusters for wires in cluster):
            listed = isinstance(wires, list | tuple) and len(wires) <= 64
            if not (listed and all(isinstance(wire, int) and wire in inputs for wire in wires)):
                raise ValueError(f"a neuron is a list of up to 64 inputs, each below {len(inputs)}")
        return cls(context, bits, tuple(tuple(map(tuple, cluster)) for cluster in clusters))

    @property
    def inputs(self) -> int:
        return self.context * self.token_bits

    @property
    def neurons(self) -> list[tuple[int, ...]]:
        return [wires for cluster in self.clusters for wires in cluster]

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

        clusters = tuple(tuple(map(wires, row)) for row in widths.tolist())
        return BitWiring(self.context, self.token_bits, clusters)

    def rows(self, docs: Documents, positions: Array, history: Array) -> Array:
        """The input bits for the tokens at `positions`. Before a document, every bit is 1."""
        back = np.arange(1, self.context + 1)
        ids = docs.tokens.take(positions[:, None] - back, mode="clip")
        ids[history[positions, None] < back] = -1
        data = (ids << 32 - self.token_bits).astype(">i4").view(np.uint8).reshape(-1, 4)
        return np.unpackbits(data, 1, self.token_bits).reshape(len(positions), self.inputs)


def split_positions(docs: Documents, tokenizer: Tokenizer, most: int) -> tuple[Array, Array]:
    """The positions to write, and up to `most` held out in blocks. Long copies are in neither."""
    positions = original_positions(docs, tokenizer)
    held = held_out_mask(len(positions), _BLOCKS, min(_HELD_SHARE, most / len(positions)))
    return positions[~held], positions[held]


@dataclass(frozen=True, eq=False)
class WeightlessModel(ModelKind):
    Options = ClustersOptions
    default_tokens: ClassVar[str] = "char+byte"
    searchable = True
    name: ClassVar[str]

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

    @classmethod
    @abstractmethod
    def problem_class(cls) -> Callable[..., WiringProblem]: ...

    @abstractmethod
    def write(self, docs: Documents, positions: Array) -> None: ...

    @abstractmethod
    def predictions(self, rows: Array, tokens: Array) -> Predictions: ...

    @abstractmethod
    def likely(self, rows: Array, min_prob: float) -> tuple[Array, Array, Array]:
        """The rows and tokens whose probabilities reach `min_prob`, and those probabilities."""

    @abstractmethod
    def evidence_for(self, rows: Array, tokens: Array) -> Evidence: ...

    @abstractmethod
    def distribution(self, row: Array) -> Array: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `ValueError` unless the layer, the wiring and the tokenizer fit each other."""

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int = 0, **options: Any) -> Self:
        require_memory(_BYTES_FOR_A_TOKEN * len(docs.tokens), cls.name)
        wiring = cls.wiring_for(docs, tokenizer, seed, ClustersOptions(**options))
        model = cls(tokenizer, wiring, cls.new_layer(wiring, len(tokenizer), len(docs.tokens)), 1.0)
        written, held = split_positions(docs, tokenizer, 10_000)
        model.write(docs, written)
        if len(held):
            predictions = model.predictions(
                wiring.rows(docs, held, docs.history()), docs.tokens[held]
            )
            model.write(docs, held)
            return replace(model, gain=fit_gain(predictions.log_probs))
        return model

    @classmethod
    def wiring_for(
        cls, docs: Documents, tokenizer: Tokenizer, seed: int, options: ClustersOptions
    ) -> BitWiring:
        """The wiring that the options name, or else a random one of their sizes."""
        token_bits = len(tokenizer).bit_length()
        if options.wiring is not None:
            wiring = read_wiring(options.wiring, cls.name, BitWiring.restore)
            problem = f"the wiring is for tokens of {wiring.token_bits} bits, not {token_bits}"
            require(wiring.token_bits == token_bits, problem)
            return wiring
        widths = cls.widths(len(tokenizer), len(docs.tokens), options.neurons, options.bits)
        empty = BitWiring(int(options.context or _CONTEXT), token_bits, ())
        return empty.drawn(widths, np.random.default_rng(seed))

    @classmethod
    def wiring_problem(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int,
        from_random: bool,
        device: str | None,
        **options: Any,
    ) -> WiringProblem:
        wiring = cls.wiring_for(docs, tokenizer, seed, ClustersOptions(**options))
        rng = np.random.default_rng(seed) if from_random else None
        return cls.problem_class()(docs, tokenizer, wiring, rng, device)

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
        return self.score_tokens(docs).log_probs

    def score_tokens(self, docs: Documents, top_k: TopK | None = None) -> TokenScores:
        def score(rows: Array, tokens: Array) -> TokenScores:
            predictions = self.predictions(rows, tokens)
            logs = predictions.log_probs(self.gain)
            if top_k is None:
                return TokenScores(logs, predictions.hits(self.gain))
            return TokenScores.from_candidates(logs, *self.likely(rows, top_k.min_prob), top_k.k)

        positions = top_k.positions_in(docs) if top_k else np.arange(len(docs.tokens))
        return TokenScores.join(self._map(docs, positions, score))

    def evidence(self, docs: Documents, top_k: TopK) -> Evidence:
        parts = self._map(docs, top_k.positions_in(docs), self.evidence_for)
        columns = zip(
            *((part.attribution, part.counts, part.totals) for part in parts), strict=True
        )
        attribution, counts, totals = map(np.concatenate, columns)
        return parts[0]._replace(attribution=attribution, counts=counts, totals=totals)

    def _map(
        self, docs: Documents, positions: Array, work: Callable[[Array, Array], _Result]
    ) -> list[_Result]:
        """`work` takes the input bits and the tokens of a shard of the positions."""
        history = docs.history()

        def run(span: tuple[int, int]) -> _Result:
            shard = positions[slice(*span)]
            return work(self.wiring.rows(docs, shard, history), docs.tokens[shard])

        return list(map_shards(run, list(spans(len(positions), _SHARD)) or [(0, 0)]))

    def start(self) -> TokenState:
        def predict(context: list[int]) -> Array:
            docs, last = Documents.of([[*context, 0]]), np.array([len(context)])
            return self.distribution(self.wiring.rows(docs, last, docs.history()))

        return TokenState(predict, self.wiring.context, len(self.tokenizer))
