"""Loading and running any Hugging Face network."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from tallylm.errors import ModelFileError
from tallylm.models.neural.probe import Probe, active_probe

_PROBED = "tallylm_probed"


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Keep `transformers` quiet, and make its many kinds of failure one line."""
    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise ModelFileError(f"cannot load hf:{name}: {reason}") from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class NetworkReader:
    """A causal network's own logits, with its cache."""

    def __init__(self, network: Any, cached: bool) -> None:
        self._network, self._cached = network, cached
        self._parameters = inspect.signature(network.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._parameters), "")
        self._cache: Any = None
        self._inputs: Tensor | None = None

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        self._inputs = inputs if self._inputs is None else torch.cat([self._inputs, inputs], 1)
        options: dict[str, Any] = {"use_cache": self._cached} if self._cache_name else {}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = keep
        # A recurrent state, unlike keys and values, takes only one new token at a time.
        if self._cache is None or (self._cache_name == "cache_params" and inputs.shape[1] > 1):
            inputs = self._inputs
            options["attention_mask"] = torch.ones_like(inputs)  # or it warns of padding tokens
        else:
            options[self._cache_name] = self._cache
        config = self._network.config
        probed = active_probe() and config._attn_implementation == "sdpa"
        with attending_by(config, _PROBED if probed else None):
            output = self._network(inputs, **options)
        self._cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -keep:]
        return logits

    def crop(self, length: int) -> bool:
        assert self._inputs is not None
        if not getattr(self._cache, "is_croppable", False):
            return False
        try:
            self._cache.crop(length - self._inputs.shape[1])
        except RuntimeError:  # a sliding window has let the older keys go
            return False
        self._inputs = self._inputs[:, :length]
        return True


@contextmanager
def attending_by(config: Any, name: str | None) -> Iterator[None]:
    """For one pass only, since the network may be the caller's own."""
    if name is None:
        yield
        return
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def attend(
    probe: Probe | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    """The library's own SDPA, under the probe if this is the middle layer."""
    if not (probe and getattr(module, "layer_idx", None) == module.config.num_hidden_layers // 2):
        output: Tensor = _sdpa(module, query, key, value, mask, **options)[0]
        return output
    query = probe.tempered(query)
    probe.watch(query, key, options.get("scaling"), mask)
    output = _sdpa(module, query, key, value, mask, **options)[0]
    return probe.flattened(output.transpose(1, 2), value).transpose(1, 2).contiguous()


def _probed(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return attend(active_probe(), module, query, key, value, attention_mask, **options), None


_sdpa = transformers.AttentionInterface()["sdpa"]
transformers.AttentionInterface.register(_PROBED, _probed)
# Without a mask of the same name, the library passes none and the logits go wrong unnoticed.
transformers.AttentionMaskInterface.register(_PROBED, transformers.AttentionMaskInterface()["sdpa"])
