"""Loading and running any Hugging Face network."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import transformers
import xxhash
from torch import Tensor

from tallylm.errors import ModelFileError
from tallylm.models.neural.probe import Probe, active_probe
from tallylm.text.tokenizers.subwords import split_revision

_PROBED = "tallylm_probed"
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")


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
    return attending_by(config, _PROBED if probed else None)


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
