"""The drift task's prompts, and how a text that follows one is judged.

Prompts come from public text, with a fifth of the articles kept for tuning. The judge uses measures
that the gates do not optimise.
"""

import json
import random
import re
import string
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError
from tallylm.decoding.regulators.embedders import (
    Embedder,
    grams,
    words_of,
)
from tallylm.tasks import datasets

XQUAD, WIKITEXT = "squad/xquad.en.json", "wikitext-2-raw/wiki.test.raw"
_DECOYS = 11
_SPACED = ((r" @(.)@ ", r"\1"), (r" ([.,;:!?%)]|'s\b)", r"\1"), (r"([($]) ", r"\1"))
_LOOPING = 0.2  # the share of repeated word 4-grams above which a text loops
_SENTENCE_END = re.compile(r"(?<=[.!?])[\"”)]?\s+|\n+")

Figures = dict[str, Array]
"""Each measure, for each prompt."""


class Prompt(NamedTuple):
    text: str
    article: str
    decoys: tuple[str, ...] = ()  # other prompts, which an off-topic sentence is nearer to
    answer: str | None = None


class Prompts(NamedTuple):
    tuning: list[Prompt]
    test: list[Prompt]


class Output(NamedTuple):
    text: str
    tokens: int
    generated: int  # its cost, in passes of the model
    nodes: int = 0
    dropped: int = 0
    fired: Mapping[str, int] = {}
    stop: str | None = None  # why the regulators ended it


def open_prompts(folder: Path | None) -> Prompts:
    """XQuAD's questions without their passages, in turns with the openings of WikiText sections."""
    questions = [Prompt(question, title) for title, _, question, _ in _xquad(folder)]
    sources = map(_by_article, (questions, list(_openings(text_of(folder, WIKITEXT)))))
    turns = (zip(*part, strict=False) for part in zip(*sources, strict=True))
    return Prompts(*(_with_decoys(list(chain.from_iterable(pairs))) for pairs in turns))


def questions(folder: Path | None, distracted: bool) -> list[Prompt]:
    """From the test articles. A distractor is a passage of another article, before or after."""
    rows, rng = list(_xquad(folder)), random.Random(0)
    asked = []
    for title, passage, question, answer in rows:
        passages = [passage, rng.choice([other for name, other, *_ in rows if name != title])]
        rng.shuffle(passages)
        facts = "\n\n".join(passages) if distracted else passage
        text = f"{facts}\n\nAnswer in a few words.\nQuestion: {question}\nAnswer:"
        asked.append(Prompt(text, title, answer=answer))
    return _by_article(asked).test


def text_of(folder: Path | None, name: str) -> str:
    paths = (folder / name, folder / Path(name).name) if folder else (datasets.fetch(name),)
    if not (path := next((path for path in paths if path.is_file()), None)):
        raise InputError(f"there is no {Path(name).name} in {folder}")
    return path.read_text("utf-8-sig")


def _xquad(folder: Path | None) -> Iterator[tuple[str, str, str, str]]:
    text = text_of(folder, XQUAD)
    try:
        for article in json.loads(text)["data"]:
            for paragraph in article["paragraphs"]:
                for row in paragraph["qas"]:
                    answer = row["answers"][0]["text"]
                    yield article["title"], paragraph["context"], row["question"].strip(), answer
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{Path(XQUAD).name} is not in SQuAD's layout") from None


def _openings(text: str) -> Iterator[Prompt]:
    title, opens = "", False
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("= ") and line.endswith(" ="):
            title, opens = title if line.startswith("= =") else line, True
        elif opens:
            sentence, opens = line.partition(" . ")[0].removesuffix(" .") + " .", False
            for pattern, plain in _SPACED:
                sentence = re.sub(pattern, plain, sentence)
            if 8 <= len(sentence.split()) <= 36:
                yield Prompt(sentence, title)


def _by_article(prompts: list[Prompt]) -> Prompts:
    tuned = set(list(dict.fromkeys(prompt.article for prompt in prompts))[::5])
    distinct = list({prompt.text: prompt for prompt in prompts}.values())
    random.Random(0).shuffle(distinct)
    tuning = [prompt for prompt in distinct if prompt.article in tuned]
    return Prompts(tuning, [prompt for prompt in distinct if prompt.article not in tuned])


def _with_decoys(prompts: list[Prompt]) -> list[Prompt]:
    rng = random.Random(0)

    def decoys(prompt: Prompt) -> tuple[str, ...]:
        others = [other.text for other in prompts if other.article != prompt.article]
        return tuple(rng.sample(others, min(_DECOYS, len(others))))

    return [prompt._replace(decoys=decoys(prompt)) for prompt in prompts]


class TopicJudge:
    """A sentence is off topic if a second embedder puts it nearer one of the prompt's decoys."""

    def __init__(self, embedder: Embedder, prefix: str) -> None:
        self._embedder, self._prefix = embedder, prefix
        self._vectors: dict[str, Array] = {}

    def figures(self, prompts: Sequence[Prompt], outputs: Sequence[Output]) -> Figures:
        sentences = [_sentences(output.text) for output in outputs]
        texts = {text for listed in sentences for text in listed}
        texts |= {text for prompt in prompts for text in (prompt.text, *prompt.decoys)}
        if new := sorted(texts - self._vectors.keys()):
            vectors = self._embedder([self._prefix + text for text in new])
            self._vectors.update(zip(new, vectors, strict=True))
        rows = list(map(self._row, prompts, outputs, sentences))
        return {name: np.array([row[name] for row in rows], float) for name in rows[0]}

    def _row(self, prompt: Prompt, output: Output, sentences: list[str]) -> dict[str, float]:
        topics = np.array([self._vectors[text] for text in (prompt.text, *prompt.decoys)])
        strays = [(topics @ self._vectors[text]).argmax() > 0 for text in sentences]
        written, data = list(grams(words_of(output.text))), output.text.encode()
        compression = len(data) / len(zlib.compress(data))
        loops = 1 - len(set(written)) / len(written) > _LOOPING if written else compression > 2
        asked = set(grams(words_of(prompt.text)))
        return {
            "clean": bool(sentences) and not loops and not any(strays),
            "loops": loops,
            "off_topic": float(np.mean(strays or [0])),
            "copied": sum(gram in asked for gram in written) / max(1, len(written)),
            "compression": compression,
            "tokens": output.tokens,
            "passes": output.generated,
        }


def _sentences(text: str) -> list[str]:
    parts = (" ".join(part.split()) for part in _SENTENCE_END.split(text))
    return [part for part in parts if len(words_of(part)) >= 4]


def answer_f1(text: str, answer: str) -> float:
    """SQuAD's measure, on the first line of the text."""

    def bag(phrase: str) -> Counter[str]:
        words = phrase.lower().translate(str.maketrans("", "", string.punctuation)).split()
        return Counter(word for word in words if word not in ("a", "an", "the"))

    given, wanted = bag(text.strip().partition("\n")[0]), bag(answer)
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())
