"""The ways of decoding that are compared: the regulators, their ablations and the baselines."""

import json
import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError
from tallylm.decoding.generation import Continuation, Reshape, opening_tokens, state_after
from tallylm.decoding.regulators import gates
from tallylm.decoding.regulators.embedders import Embedder, sentences_of
from tallylm.decoding.regulators.gates import anchors_of
from tallylm.decoding.regulators.nodes import Spelling
from tallylm.decoding.regulators.regulator import regulator_for
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.sampler import Sampling
from tallylm.interface import LanguageModel
from tallylm.tasks import datasets

# --- Open prompts and questions from public text, with a fifth of the articles kept for tuning.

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
    rows, rng = list(_xquad(folder)), random.Random(0)
    asked = []
    for title, passage, question, answer in rows:
        passages = [passage, rng.choice([other for own, other, *_ in rows if own != title])]
        rng.shuffle(passages)
        facts = "\n\n".join(passages) if distracted else passage
        text = f"{facts}\n\nAnswer in a few words.\nQuestion: {question}\nAnswer:"
        asked.append(Prompt(text, title, answer=answer))
    return _by_article(asked).test


def text_of(folder: Path | None, name: str) -> str:
    positions = (folder / name, folder / Path(name).name) if folder else (datasets.fetch(name),)
    if not (path := next((position for position in positions if position.is_file()), None)):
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
    rng = random.Random(0)

    def rivals(own: Prompt) -> tuple[str, ...]:
        others = [other.text for other in prompts if other.article != own.article]
        return tuple(rng.sample(others, min(_RIVALS, len(others))))

    return [prompt._replace(rivals=rivals(prompt)) for prompt in prompts]


# --- The ways of decoding that are compared: the regulators, their ablations and the baselines.

_CANDIDATES = 4


class Output(NamedTuple):
    text: str
    tokens: int
    generated: int  # its cost, in passes of the model
    nodes: int = 0
    dropped: int = 0
    fired: Mapping[str, int] = {}
    stop: str | None = None  # why the regulators ended it


class Job(NamedTuple):
    model: LanguageModel
    embedder: Embedder
    prompt: str
    length: int
    seed: int


@dataclass(frozen=True)
class Method:
    """Its fields, as text, name it in a run's saved outputs."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    regulation: Mapping[str, Any] | None = None
    trick: str | None = None
    strength: float = 0.0
    system: str | None = None

    def regulated(self, **settings: Any) -> "Method":
        return replace(self, regulation={**(self.regulation or {}), **settings})

    def __call__(self, job: Job) -> Output:
        if self.trick == "best of":
            return self._best_of(job)
        model, sampling = job.model, Sampling(allow_loops=True, **self.sampling)
        context, chat = opening_tokens(model, job.prompt, system=self.system)
        writer = Continuation(model, context, sampling, job.seed)
        if self.regulation is not None:
            return self._regulated(job, writer, chat)
        reshape = _TRICKS[self.trick](job, writer, self.strength) if self.trick else None
        while len(writer.tokens) - len(context) < job.length:
            if (token := writer.draw(reshape)) in writer.stops:
                break
            writer.push(token)
        tokens = writer.tokens[len(context) :]
        text = "".join(map(model.tokenizer.printer("" if chat else job.prompt), tokens))
        passes = {"guidance": 2, "contrast": _CANDIDATES + 1}.get(self.trick or "", 1)
        return Output(text, len(tokens), passes * len(tokens))

    def _regulated(self, job: Job, writer: Continuation, chat: bool) -> Output:
        settings = Regulation.of(**{"embedder": job.embedder, **(self.regulation or {})})
        regulator = regulator_for(job.model, writer, job.prompt, chat, settings, (), {})
        if self.trick == "chance":
            regulator.assess = partial(_by_chance, random.Random(job.seed), self.strength)
        text = "".join(node.text for node in regulator.run(job.length))
        _, *nodes, footer = regulator.trace.records
        fired = {gate: count for gate, count in footer["gates"].items() if isinstance(count, int)}
        dropped = sum(node["rollback_to"] is not None for node in nodes)
        return Output(
            text,
            footer["tokens_kept"],
            footer["tokens_generated"],
            len(nodes),
            dropped,
            fired,
            footer["stop"],
        )

    def _best_of(self, job: Job) -> Output:
        """The sample whose farthest sentence is nearest the prompt, by the gates' own embedder."""
        plain, count = replace(self, trick=None), int(self.strength)
        outputs = [plain(job._replace(seed=job.seed + (number << 40))) for number in range(count)]

        def nearness(output: Output) -> float:
            request, *sentences = job.embedder([job.prompt, *sentences_of(output.text)])
            return min((float(request @ own) for own in sentences), default=-1.0)

        return max(outputs, key=nearness)._replace(generated=sum(own.generated for own in outputs))


def _by_chance(rng: random.Random, rate: float, *arguments: Any) -> gates.Signals:
    """Drop Nodes as often as the gates do, but blindly."""
    signals = gates.assess(*arguments)
    signals.fired = [rng.choice(["way", "wdt"])] * (rng.random() < rate)
    return signals


def _penalty(job: Job, writer: Continuation, strength: float) -> Reshape:
    """Each token that has stood before loses `strength` nats."""

    def reshape(logs: Array) -> Array:
        logs = logs.copy()
        logs[writer.tokens] -= strength
        return logs

    return reshape


def _ban(job: Job, writer: Continuation, size: float) -> Reshape:
    def reshape(logs: Array) -> Array:
        tokens, logs, lead = writer.tokens, logs.copy(), int(size) - 1
        again = (at for at in range(lead, len(tokens)) if tokens[at - lead : at] == tokens[-lead:])
        logs[[tokens[at] for at in again]] -= 1e4
        return logs

    return reshape


def _anchor_bias(job: Job, writer: Continuation, strength: float) -> Reshape:
    spelling, bias = Spelling(writer.tokenizer), np.zeros(len(writer.tokenizer), np.float32)
    for anchor in anchors_of(job.prompt, ()):
        bias[spelling.word(anchor.text)[:1]] = strength
    return lambda logs: logs + bias


def _guidance(job: Job, writer: Continuation, strength: float) -> Reshape:
    """Context-aware decoding (Shi et al., 2023): away from what the model says with no prompt."""
    blind, read = state_after(job.model, opening_tokens(job.model, "")[0]), len(writer.tokens)

    def reshape(logs: Array) -> Array:
        nonlocal read
        for token in writer.tokens[read:]:
            blind.push(token)
        read = len(writer.tokens)
        guided: Array = (1 + strength) * logs - strength * blind.next_log_probs()
        return guided

    return reshape


def _contrast(job: Job, writer: Continuation, strength: float) -> Reshape:
    """Contrastive search (Su et al., 2022): likely, yet unlike every earlier hidden state."""
    state: Any = writer.state
    earlier: list[Array] = []

    def unit(rows: Array) -> Array:
        units: Array = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
        return units

    def reshape(logs: Array) -> Array:
        earlier.extend(unit(state.hidden))
        scores, before = np.full(len(logs), -np.inf), np.array(earlier)
        for token in np.argpartition(-logs, _CANDIDATES)[:_CANDIDATES].tolist():
            state.push(token)
            state.next_log_probs()
            alike = (before @ unit(state.hidden[-1])).max()
            scores[token] = (1 - strength) * np.exp(logs[token]) - strength * alike
            state.rewind(1)
        state.read = state.read[:-1]  # so that the chosen token's own state is read afresh
        return scores

    return reshape


_TRICKS: dict[str, Callable[[Job, Continuation, float], Reshape]] = {
    "penalty": _penalty,
    "ban": _ban,
    "anchor bias": _anchor_bias,
    "guidance": _guidance,
    "contrast": _contrast,
}

GREEDY, SAMPLING = Method({"temperature": 0}), Method({"temperature": 0.8})
_NARROW = {"temperature": 0.8, "min_p": 0.1, "dry": 0.8}

# Each has two settings to be tuned among.
BASELINES = {
    "top-p": [Method({"temperature": t, "top_p": 0.9}) for t in (0.8, 1.0)],
    "min-p": [Method({"temperature": 1.0, "min_p": p}) for p in (0.05, 0.1)],
    "repetition penalty": [replace(GREEDY, trick="penalty", strength=x) for x in (1.5, 3)],
    "n-gram ban": [replace(GREEDY, trick="ban", strength=size) for size in (3, 4)],
    "DRY": [Method({"temperature": 0, "dry": x}) for x in (0.8, 2.0)],
    "min-p with DRY": [Method(_NARROW | {"min_p": p}) for p in (0.1, 0.2)],
    "guidance": [Method(_NARROW, trick="guidance", strength=x) for x in (0.5, 1.0)],
    "contrastive search": [replace(GREEDY, trick="contrast", strength=x) for x in (0.4, 0.6)],
    "anchor bias": [Method(_NARROW, trick="anchor bias", strength=x) for x in (1, 2)],
    "best of 2": [Method(own, trick="best of", strength=2) for own in (SAMPLING.sampling, _NARROW)],
}
REGULATED = [Method(own, {"mu_wdt": 0.5}) for own in (_NARROW, {"temperature": 0, "dry": 0.8})]
