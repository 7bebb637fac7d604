"""`gpt` and `looped` behind the common interface."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tallylm.arrays import Array
from tallylm.checkpoints import CHECKPOINT_SECONDS, Checkpoint, mark_of
from tallylm.interface import Stored
from tallylm.models.neural.causal import CausalModel
from tallylm.models.neural.devices import choose_device
from tallylm.models.transformer.cache import Cache
from tallylm.models.transformer.design import Shape
from tallylm.models.transformer.network import Network
from tallylm.models.transformer.presets import design_of
from tallylm.models.transformer.team import Team
from tallylm.models.transformer.text_batches import TextBatches
from tallylm.models.transformer.training import ExtraLoss, train
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer


class _Placed(NamedTuple):
    """The model on one device. Tokens that the text lacked have no weights of their own."""

    network: Network
    rows: Tensor  # each token's row in the network; a lacking one reads as the rarest
    lacking: Tensor
    lacking_log_prob: float
    opening: Tensor  # the logits of a token with no context, from counts

    @classmethod
    def of(cls, network: Network, counts: Array, device: torch.device) -> "_Placed":
        known = counts[counts > 0]
        rows = np.where(counts > 0, np.cumsum(counts > 0) - 1, known.argmin())
        # Good and Turing: a new token is about as likely as one that was seen once.
        novelty = ((known == 1).sum() + 1) / (known.sum() + 1)
        arrays = rows, counts == 0, np.log(known, dtype=np.float32)
        own_rows, lacking, opening = (torch.tensor(array, device=device) for array in arrays)
        placed = network if device.type == "cpu" else copy.deepcopy(network).to(device)
        each = math.log(novelty / max(1, len(counts) - len(known)))
        return cls(placed, own_rows, lacking, each, opening)


@dataclass(frozen=True, eq=False)
class TransformerModel(CausalModel):
    kind: ClassVar[str]
    default_tokens: ClassVar[str] = "bpe:1024"
    default_docs: ClassVar[str] = "file"
    repeats_across_threads: ClassVar[bool] = False

    tokenizer: Tokenizer
    network: Network
    counts: Array  # of each token in the training text
    training: Mapping[str, Any]
    loops: int
    device: torch.device
    window: int
    start_token: int = 0  # a stand-in: the network is never shown it
    placed: dict[torch.device, _Placed] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int = 0,
        preset: str = "default",
        device: str = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        extra_loss: ExtraLoss | None = None,
        **settings: Any,
    ) -> Self:
        """`settings` are fields of `Shape` and `Recipe`, such as `steps`, `seconds` and `loops`."""
        design, place = design_of(cls.kind, preset, **settings), choose_device(device)
        batches = TextBatches(docs, tokenizer, design, seed)
        recipe = design.recipe.for_data(batches.steps_in_a_pass, 2 * design.recipe.warmup)
        keeper = None
        if checkpoint:
            run = mark_of(
                (design, seed, extra_loss, tokenizer.vocabulary), docs.tokens, docs.offsets
            )
            keeper = Checkpoint(Path(checkpoint), run, checkpoint_seconds)
        network = Network.seeded(design.shape, int((batches.counts > 0).sum()), seed)
        state = train(network, recipe, batches, batches.validate, seed, place, keeper, extra_loss)
        best = state.best
        team = Team.join(place)
        training = {
            "preset": preset,
            "steps": state.step,
            "kept_step": best["step"],
            "held_out": {"cross_entropy": best["loss"]} if batches.holds_out else None,
            "trained_on": team.device.type,
            "processes": team.size,
            "curve": state.curve,
        }
        return cls._of(tokenizer, network, batches.counts, training, team.device)

    @classmethod
    def _of(
        cls,
        tokenizer: Tokenizer,
        network: Network,
        counts: Array,
        training: Mapping[str, Any],
        device: torch.device,
    ) -> Self:
        shape = network.shape
        return cls(tokenizer, network, counts, training, shape.loops, device, shape.context + 1)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        counts = stored.arrays["counts"].reshape(len(tokenizer)).astype(np.int64)
        network = Network.seeded(Shape(**stored.settings["shape"]), int((counts > 0).sum()), 0)
        network.load_arrays(stored.arrays)
        return cls._of(tokenizer, network, counts, stored.settings["training"], choose_device())

    def stored(self) -> Stored:
        settings = {"shape": asdict(self.network.shape), "training": self.training}
        return Stored(settings, self.network.arrays() | {"counts": self.counts})

    @property
    def options(self) -> Mapping[str, Any]:
        return {"device": str(self.device)} | ({"loops": self.loops} if self.network.loop else {})

    def with_options(self, **options: Any) -> Self:
        loops = options.get("loops", self.loops) if self.network.loop else 0
        self.network.shape.check_loops(loops)
        device = choose_device(options["device"]) if "device" in options else self.device
        return replace(self, loops=loops, device=device)

    def describe(self) -> Mapping[str, Any]:
        shape = self.network.shape
        sizes = {name: getattr(shape, name) for name in ("width", "layers", "heads", "context")}
        loops = {"loops": shape.loops} if self.network.loop else {}
        return {"parameters": self.network.size, **sizes, **loops, **self.training}

    def reader(self, cached: bool) -> "_Reader":
        if self.device not in self.placed:
            with torch.inference_mode(False):
                self.placed[self.device] = _Placed.of(self.network, self.counts, self.device)
        return _Reader(self.placed[self.device], self.loops, cached)


class GptModel(TransformerModel):
    kind = "gpt"


class LoopedModel(TransformerModel):
    kind = "looped"


class _Reader:
    def __init__(self, placed: _Placed, loops: int, cached: bool) -> None:
        self._placed, self._loops = placed, loops
        self._cache = Cache(loops) if cached else None
        self._started = False

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        network, rows, lacking, lacking_log_prob, opening = self._placed
        tokens = rows[inputs if self._started else inputs[:, 1:]]
        self._started = True
        count, length = tokens.shape
        parts = [opening.expand(count, 1, -1)] * (keep > length)
        if length:
            wanted = None
            if keep < length:
                wanted = torch.arange(length - keep, length, device=rows.device).expand(count, -1)
            parts.append(network(tokens, wanted, self._loops, self._cache))
        logs = torch.cat(parts, 1).log_softmax(2)
        return logs[..., rows].masked_fill_(lacking, lacking_log_prob)

    def crop(self, length: int) -> bool:
        assert self._cache
        self._cache.length = length - 1
        return True
