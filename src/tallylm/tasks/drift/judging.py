"""Measures that the gates do not optimise, and paired intervals."""

import re
import string
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.regulators.embedders import Embedder
from tallylm.decoding.regulators.words import grams, words_of
from tallylm.tasks.drift.methods import Output
from tallylm.tasks.drift.prompts import Prompt

Figures = dict[str, Array]
"""Each measure, for each prompt."""

_LOOPING = 0.2
_SENTENCE_END = re.compile(r"(?<=[.!?])[\"”)]?\s+|\n+")


class Judge:
    """A sentence is off topic if a second embedder puts it nearer one of the prompt's rivals."""

    def __init__(self, embedder: Embedder, prefix: str) -> None:
        self._embedder, self._prefix = embedder, prefix
        self._vectors: dict[str, Array] = {}

    def figures(self, prompts: Sequence[Prompt], outputs: Sequence[Output]) -> Figures:
        sentences = [_sentences(output.text) for output in outputs]
        texts = {text for own in sentences for text in own}
        texts |= {text for prompt in prompts for text in (prompt.text, *prompt.rivals)}
        if new := sorted(texts - self._vectors.keys()):
            vectors = self._embedder([self._prefix + text for text in new])
            self._vectors.update(zip(new, vectors, strict=True))
        rows = list(map(self._row, prompts, outputs, sentences))
        return {name: np.array([row[name] for row in rows], float) for name in rows[0]}

    def _row(self, prompt: Prompt, output: Output, sentences: list[str]) -> dict[str, float]:
        topics = np.array([self._vectors[text] for text in (prompt.text, *prompt.rivals)])
        strays = [(topics @ self._vectors[text]).argmax() > 0 for text in sentences]
        own, data = list(grams(words_of(output.text))), output.text.encode()
        compression = len(data) / len(zlib.compress(data))
        loops = 1 - len(set(own)) / len(own) > _LOOPING if own else compression > 2
        asked = set(grams(words_of(prompt.text)))
        return {
            "clean": bool(sentences) and not loops and not any(strays),
            "loops": loops,
            "off_topic": float(np.mean(strays or [0])),
            "copied": sum(gram in asked for gram in own) / max(1, len(own)),
            "compression": compression,
            "tokens": output.tokens,
            "passes": output.generated,
        }


def _sentences(text: str) -> list[str]:
    parts = (" ".join(part.split()) for part in _SENTENCE_END.split(text))
    return [part for part in parts if len(words_of(part)) >= 4]


def answer_f1(text: str, answer: str) -> float:
    """SQuAD's measure, on the first line of the text."""

    def bag(own: str) -> Counter[str]:
        words = own.lower().translate(str.maketrans("", "", string.punctuation)).split()
        return Counter(word for word in words if word not in ("a", "an", "the"))

    given, wanted = bag(text.strip().partition("\n")[0]), bag(answer)
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())
