"""Open prompts and questions from public text, with a fifth of the articles kept for tuning."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tallylm import datasets
from tallylm.errors import InputError

XQUAD, WIKITEXT = "squad/xquad.en.json", "wikitext-2-raw/wiki.test.raw"
_RIVALS = 11
_SPACED = ((r" @(.)@ ", r"\1"), (r" ([.,;:!?%)]|'s\b)", r"\1"), (r"([($]) ", r"\1"))


class Prompt(NamedTuple):
    text: str
    article: str
    rivals: tuple[str, ...] = ()  # other prompts, which an off-topic sentence is nearer to
    answer: str | None = None


class Prompts(NamedTuple):
    tuning: list[Prompt]
    test: list[Prompt]


def open_prompts(folder: Path | None) -> Prompts:
    """XQuAD's questions without their passages, in turns with the openings of WikiText sections."""
    questions = [Prompt(question, title) for title, _, question, _ in _xquad(folder)]
    sources = map(_by_article, (questions, list(_openings(text_of(folder, WIKITEXT)))))
    parts = [
        [prompt for pair in zip(*own, strict=False) for prompt in pair]
        for own in zip(*sources, strict=True)
    ]
    return Prompts(*map(_with_rivals, parts))


def questions(folder: Path | None, distracted: bool) -> list[Prompt]:
    """From the test articles. A distractor is a passage of another article, before or after."""
    rows, chance = list(_xquad(folder)), random.Random(0)
    asked = []
    for title, passage, question, answer in rows:
        passages = [passage, chance.choice([other for own, other, *_ in rows if own != title])]
        chance.shuffle(passages)
        facts = "\n\n".join(passages) if distracted else passage
        text = f"{facts}\n\nAnswer in a few words.\nQuestion: {question}\nAnswer:"
        asked.append(Prompt(text, title, answer=answer))
    return _by_article(asked).test


def text_of(folder: Path | None, name: str) -> str:
    places = (folder / name, folder / Path(name).name) if folder else (datasets.fetch(name),)
    if not (path := next((place for place in places if place.is_file()), None)):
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
    return Prompts(*([p for p in distinct if (p.article in tuned) == own] for own in (True, False)))


def _with_rivals(prompts: list[Prompt]) -> list[Prompt]:
    chance = random.Random(0)

    def rivals(own: Prompt) -> tuple[str, ...]:
        others = [other.text for other in prompts if other.article != own.article]
        return tuple(chance.sample(others, min(_RIVALS, len(others))))

    return [prompt._replace(rivals=rivals(prompt)) for prompt in prompts]
