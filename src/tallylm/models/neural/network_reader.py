"""Reading a Hugging Face network in pieces, with the logits of one plain forward pass.

Architectures differ in what their caches can do, and some go wrong without an error. So each use
of a cache is tried once against a plain pass, and a use that fails is replaced by whole passes.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tallylm.models.neural.hugging_face import probing

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "max_target_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
)
_SPARSE_NAMES = ("index_topk", "keep_window_size")
_TRIAL_LENGTH, _TRIAL_SLIDING_WINDOW = 12, 4
_ROUNDING = 2e-5  # of the largest logit, in float32


class CacheUse(NamedTuple):
    """What a network's cache may be used for."""

    steps: bool = False  # going on by one token
    chunks: bool = False  # going on by several
    crops: bool = False  # going back
    needs_positions: bool = False  # the network does not count the cached tokens itself
    reach: float = math.inf  # the most inputs with which the cache is right


class NetworkReader:
    """A causal network's own logits."""

    def __init__(self, network: Any, use: CacheUse) -> None:
        self._network, self._use, self._switch = network, use, rope_switch(network)
        self._parameters = inspect.signature(network.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._parameters), "")
        self._cache: Any = None
        self._inputs: Tensor | None = None

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        self._inputs = inputs if self._inputs is None else torch.cat([self._inputs, inputs], 1)
        stop = self._inputs.shape[1]
        start = stop - inputs.shape[1]
        options: dict[str, Any] = {"use_cache": self._use.steps} if self._cache_name else {}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = keep
        goes_on = self._use.steps if stop - start == 1 else self._use.chunks
        stale = start <= self._switch < stop or stop > self._use.reach
        if self._cache is not None and goes_on and not stale:
            options[self._cache_name] = self._cache
            if self._use.needs_positions:
                positions = torch.arange(start, stop, device=inputs.device)
                options["position_ids"] = positions.expand_as(inputs)
        else:
            inputs, self._cache = self._inputs, None
            options["attention_mask"] = torch.ones_like(inputs)  # or it warns of padding tokens
        with probing(self._network.config):
            output = self._network(inputs, **options)
        self._cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -keep:]
        return logits

    def crop(self, length: int) -> bool:
        assert self._inputs is not None
        read = self._inputs.shape[1]
        croppable = self._use.crops and getattr(self._cache, "is_croppable", False)
        if not croppable or length <= self._switch < read:
            return False
        try:
            self._cache.crop(length - read)
        except (RuntimeError, ValueError):  # a sliding window has let the older keys go
            return False
        self._inputs = self._inputs[:, :length]
        return True


def is_causal(network: Any) -> bool:
    """`transformers` will load an encoder such as BERT as if it were causal."""
    with torch.inference_mode():
        return _Trial(network).is_causal()


def checked_cache_use(network: Any) -> CacheUse:
    """The uses that agree with a plain pass over a dozen tokens."""
    if network.training:  # no two passes agree under dropout
        return CacheUse()
    with torch.inference_mode():
        trial = _Trial(network)
        for needs_positions in (False, True):
            use = CacheUse(True, True, True, needs_positions)
            if trial.agrees(use, -2, -1):
                use = use._replace(chunks=trial.agrees(use, trial.middle))
                crops = trial.agrees(use, -1, back=1)
                return use._replace(crops=crops, reach=_reach(network, use))
    return CacheUse()


def _reach(network: Any, use: CacheUse) -> float:
    """A cache may drop keys past a sliding window that a plain pass still attends to."""
    config, reach = network.config.get_text_config(), sparse_limit(network) or math.inf
    window = getattr(config, "sliding_window", None)
    if not window or window >= (context_of(network) or math.inf):
        return reach
    with suppress(Exception), _sliding_by(config, _TRIAL_SLIDING_WINDOW):
        if _Trial(network).agrees(use, -1):
            return reach
    return float(min(reach, window))


@contextmanager
def _sliding_by(config: Any, window: int) -> Iterator[None]:
    before, config.sliding_window = config.sliding_window, window
    try:
        yield
    finally:
        config.sliding_window = before


class _Trial:
    def __init__(self, network: Any) -> None:
        self._network = network
        length = min(_TRIAL_LENGTH, context_of(network) or _TRIAL_LENGTH)
        length = min(length, max(4, rope_switch(network) or length))
        size = network.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(size, (2, length), generator=torch.Generator().manual_seed(0))
        self.middle = length // 2
        if (padding := _unnumbered_token(network)) is not None:
            tokens[:, 1] = padding
        tokens[1, : self.middle] = tokens[0, : self.middle]
        self._tokens = tokens.to(network.device)
        self._plain = NetworkReader(network, CacheUse()).read(self._tokens, length).float()
        rounding = max(_ROUNDING, 8 * torch.finfo(network.dtype).eps)
        self._tolerance = rounding * float(self._plain.nan_to_num(0, 0, 0).abs().max())

    def is_causal(self) -> bool:
        one, other = self._plain[:, : self.middle]
        return torch.allclose(one, other, 0, 5 * self._tolerance)

    def agrees(self, use: CacheUse, *cuts: int, back: int = 0) -> bool:
        """Whether reading in pieces, and going `back` after each, gives the plain logits."""
        reader, start, length = NetworkReader(self._network, use), 0, self._tokens.shape[1]
        with suppress(Exception):  # a cache that is misused may raise anything
            for stop in (*(cut % length for cut in cuts), length):
                logits = reader.read(self._tokens[:, start:stop], stop - start).float()
                if not torch.allclose(logits, self._plain[:, start:stop], 0, self._tolerance):
                    return False
                start = stop
                if back and stop < length:
                    reader.read(self._tokens[:, :back], 1)
                    if not reader.crop(stop):
                        return False
            return True
        return False


def context_of(network: Any) -> int | None:
    """The most inputs that the network says it can take."""
    limits = (getattr(network.config.get_text_config(), key, None) for key in _CONTEXT_NAMES)
    limit = next((limit for limit in limits if limit and limit > 0), None)
    padding = _unnumbered_token(network)
    return limit if limit is None or padding is None else limit - padding - 1


def rope_switch(network: Any) -> int:
    """The length past which LongRoPE gives every position another rotation, or 0 for none."""
    lengths = (
        rope["original_max_position_embeddings"]
        for rope in rope_settings(network)
        if rope.get("rope_type") == "longrope"
    )
    return int(next(lengths, 0))


def sparse_limit(network: Any) -> int:
    """The length past which attention picks its best keys, or 0 for none.

    How ties among them fall depends on the length of the whole pass.
    """
    limits = (getattr(network.config.get_text_config(), name, None) for name in _SPARSE_NAMES)
    return int(next(filter(None, limits), 0))


def rope_settings(network: Any) -> Iterator[dict[str, Any]]:
    """One for the network, or one for each kind of layer. None without rotary positions."""
    if settings := getattr(network.config.get_text_config(), "rope_parameters", None):
        yield from (rope for rope in (settings, *settings.values()) if isinstance(rope, dict))


def _unnumbered_token(network: Any) -> int | None:
    """RoBERTa's family gives its padding token no position, and counts from just after its id."""
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)
