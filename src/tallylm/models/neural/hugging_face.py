"""Loading and running any Hugging Face network, with the logits of one plain forward pass.

`NetworkReader` reads a text in pieces through the network's key-value cache. Architectures differ
in what their caches can do, and some go wrong without an error. So `checked_cache_use` tries each
use of a cache once against a plain pass, and a use that fails is replaced by whole passes.

Architectures also name the same setting differently, so some attributes are looked up by name.
"""

import inspect
import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import xxhash
from torch import Tensor

from tallylm._base.errors import ModelFileError
from tallylm.models.neural.causal import Probe, active_probe
from tallylm.text.tokenizers.subwords import split_revision

_PROBED = "tallylm_probed"
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")
# What configurations call their longest input, and the length past which attention is sparse.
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


def hub_arguments(name: str, commit: str | None = None) -> dict[str, Any]:
    """What `from_pretrained` takes for NAME or NAME@REVISION. No code that it ships is run."""
    source, revision = split_revision(name)
    return {
        "pretrained_model_name_or_path": source,
        "revision": commit or revision,
        "trust_remote_code": False,
    }


def hub_commit(name: str) -> str:
    """The commit that NAME or NAME@REVISION stands for now."""
    source, revision = split_revision(name)
    config = transformers.utils.cached_file(source, "config.json", revision=revision)
    return Path(str(config)).parent.name  # the hub's cache has a folder for each commit


def folder_fingerprint(folder: Path) -> str:
    """A hash of a saved model's configuration and weights."""
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("transformers_version", None)
    digest = xxhash.xxh3_64(json.dumps(config, sort_keys=True).encode())
    for path in sorted(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def probing(config: Any) -> AbstractContextManager[None]:
    """Let the active probe, if there is one, see a pass."""
    probed = active_probe() and config._attn_implementation == "sdpa"
    return attending_by(config, _PROBED) if probed else nullcontext()


def attending_by(config: Any, name: str) -> AbstractContextManager[None]:
    """Use the attention function that is registered under this name."""
    return _overridden(config, "_attn_implementation", name)


@contextmanager
def _overridden(config: Any, name: str, value: object) -> Iterator[None]:
    """For one pass only, since the network may belong to the caller."""
    before = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, before)


def attend(
    probe: Probe | None,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    """The library's SDPA, under the probe if this is the middle layer."""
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


class CacheUse(NamedTuple):
    """What a network's cache may be used for."""

    steps: bool = False  # going on by one token
    chunks: bool = False  # going on by several
    crops: bool = False  # going back
    needs_positions: bool = False  # the network does not count the cached tokens itself
    reach: float = math.inf  # the most inputs with which the cache is right


class NetworkReader:
    """A causal network's logits, for a text that comes a piece at a time."""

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
        trial = _Trial(network)
        one, other = trial.plain[:, : trial.middle]
        return torch.allclose(one, other, 0, 5 * trial.tolerance)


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
    with suppress(Exception), _overridden(config, "sliding_window", _TRIAL_SLIDING_WINDOW):
        if _Trial(network).agrees(use, -1):
            return reach
    return float(min(reach, window))


class _Trial:
    """A plain pass over random tokens, to compare other ways of reading them with."""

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
        self.plain = NetworkReader(network, CacheUse()).read(self._tokens, length).float()
        rounding = max(_ROUNDING, 8 * torch.finfo(network.dtype).eps)
        self.tolerance = rounding * float(self.plain.nan_to_num(0, 0, 0).abs().max())

    def agrees(self, use: CacheUse, *cuts: int, back: int = 0) -> bool:
        """Whether reading in pieces, and going `back` after each, gives the plain logits."""
        reader, start, length = NetworkReader(self._network, use), 0, self._tokens.shape[1]
        with suppress(Exception):  # a cache that is misused may raise anything
            for stop in (*(cut % length for cut in cuts), length):
                logits = reader.read(self._tokens[:, start:stop], stop - start).float()
                if not torch.allclose(logits, self.plain[:, start:stop], 0, self.tolerance):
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
