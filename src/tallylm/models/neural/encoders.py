"""Hugging Face models that read sentences: an embedder, and a judge of entailment."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers

from tallylm.arrays import Array, spans
from tallylm.errors import require
from tallylm.models.neural.devices import torch_threads
from tallylm.models.neural.hugging_face import hub_arguments, loading

_AT_ONCE, _LONGEST = 32, 256


class _Encoder:
    def __init__(self, name: str, kind: Any) -> None:
        with loading(name):
            self.network = kind.from_pretrained(**hub_arguments(name), dtype=torch.float32)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(**hub_arguments(name))
        self._tokenizer.truncation_side = "left"  # a request ends in what it asks

    def run(self, *texts: Sequence[str]) -> tuple[Any, Any]:
        longest = min(_LONGEST, self._tokenizer.model_max_length)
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
        self.name, self._encoder = f"hf:{name}", _Encoder(name, transformers.AutoModel)

    def __call__(self, texts: Sequence[str]) -> Array:
        order, parts = np.argsort(list(map(len, texts))), []
        for span in spans(len(texts), _AT_ONCE):
            output, mask = self._encoder.run([texts[place] for place in order[slice(*span)]])
            parts.append((output.last_hidden_state * mask[..., None]).sum(1).numpy())
        sums = np.concatenate(parts)[np.argsort(order)]
        vectors: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


class EntailmentChecker:
    def __init__(self, name: str) -> None:
        self._encoder = _Encoder(name, transformers.AutoModelForSequenceClassification)
        labels = {own.lower(): n for n, own in self._encoder.network.config.id2label.items()}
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
