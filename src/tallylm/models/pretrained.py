"""`hf:NAME`: a Hugging Face causal language model behind the common interface."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from tallylm.errors import ModelFileError, require
from tallylm.interface import Stored
from tallylm.models.neural.causal import CausalModel
from tallylm.models.neural.devices import choose_device
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.tokenizers.subwords import SubwordTokenizer

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_CONTEXT_IF_UNSTATED = 2048
_UNKNOWN_TO_NETWORK = 30.0  # nats below the likeliest token


@dataclass(frozen=True, eq=False)
class PretrainedModel(CausalModel):
    tokenizer: Tokenizer
    name: str
    network: Any
    start_token: int
    stop_token: int
    window: int
    device: torch.device

    @classmethod
    def open(cls, name: str) -> Self:
        """A model of the hub or a folder. No code that comes with it is run."""
        name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise ModelFileError(f"cannot load hf:{name}: there is no such folder")
        with _loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            require(not config.is_encoder_decoder, "it is an encoder-decoder")
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            missing = sorted(report["missing_keys"])
            require(not missing, f"it has no weights for {', '.join(missing[:2])}")
            require(_is_causal(network), "it is not causal: later tokens change earlier scores")
            own: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            tokenizer = SubwordTokenizer(f"hf:{name}", "stream", own.backend_tokenizer.to_str())
            markers = [token for token in (own.bos_token_id, own.eos_token_id) if token is not None]
            require(markers, "its tokenizer has no start or end token")
        tokenizer.leads = False
        limits = (getattr(network.config.get_text_config(), key, None) for key in _CONTEXT_NAMES)
        window = next((limit for limit in limits if limit and limit > 0), _CONTEXT_IF_UNSTATED)
        return cls(tokenizer, name, network, markers[0], markers[-1], window, choose_device())

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        model = cls.open(stored.settings["name"])
        if not model.tokenizer.has_tokens_of(tokenizer):
            raise ModelFileError(f"hf:{model.name} no longer has the tokens that it was saved with")
        return model

    def stored(self) -> Stored:
        return Stored({"name": self.name})

    def over(self, tokenizer: Tokenizer) -> Self:
        return replace(self, tokenizer=tokenizer)

    @property
    def options(self) -> Mapping[str, Any]:
        return {"device": str(self.device)}

    def with_options(self, **options: Any) -> Self:
        return replace(
            self, device=choose_device(options["device"]) if "device" in options else self.device
        )

    def describe(self) -> Mapping[str, Any]:
        return {
            "name": self.name,
            "architecture": self.network.config.model_type,
            "parameters": self.network.num_parameters(),
            "context": self.window,
        }

    def reader(self, cached: bool) -> "_Reader":
        return _Reader(self, cached)


class _Reader:
    def __init__(self, model: PretrainedModel, cached: bool) -> None:
        self._model, self._cached = model, cached
        self._parameters = inspect.signature(model.network.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._parameters), "")
        self._cache: Any = None
        self._inputs: Tensor | None = None

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        model, network = self._model, self._model.network
        if network.device != model.device:
            with torch.inference_mode(False):
                network.to(model.device)
        size, ends_records = len(model.tokenizer), model.tokenizer.unit == "record"
        known = min(size - ends_records, network.get_input_embeddings().weight.shape[0])
        inputs = inputs.where(inputs < known, model.start_token)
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
        output = network(inputs, **options)
        self._cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -keep:, :known]
        if logits.shape[2] < size:
            low = logits.amax(2, keepdim=True) - _UNKNOWN_TO_NETWORK
            logits = pad(logits, (0, size - logits.shape[2]), value=-torch.inf)
            logits[..., known:] = low
        if ends_records:  # the network's own end of text stands for the end marker
            ends = [model.stop_token, model.tokenizer.end]
            logits[..., ends] = logits[..., ends[::-1]]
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
def _loading(name: str) -> Iterator[None]:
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


def _is_causal(network: Any) -> bool:
    """`transformers` will load an encoder such as BERT as if it were causal."""
    with torch.no_grad():
        first = network(torch.tensor([[1, 2, 3], [1, 4, 5]])).logits[:, 0]
    return torch.allclose(first[0], first[1], rtol=1e-4, atol=1e-4)
