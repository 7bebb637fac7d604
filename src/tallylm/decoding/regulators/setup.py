"""From a model, a request and settings to a regulator that is ready to run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tallylm import progress
from tallylm.decoding.generation import Continuation, opening_tokens
from tallylm.decoding.regulators import embedders
from tallylm.decoding.regulators.embedders import Embedder, open_checker, open_embedder
from tallylm.decoding.regulators.gates import Goal
from tallylm.decoding.regulators.nodes import Pen, Writer
from tallylm.decoding.regulators.regulator import Regulator
from tallylm.decoding.regulators.settings import MINILM, Regulation
from tallylm.decoding.regulators.steering import Spelling, Steering
from tallylm.decoding.regulators.trace import Trace
from tallylm.decoding.regulators.words import anchors_of, are_formulaic
from tallylm.decoding.sampling import Sampling
from tallylm.interface import Attends, Converses, LanguageModel

_BRIDGE_REQUEST = (
    "Request: {request}\n\nAnswer so far: {answer}\n\n"
    "In one sentence, say how the last sentence of that answer bears on the request."
)
_SAMPLED, _SAMPLED_FROM_NETWORKS = (12, 256), (4, 128)  # passages, and the most tokens in a Node


def regulator_for(
    model: LanguageModel,
    writer: Writer,
    request: str,
    chat: bool,
    settings: Regulation,
    anchors: Sequence[str],
    facts: dict[str, Any],
) -> Regulator:
    """`facts` go into the trace's header."""
    pretrained = isinstance(model, Converses)
    embedder = open_embedder(settings.embedder or (MINILM if pretrained else "tfidf"), model)
    name = getattr(embedder, "name", "custom")
    calibrates = name != MINILM and None in (settings.delta_risk, settings.mu_wdt)
    sampled = list(_sampled_passages(model, request)) if calibrates and not pretrained else []
    if formulaic := bool(sampled) and are_formulaic(sampled):
        progress.notice("This model's text repeats by nature, as records do; WRI and WAY are off.")
        settings = replace(settings, gates=set(settings.gates) - {"wri", "way"})
    if calibrates:
        if settings.good_text is not None or pretrained:
            limits = _thresholds_on(embedder, settings.good_text)
        else:
            lead = [request] if request.strip() else []
            limits = embedders.thresholds(embedder, ([*lead, *texts] for texts in sampled))
        settings = settings.calibrated(*limits)
    goal = Goal(embedder([request])[0] if request.strip() else None, anchors_of(request, anchors))
    if not goal.anchors and "wri" in settings.gates:
        progress.notice("The prompt gives no anchors, so WRI is off; --anchor TEXT sets some.")
    header = facts | {"embedder": name, "profile": settings.profile, "settings": settings.numbers()}
    trace = Trace(
        header | {"prompt": request, "chat": chat, "anchors": [own.text for own in goal.anchors]}
    )
    before, bridge = ("", partial(_bridge, model, request)) if chat else (request, None)
    checker, pen = open_checker(settings.checker), Pen(writer, before)
    return Regulator(
        settings, pen, request, before, goal, embedder, checker, bridge, trace, formulaic
    )


@lru_cache(8)
def _thresholds_on(embedder: Embedder, text: str | None) -> tuple[float, float]:
    passages = embedders.built_in_passages() if text is None else embedders.passages_in(text)
    return embedders.thresholds(embedder, passages)


def _sampled_passages(model: LanguageModel, request: str) -> Iterator[list[str]]:
    """A small model holds no topic as people do, so its usual text is the measure of its worst."""
    passages, room = _SAMPLED_FROM_NETWORKS if isinstance(model.start(), Attends) else _SAMPLED
    for seed in range(passages):
        sentence = _sentences(model, request, False, Sampling(), seed)
        yield [sentence(room)[0] for _ in range(embedders.PASSAGE_NODES - 1)]


def _bridge(model: LanguageModel, request: str, answer: str, room: int) -> tuple[str, int]:
    prompt = _BRIDGE_REQUEST.format(request=request[-1000:], answer=answer.strip())
    return _sentences(model, prompt, True, Sampling(temperature=0), 0)(room)


def _sentences(
    model: LanguageModel, prompt: str, chat: bool, sampling: Sampling, seed: int
) -> Callable[[int], tuple[str, int]]:
    """A function that writes the next Node with no gates, and gives its text and tokens."""
    context = opening_tokens(model, prompt, chat)[0][-2048:]
    pen = Pen(Continuation(model, context, sampling, seed), "" if chat else prompt)
    unsteered = Steering(Spelling(model.tokenizer))

    def write(room: int) -> tuple[str, int]:
        node = pen.write(unsteered, room)
        return node.text.strip(), len(node.tokens)

    return write
