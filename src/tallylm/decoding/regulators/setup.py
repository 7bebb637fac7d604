"""Setting a `Regulator` up for a model and a request: its embedder, thresholds and bridges."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tallylm._base import progress
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Continuation, opening_tokens
from tallylm.decoding.regulators import embedders, gates
from tallylm.decoding.regulators.embedders import (
    Embedder,
    anchors_of,
    are_formulaic,
    content_words,
    open_checker,
    open_embedder,
)
from tallylm.decoding.regulators.gates import Goal
from tallylm.decoding.regulators.nodes import Pen, TokenWriter
from tallylm.decoding.regulators.regulator import Bridge, Regulator
from tallylm.decoding.regulators.settings import MINILM, Regulation
from tallylm.decoding.regulators.trace import Trace
from tallylm.interface import Attends, LanguageModel

_BRIDGE_REQUEST = (
    "Request: {request}\n\nAnswer so far: {answer}\n\n"
    "In one sentence, say how the last sentence of that answer bears on the request."
)
_SAMPLED, _SAMPLED_FROM_NETWORKS = (12, 256), (4, 128)  # passages, and the most tokens in a Node


def regulator_for(
    model: LanguageModel | None,
    writer: TokenWriter,
    request: str,
    chat: bool,
    settings: Regulation,
    anchors: Sequence[str],
    facts: dict[str, Any],
    earlier: Sequence[str] = (),
) -> Regulator:
    """`model` is None if it is on a server. `facts` go into the trace's header.

    `earlier` has other turns of a chat, which the reply may be about instead of the request.
    """
    if settings.bridges is None:
        settings = replace(settings, bridges=model is not None or settings.literal)
    pretrained = model is None or model.pretrained
    embedder = open_embedder(settings.embedder or (MINILM if pretrained else "tfidf"), model)
    calibrates = embedder.name != MINILM and None in (settings.delta_risk, settings.mu_wdt)
    samples = calibrates and not pretrained
    sampled = list(_sampled_passages(model, request)) if model and samples else []
    if formulaic := bool(sampled) and are_formulaic(sampled):
        progress.notice("This model's text repeats by nature, as records do; WRI and WAY are off.")
        settings = replace(settings, gates=set(settings.gates) - {"wri", "way"})
    if calibrates:
        if settings.good_text is not None or pretrained:
            limits = _thresholds_on(embedder, settings.good_text)
        else:
            lead = [request] if request.strip() else []
            limits = gates.thresholds(embedder, ([*lead, *texts] for texts in sampled))
        settings = settings.calibrated(*limits)
    # "Hello" and "Go on" name no topic, and a reply to them is free to choose one.
    has_topic = len(content_words(request)) > 1 if chat else request.strip()
    goal = Goal(embedder([request])[0] if has_topic else None, anchors_of(request, anchors))
    if earlier:
        goal = goal._replace(others=list(embedder(earlier)))
    if not goal.anchors and "wri" in settings.gates:
        progress.notice("The prompt gives no anchors, so WRI is off; --anchor TEXT sets some.")
    header = facts | {"embedder": embedder.name, "profile": settings.profile}
    header |= {"settings": settings.numbers(), "prompt": request, "chat": chat}
    trace = Trace(header | {"anchors": [anchor.text for anchor in goal.anchors]})
    before = "" if chat else request
    bridge = partial(bridge_from, partial(_aside, model), request) if chat and model else None
    checker, pen = open_checker(settings.checker), Pen(writer, before)
    return Regulator(
        settings, pen, request, before, goal, embedder, checker, bridge, trace, formulaic
    )


@lru_cache(8)
def _thresholds_on(embedder: Embedder, text: str | None) -> tuple[float, float]:
    passages = embedders.built_in_passages() if text is None else embedders.passages_in(text)
    return gates.thresholds(embedder, passages)


def _sampled_passages(model: LanguageModel, request: str) -> Iterator[list[str]]:
    """Text to calibrate on. A small model always wanders, so it is held to its usual distances."""
    passages, capacity = _SAMPLED_FROM_NETWORKS if isinstance(model.start(), Attends) else _SAMPLED
    for seed in range(passages):
        pen = _pen(model, request, False, Sampling(), seed)
        yield [pen.sentence(capacity)[0] for _ in range(embedders.PASSAGE_NODES - 1)]


def bridge_from(ask: Bridge, request: str, answer: str, capacity: int) -> tuple[str, int]:
    """`ask` gives the first sentence of the model's reply to a prompt."""
    return ask(_BRIDGE_REQUEST.format(request=request[-1000:], answer=answer.strip()), capacity)


def _aside(model: LanguageModel, prompt: str, capacity: int) -> tuple[str, int]:
    return _pen(model, prompt, True, Sampling(temperature=0), 0).sentence(capacity)


def _pen(model: LanguageModel, prompt: str, chat: bool, sampling: Sampling, seed: int) -> Pen:
    context = opening_tokens(model, prompt, chat)[0][-2048:]
    return Pen(Continuation(model, context, sampling, seed), "" if chat else prompt)
