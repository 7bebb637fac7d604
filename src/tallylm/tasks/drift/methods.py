"""The ways of decoding that the drift task compares, and running them on its prompts.

A `DecodingMethod` is a sampler with the regulators, or with one of the published *tricks* against
loops and drift. A `MethodRunner` keeps every output, so that none is generated twice.
"""

import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._io.store import Checkpoint
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Continuation, Reshape, opening_tokens, state_after
from tallylm.decoding.regulators import gates
from tallylm.decoding.regulators.embedders import Embedder, anchors_of, sentences_of
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.setup import regulator_for
from tallylm.decoding.regulators.spelling import Spelling
from tallylm.interface import LanguageModel
from tallylm.tasks.drift.prompts import Figures, Output, Prompt, TopicJudge

LENGTH = 128  # tokens in an output
_CANDIDATES = 4  # tokens that contrastive search weighs


class DriftJob(NamedTuple):
    model: LanguageModel
    embedder: Embedder
    prompt: str
    length: int
    seed: int


@dataclass(frozen=True)
class DecodingMethod:
    """Its fields, as text, name it in a run's saved outputs."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    regulation: Mapping[str, Any] | None = None
    trick: str | None = None
    strength: float = 0.0
    system: str | None = None

    def regulated(self, **settings: Any) -> "DecodingMethod":
        return replace(self, regulation={**(self.regulation or {}), **settings})

    def __call__(self, job: DriftJob) -> Output:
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

    def _regulated(self, job: DriftJob, writer: Continuation, chat: bool) -> Output:
        settings = Regulation.of(**{"embedder": job.embedder, **(self.regulation or {})})
        regulator = regulator_for(job.model, writer, job.prompt, chat, settings, (), {})
        if self.trick == "random":
            regulator.assess = partial(_at_random, random.Random(job.seed), self.strength)
        text = "".join(node.text for node in regulator.run(job.length))
        _, *nodes, footer = regulator.trace.records
        fired = {gate: count for gate, count in footer["gates"].items() if isinstance(count, int)}
        dropped = sum(node["rollback_to"] is not None for node in nodes)
        tokens = footer["tokens_kept"], footer["tokens_generated"]
        return Output(text, *tokens, len(nodes), dropped, fired, footer["stop"])

    def _best_of(self, job: DriftJob) -> Output:
        """The sample whose farthest sentence is nearest the prompt, by the gates' embedder."""
        plain, count = replace(self, trick=None), int(self.strength)
        outputs = [plain(job._replace(seed=job.seed + (number << 40))) for number in range(count)]

        def nearness(output: Output) -> float:
            request, *sentences = job.embedder([job.prompt, *sentences_of(output.text)])
            return min((float(request @ vector) for vector in sentences), default=-1.0)

        return max(outputs, key=nearness)._replace(generated=sum(one.generated for one in outputs))


def _at_random(rng: random.Random, rate: float, *arguments: Any) -> gates.Signals:
    """Drop Nodes as often as the gates do, but blindly."""
    signals = gates.assess(*arguments)
    signals.fired = [rng.choice(["way", "wdt"])] * (rng.random() < rate)
    return signals


def _penalty(job: DriftJob, writer: Continuation, strength: float) -> Reshape:
    """Each token that has stood before loses `strength` nats."""

    def reshape(logs: Array) -> Array:
        logs = logs.copy()
        logs[writer.tokens] -= strength
        return logs

    return reshape


def _ban(job: DriftJob, writer: Continuation, size: float) -> Reshape:
    def reshape(logs: Array) -> Array:
        tokens, logs, lead = writer.tokens, logs.copy(), int(size) - 1
        again = (at for at in range(lead, len(tokens)) if tokens[at - lead : at] == tokens[-lead:])
        logs[[tokens[at] for at in again]] -= 1e4
        return logs

    return reshape


def _anchor_bias(job: DriftJob, writer: Continuation, strength: float) -> Reshape:
    spelling, bias = Spelling(writer.tokenizer), np.zeros(len(writer.tokenizer), np.float32)
    for anchor in anchors_of(job.prompt, ()):
        bias[spelling.word(anchor.text)[:1]] = strength
    return lambda logs: logs + bias


def _guidance(job: DriftJob, writer: Continuation, strength: float) -> Reshape:
    """Context-aware decoding (Shi et al., 2023): away from what the model says with no prompt."""
    blind, read = state_after(job.model, opening_tokens(job.model, "")[0]), len(writer.tokens)

    def reshape(logs: Array) -> Array:
        nonlocal read
        for token in writer.tokens[read:]:
            blind.push(token)
        read = len(writer.tokens)
        return (1 + strength) * logs - strength * blind.next_log_probs()

    return reshape


def _contrast(job: DriftJob, writer: Continuation, strength: float) -> Reshape:
    """Contrastive search (Su et al., 2022): likely, yet unlike every earlier hidden state."""
    state: Any = writer.state
    earlier: list[Array] = []

    def reshape(logs: Array) -> Array:
        earlier.extend(gates.unit_rows(state.hidden))
        scores, before = np.full(len(logs), -np.inf), np.array(earlier)
        for token in np.argpartition(-logs, _CANDIDATES)[:_CANDIDATES].tolist():
            state.push(token)
            state.next_log_probs()
            alike = (before @ gates.unit_rows(state.hidden[-1])).max()
            scores[token] = (1 - strength) * np.exp(logs[token]) - strength * alike
            state.rewind(1)
        state.read = state.read[:-1]  # so that the chosen token's state is read afresh
        return scores

    return reshape


_TRICKS: dict[str, Callable[[DriftJob, Continuation, float], Reshape]] = {
    "penalty": _penalty,
    "ban": _ban,
    "anchor bias": _anchor_bias,
    "guidance": _guidance,
    "contrast": _contrast,
}

GREEDY, SAMPLING = DecodingMethod({"temperature": 0}), DecodingMethod({"temperature": 0.8})
_NARROW = {"temperature": 0.8, "min_p": 0.1, "dry": 0.8}

# Each has two settings to be tuned among.
BASELINES = {
    "top-p": [DecodingMethod({"temperature": t, "top_p": 0.9}) for t in (0.8, 1.0)],
    "min-p": [DecodingMethod({"temperature": 1.0, "min_p": p}) for p in (0.05, 0.1)],
    "repetition penalty": [replace(GREEDY, trick="penalty", strength=x) for x in (1.5, 3)],
    "n-gram ban": [replace(GREEDY, trick="ban", strength=size) for size in (3, 4)],
    "DRY": [DecodingMethod({"temperature": 0, "dry": x}) for x in (0.8, 2.0)],
    "min-p with DRY": [DecodingMethod(_NARROW | {"min_p": p}) for p in (0.1, 0.2)],
    "guidance": [DecodingMethod(_NARROW, trick="guidance", strength=x) for x in (0.5, 1.0)],
    "contrastive search": [replace(GREEDY, trick="contrast", strength=x) for x in (0.4, 0.6)],
    "anchor bias": [DecodingMethod(_NARROW, trick="anchor bias", strength=x) for x in (1, 2)],
    "best of 2": [
        DecodingMethod(sampling, trick="best of", strength=2)
        for sampling in (SAMPLING.sampling, _NARROW)
    ],
}
REGULATED = [
    DecodingMethod(sampling, {"mu_wdt": 0.5})
    for sampling in (_NARROW, {"temperature": 0, "dry": 0.8})
]


class MethodRunner:
    """With a `checkpoint`, a killed run resumes."""

    def __init__(
        self,
        model: LanguageModel,
        embedder: Embedder,
        judge: TopicJudge,
        seed: int,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.model, self.embedder, self.judge = model, embedder, judge
        self._seed, self._checkpoint = seed, checkpoint
        self._map: Callable[[Sequence[Any]], Iterator[Output]] = partial(map, operator.call)
        self.batched = False
        if model.pretrained:
            from tallylm.tasks.drift.batcher import SharedModel

            if (shared := SharedModel(model)).agrees():  # type: ignore[arg-type]
                self.model, self._map, self.batched = shared, shared.map, True
            else:
                progress.notice("This network cannot be batched, so the task will be slow.")
        saved = checkpoint.load() if checkpoint else None
        rows = saved[0]["outputs"] if saved else []
        self._outputs = {(row.pop("method"), row.pop("prompt")): Output(**row) for row in rows}

    def outputs(
        self, methods: Mapping[str, DecodingMethod], prompts: Sequence[Prompt], length: int = LENGTH
    ) -> dict[str, list[Output]]:
        """A prompt has one seed under every method, and its methods run side by side."""
        jobs: dict[tuple[str, str], Callable[[], Output]] = {}
        for prompt in prompts:
            seed = xxhash.xxh32_intdigest(prompt.text.encode(), self._seed)
            job = DriftJob(self.model, self.embedder, prompt.text, length, seed)
            jobs |= {(repr(each), prompt.text): partial(each, job) for each in methods.values()}
        jobs = {key: job for key, job in jobs.items() if key not in self._outputs}
        done = progress.track(self._map(list(jobs.values())), "Generating", len(jobs))
        for number, (output, key) in enumerate(zip(done, jobs, strict=True), 1):
            self._outputs[key] = output
            if self._checkpoint and (self._checkpoint.due or number == len(jobs)):
                self._checkpoint.save({"outputs": self.records()}, {})
        return {
            name: [self._outputs[repr(method), prompt.text] for prompt in prompts]
            for name, method in methods.items()
        }

    def figures(
        self, methods: Mapping[str, DecodingMethod], prompts: Sequence[Prompt]
    ) -> dict[str, Figures]:
        outputs = self.outputs(methods, prompts)
        return {name: self.judge.figures(prompts, texts) for name, texts in outputs.items()}

    def records(self) -> list[dict[str, Any]]:
        """Every output so far, with its method and prompt."""
        return [
            {"method": method, "prompt": prompt, **output._asdict()}
            for (method, prompt), output in self._outputs.items()
        ]
