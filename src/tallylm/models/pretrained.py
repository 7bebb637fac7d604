"""`hf:NAME`: a Hugging Face causal language model behind the common interface."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from tallylm.arrays import Array
from tallylm.errors import ModelFileError, OptionError, require
from tallylm.interface import Stored
from tallylm.models.neural.causal import CausalModel
from tallylm.models.neural.devices import choose_device
from tallylm.models.neural.hugging_face import NetworkReader, loading
from tallylm.text.framing import prompt_tokens
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.tokenizers.subwords import SubwordTokenizer

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_CONTEXT_IF_UNSTATED = 2048
_SLOT = "\ue000"  # stands for a text in a chat template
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
    own_tokenizer: Any

    @classmethod
    def open(cls, name: str) -> Self:
        """A model of the hub or a folder. No code that comes with it is run."""
        name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise ModelFileError(f"cannot load hf:{name}: there is no such folder")
        with loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            require(not config.is_encoder_decoder, "it is an encoder-decoder")
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            missing = sorted(report["missing_keys"])
            require(not missing, f"it has no weights for {', '.join(missing[:2])}")
            require(_is_causal(network), "it is not causal: later tokens change earlier scores")
            own: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            return replace(cls.around(name, network, own), device=choose_device())

    @classmethod
    def around(cls, name: str, network: Any, own: Any) -> Self:
        """From a network and its `transformers` tokenizer."""
        tokenizer = SubwordTokenizer(f"hf:{name}", "stream", own.backend_tokenizer.to_str())
        markers = [token for token in (own.bos_token_id, own.eos_token_id) if token is not None]
        require(markers, "its tokenizer has no start or end token")
        tokenizer.leads = False
        limits = (getattr(network.config.get_text_config(), key, None) for key in _CONTEXT_NAMES)
        window = next((limit for limit in limits if limit and limit > 0), _CONTEXT_IF_UNSTATED)
        return cls(tokenizer, name, network, markers[0], markers[-1], window, network.device, own)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        model = cls.open(stored.settings["name"])
        if not model.tokenizer.has_tokens_of(tokenizer):
            raise ModelFileError(f"hf:{model.name} no longer has the tokens that it was saved with")
        return model

    def stored(self) -> Stored:
        return Stored({"name": self.name})

    def borrowed(self) -> Iterator[Array]:
        return (weights.detach().float().cpu().numpy() for weights in self.network.parameters())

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

    @property
    def stop_tokens(self) -> Collection[int]:
        listed = getattr(self.network.generation_config, "eos_token_id", None)
        return {self.stop_token, *(listed if isinstance(listed, list) else ())}

    @property
    def chats(self) -> bool:
        return bool(self.own_tokenizer.chat_template)

    def chat_tokens(self, prompt: str, system: str | None) -> list[int]:
        """The spelling of a special token in either text stays text."""
        own, texts = self.own_tokenizer, {"system": system, "user": prompt}
        texts = {role: text for role, text in texts.items() if text is not None}
        tokens: list[int] = []
        if any(mark in text for mark in own.get_added_vocab() for text in texts.values() if text):
            frames = self._chat(dict.fromkeys(texts, _SLOT)).split(_SLOT)
            for frame, text in zip(frames, [*texts.values(), ""], strict=False):
                tokens += own.encode(frame, add_special_tokens=False)
                tokens += prompt_tokens(self.tokenizer, text or "")
        else:
            tokens = own.encode(self._chat(texts), add_special_tokens=False)
        return tokens[tokens[:1] == [self.start_token] :]

    def chat_frame(self) -> tuple[str, str]:
        """What stands just before a user's last turn, and after it."""
        before, _, after = self._chat({"user": _SLOT}).partition(_SLOT)
        marks = (before.rfind(mark) for mark in self.own_tokenizer.get_added_vocab())
        return before[max(0, *marks) :], after

    def placed(self) -> Any:
        if self.network.device != self.device:
            with torch.inference_mode(False):
                self.network.to(self.device)
        return self.network

    def reader(self, cached: bool) -> "_Reader":
        return _Reader(self, cached)

    def _chat(self, texts: Mapping[str, str | None]) -> str:
        turns = [{"role": role, "content": text} for role, text in texts.items()]
        try:
            text = self.own_tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise OptionError(
                f"the chat template refuses this prompt ({error}); try --no-chat"
            ) from None
        return str(text)


class _Reader(NetworkReader):
    """The logits over our own tokenizer's tokens."""

    def __init__(self, model: PretrainedModel, cached: bool) -> None:
        super().__init__(model.network, cached)
        self._model = model

    def read(self, inputs: Tensor, keep: int) -> Tensor:
        model, network = self._model, self._model.placed()
        size, ends_records = len(model.tokenizer), model.tokenizer.unit == "record"
        known = min(size - ends_records, network.get_input_embeddings().weight.shape[0])
        logits = super().read(inputs.where(inputs < known, model.start_token), keep)[..., :known]
        if logits.shape[2] < size:
            low = logits.amax(2, keepdim=True) - _UNKNOWN_TO_NETWORK
            logits = pad(logits, (0, size - logits.shape[2]), value=-torch.inf)
            logits[..., known:] = low
        if ends_records:  # the network's own end of text stands for the end marker
            ends = [model.stop_token, model.tokenizer.end]
            logits[..., ends] = logits[..., ends[::-1]]
        return logits


def _is_causal(network: Any) -> bool:
    """`transformers` will load an encoder such as BERT as if it were causal."""
    with torch.no_grad():
        first = network(torch.tensor([[1, 2, 3], [1, 4, 5]])).logits[:, 0]
    return torch.allclose(first[0], first[1], rtol=1e-4, atol=1e-4)
