"""Running methods on prompts, with every output kept so that a killed run resumes."""

import json
import re
import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm.decoding.regulators.embedders import Embedder
from tallylm.decoding.regulators.gates import grams, words_of
from tallylm.interface import LanguageModel
from tallylm.tasks.drift.methods import Job, Method, Output, Prompt

# --- Measures that the gates do not optimise, and paired intervals.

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


# --- Running methods on prompts, with every output kept so that a killed run resumes.

LENGTH = 128


class Bench:
    def __init__(
        self, model: LanguageModel, embedder: Embedder, judge: Judge, seed: int, path: Path | None
    ) -> None:
        self.model, self.embedder, self.judge = model, embedder, judge
        self._seed, self._path = seed, path
        self._map: Callable[[Sequence[Any]], Iterator[Output]] = lambda jobs: (
            job() for job in jobs
        )
        self.batched = False
        if model.pretrained:
            from tallylm.tasks.drift.batcher import SharedModel

            if (shared := SharedModel(model)).agrees():  # type: ignore[arg-type]
                self.model, self._map, self.batched = shared, shared.map, True
            else:
                progress.notice("This network cannot be batched, so the task will be slow.")
        self._outputs: dict[tuple[str, str], Output] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError):  # a kill may have cut it short
                row = json.loads(line)
                key = row.pop("method"), row.pop("prompt")
                self._outputs[key] = Output(**row)

    def outputs(
        self, methods: Mapping[str, Method], prompts: Sequence[Prompt], length: int = LENGTH
    ) -> dict[str, list[Output]]:
        """A prompt has one seed under every method, and its methods run side by side."""
        jobs: dict[tuple[str, str], Callable[[], Output]] = {}
        for prompt in prompts:
            seed = xxhash.xxh32_intdigest(prompt.text.encode(), self._seed)
            job = Job(self.model, self.embedder, prompt.text, length, seed)
            jobs |= {(repr(own), prompt.text): partial(own, job) for own in methods.values()}
        jobs = {key: job for key, job in jobs.items() if key not in self._outputs}
        done = progress.track(self._map(list(jobs.values())), "Generating", len(jobs))
        for output, key in zip(done, jobs, strict=True):
            self._outputs[key] = output
            if self._path:
                with self._path.open("a") as file:
                    print(
                        json.dumps({"method": key[0], "prompt": key[1], **output._asdict()}),
                        file=file,
                    )
        return {
            name: [self._outputs[repr(own), prompt.text] for prompt in prompts]
            for name, own in methods.items()
        }

    def figures(
        self, methods: Mapping[str, Method], prompts: Sequence[Prompt]
    ) -> dict[str, Figures]:
        outputs = self.outputs(methods, prompts)
        return {name: self.judge.figures(prompts, own) for name, own in outputs.items()}
