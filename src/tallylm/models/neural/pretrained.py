"""Pretrained Hugging Face models.

`PretrainedModel` is `hf:NAME` as a language model. `SentenceEmbedder` and `EntailmentChecker` read
whole sentences, for the regulators.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from tallylm._base import progress
from tallylm._base.arrays import Array, spans
from tallylm._base.errors import ModelFileError, OptionError, require
from tallylm._runtime.devices import choose_device, torch_threads
from tallylm.interface import Stored
from tallylm.models.neural.causal import CausalModel, FirstInput
from tallylm.models.neural.hugging_face import (
    CacheUse,
    NetworkReader,
    checked_cache_use,
    context_of,
    folder_fingerprint,
    hub_arguments,
    hub_commit,
    is_causal,
    loading,
    rope_switch,
    sparse_limit,
)
from tallylm.text.framing import prompt_tokens
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.tokenizers.subwords import SubwordTokenizer

_CONTEXT_IF_UNSTATED = 2048
_SLOT = "\ue000"  # stands for a text in a chat template
_UNKNOWN_TO_NETWORK = 30.0  # nats below the likeliest token
_CHATML = ("<|im_start|>", "<|im_end|>")
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>")
_SENTENCES_AT_ONCE, _LONGEST_SENTENCE = 32, 256


@dataclass(frozen=True, eq=False)
class PretrainedModel(CausalModel):
    pretrained = True

    tokenizer: Tokenizer
    name: str
    network: Any
    start_token: int
    stop_token: int
    window: int
    device: torch.device
    hf_tokenizer: Any
    revision: str | None = None  # the hub's commit, or a folder's fingerprint

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """A model of the hub or a folder, as it was at `revision` if that is given."""
        folder = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user
        is_folder = bool(name) and folder.is_dir()
        if is_folder:
            name = str(folder.absolute())
        elif name.startswith((".", "/", "~")):
            raise ModelFileError(f"cannot load hf:{name}: there is no such folder")
        with loading(name):
            found = folder_fingerprint(folder) if is_folder else revision or hub_commit(name)
            require(
                revision in (None, found),
                "the folder has changed since this model was saved; restore it, or mix again",
            )
            source = hub_arguments(name, None if is_folder else found)
            config = transformers.AutoConfig.from_pretrained(**source)
            require(not config.is_encoder_decoder, "it is an encoder-decoder")
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                **source, dtype=torch.float32, output_loading_info=True
            )
            missing = sorted(report["missing_keys"])
            require(not missing, f"it has no weights for {', '.join(missing[:2])}")
            require(is_causal(network), "it is not causal: later tokens change earlier scores")
            model = cls.around(name, network, transformers.AutoTokenizer.from_pretrained(**source))
            return replace(model, device=choose_device(), revision=found)

    @classmethod
    def around(cls, name: str, network: Any, hf_tokenizer: Any) -> Self:
        """From a network and its `transformers` tokenizer."""
        tokenizer = SubwordTokenizer(
            f"hf:{name}", "stream", hf_tokenizer.backend_tokenizer.to_str()
        )
        tokenizer.leads = False
        normalizer = hf_tokenizer.backend_tokenizer.normalizer
        if normalizer and normalizer.normalize_str("e\u0301").endswith("\u00e9"):
            tokenizer.normalization = "nfc"  # so that the bytes which it saves are not counted
        start, stop = _document_markers(hf_tokenizer, network.config.get_text_config())
        window = context_of(network) or _CONTEXT_IF_UNSTATED
        return cls(tokenizer, name, network, start, stop, window, network.device, hf_tokenizer)

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        model = cls.open(stored.settings["name"], stored.settings.get("revision"))
        if not model.tokenizer.has_tokens_of(tokenizer):
            raise ModelFileError(f"hf:{model.name} no longer has the tokens that it was saved with")
        if "revision" not in stored.settings:
            progress.warn(
                f"This file names no revision of hf:{model.name}, so today's is used. "
                "Save or mix it again to keep that one."
            )
        return model

    def stored(self) -> Stored:
        return Stored({"name": self.name, "revision": self.revision})

    def borrowed(self) -> Iterator[Array]:
        return (weights.detach().float().cpu().numpy() for weights in self.network.parameters())

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        return replace(self, tokenizer=tokenizer)

    def runtime_options(self) -> Mapping[str, Any]:
        return {"device": str(self.device)}

    def with_options(self, **options: Any) -> Self:
        return replace(
            self, device=choose_device(options["device"]) if "device" in options else self.device
        )

    def describe(self) -> Mapping[str, Any]:
        return {
            "name": self.name,
            "revision": self.revision,
            "architecture": self.network.config.model_type,
            "parameters": self.network.num_parameters(),
            "context": self.window,
        }

    @cached_property
    def cache_use(self) -> CacheUse:
        """Checked when a cache is first wanted, out of sight of any probe."""
        return Context().run(checked_cache_use, self.placed())

    def least_read(self, lengths: Array) -> Array:
        switch, sparse = rope_switch(self.network), sparse_limit(self.network)
        least = np.where((lengths > switch) & (switch > 0), switch + 1, 0)
        return np.where((lengths > sparse) & (sparse > 0), lengths, least)

    @property
    def stop_tokens(self) -> Collection[int]:  # type: ignore[override]
        listed = getattr(self.network.generation_config, "eos_token_id", None)
        ends = listed if isinstance(listed, list | tuple) else [listed]
        return {self.stop_token, self.hf_tokenizer.eos_token_id, *ends} - {None}

    @property
    def chats(self) -> bool:  # type: ignore[override]
        return bool(self.hf_tokenizer.chat_template)

    def chat_tokens(self, prompt: str, system: str | None) -> list[int]:
        lead = [] if system is None else [("system", system)]
        return self.conversation_tokens([*lead, ("user", prompt)])

    def conversation_tokens(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        """The spelling of a special token in any text stays text."""
        hf_tokenizer, texts = self.hf_tokenizer, [text for _, text in turns]
        tokens: list[int] = []
        specials = hf_tokenizer.get_added_vocab()
        if any(special in text for special in specials for text in texts):
            frames = self._chat([(role, _SLOT) for role, _ in turns]).split(_SLOT)
            for frame, text in zip(frames, [*texts, ""], strict=False):
                tokens += hf_tokenizer.encode(frame, add_special_tokens=False)
                tokens += prompt_tokens(self.tokenizer, text)
        else:
            tokens = hf_tokenizer.encode(self._chat(turns), add_special_tokens=False)
        if not tokens or tokens[0] == self.start_token:
            return tokens[1:]
        return [FirstInput(tokens[0]), *tokens[1:]]

    def chat_frame(self) -> tuple[str, str]:
        """What stands just before a user's last turn, and after it."""
        before, _, after = self._chat([("user", _SLOT)]).partition(_SLOT)
        marks = (before.rfind(mark) for mark in self.hf_tokenizer.get_added_vocab())
        return before[max(0, *marks) :], after

    def placed(self) -> Any:
        if self.network.device != self.device:
            with torch.inference_mode(False):
                self.network.to(self.device)
        return self.network

    def reader(self, cached: bool) -> "_PretrainedReader":
        return _PretrainedReader(self, cached)

    def _chat(self, turns: Sequence[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        try:
            text = self.hf_tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise OptionError(
                f"the chat template refuses this prompt ({error}); try --no-chat"
            ) from None
        return str(text)


class _PretrainedReader(NetworkReader):
    """The logits over tallylm's tokenizer's tokens."""

    def __init__(self, model: PretrainedModel, cached: bool) -> None:
        super().__init__(model.network, model.cache_use if cached else CacheUse())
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
        if ends_records:  # the network's end of text stands for the end marker
            ends = [model.stop_token, model.tokenizer.end]
            logits[..., ends] = logits[..., ends[::-1]]
        return logits


def _document_markers(tokenizer: Any, config: Any) -> tuple[int, int]:
    """The tokens that open and end a plain document.

    A chat model may name the markers of a turn as its start and end tokens, so those come last.
    """
    special = {
        added.content: token
        for token, added in tokenizer.added_tokens_decoder.items()
        if added.special
    }
    chat = _sample_chat(tokenizer)
    of_turns = {token for text, token in special.items() if text in _CHATML or chat.count(text) > 1}

    def best(*candidates: int | None) -> int | None:
        tokens = [token for token in candidates if token is not None]
        return min(tokens, key=of_turns.__contains__, default=None)

    ends = [tokenizer.eos_token_id, *map(special.get, _DOCUMENT_ENDS), tokenizer.sep_token_id]
    configured = getattr(config, "bos_token_id", None)
    plain, marked = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    if plain and marked[1 : 1 + len(plain)] == plain:  # the tokenizer itself adds a start token
        start = marked[0]
    else:
        start = best(
            tokenizer.bos_token_id, *ends, configured if configured in special.values() else None
        )
    if start is None:
        raise OptionError("its tokenizer has no start or end token")
    stop = best(*ends)
    return start, start if stop is None else stop


def _sample_chat(tokenizer: Any) -> str:
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except Exception:  # there is no template, or it refuses these turns
        return ""


class _Encoder:
    def __init__(self, name: str, kind: Any) -> None:
        with loading(name):
            self.network = kind.from_pretrained(**hub_arguments(name), dtype=torch.float32)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(**hub_arguments(name))
        self._tokenizer.truncation_side = "left"  # a request ends in what it asks

    def run(self, *texts: Sequence[str]) -> tuple[Any, Any]:
        longest = min(_LONGEST_SENTENCE, self._tokenizer.model_max_length)
        with torch_threads(), torch.inference_mode():
            inputs = self._tokenizer(
                *map(list, texts),
                padding=True,
                truncation=True,
                max_length=longest,
                return_tensors="pt",
            )
            return self.network(**inputs), inputs["attention_mask"]


@cache
def sentence_embedder(name: str) -> "SentenceEmbedder":
    return SentenceEmbedder(name)


@cache
def entailment_checker(name: str) -> "EntailmentChecker":
    return EntailmentChecker(name)


class SentenceEmbedder:
    """The mean of the last hidden states, at unit length."""

    def __init__(self, name: str) -> None:
        self._encoder = _Encoder(name, transformers.AutoModel)

    def __call__(self, texts: Sequence[str]) -> Array:
        order, parts = np.argsort(list(map(len, texts))), []
        for span in spans(len(texts), _SENTENCES_AT_ONCE):
            output, mask = self._encoder.run([texts[position] for position in order[slice(*span)]])
            parts.append((output.last_hidden_state * mask[..., None]).sum(1).numpy())
        sums = np.concatenate(parts)[np.argsort(order)]
        vectors: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


class EntailmentChecker:
    def __init__(self, name: str) -> None:
        self._encoder = _Encoder(name, transformers.AutoModelForSequenceClassification)
        names = self._encoder.network.config.id2label
        labels = {label.lower(): column for column, label in names.items()}
        wanted = ("entailment", "contradiction")
        require(
            set(wanted) <= set(labels), f"hf:{name} is no entailment model: it lacks their labels"
        )
        self._columns = [labels[label] for label in wanted]

    def __call__(self, premises: Sequence[str], claims: Sequence[str]) -> Array:
        """For each pair, the probability of entailment less that of contradiction."""
        probs = self._encoder.run(premises, claims)[0].logits.softmax(1).numpy()[:, self._columns]
        truths: Array = probs[:, 0] - probs[:, 1]
        return truths
