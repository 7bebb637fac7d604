"""The regulators' loop: write a Node, run the gates, and keep it or roll back.

`regulator_for` sets a `Regulator` up for a model and a request, and calibrates its thresholds.
"""

import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tallylm._base import progress
from tallylm.decoding import Sampling
from tallylm.decoding.generation import Continuation, opening_tokens
from tallylm.decoding.regulators import embedders, gates
from tallylm.decoding.regulators.embedders import (
    FEWEST_WORDS,
    REPEATED_SHARE,
    Checker,
    Embedder,
    anchors_of,
    are_formulaic,
    grams,
    is_symbolic,
    open_checker,
    open_embedder,
    repeated_share,
    words_of,
)
from tallylm.decoding.regulators.gates import Goal, Measure, Signals
from tallylm.decoding.regulators.nodes import Node, Pen, Spelling, Steering, TokenWriter
from tallylm.decoding.regulators.settings import MINILM, Regulation
from tallylm.decoding.regulators.trace import Trace
from tallylm.interface import Attends, LanguageModel

_BUDGET = 2.5  # tokens that may be generated for each one of the limit
_USUAL_LENGTH = 256  # tokens
_RETRIES = 2  # at one position
_REACH = 3  # the most Nodes that a rollback drops
_ASK_AFTER = 2  # recoveries by WTF, after which the user is told what keeps getting lost
_CONTRADICTED = -0.8  # on the checker's scale from -1 to 1
_CYCLIC_SHARE = 0.6  # of the 4-grams within a Node of data or code, above which it repeats
_BRIDGE_TOKENS = 60
_BRIDGE_REQUEST = (
    "Request: {request}\n\nAnswer so far: {answer}\n\n"
    "In one sentence, say how the last sentence of that answer bears on the request."
)
_SAMPLED, _SAMPLED_FROM_NETWORKS = (12, 256), (4, 128)  # passages, and the most tokens in a Node


Bridge = Callable[[str, int], tuple[str, int]]
"""From the text so far and a limit, a sentence that ties it to the request, and its tokens."""


@dataclass
class _Attempt:
    node: Node
    signals: Signals
    number: int  # in the trace
    grams: list[tuple[str, ...]]


@dataclass
class _Position:
    """What was tried after the same kept Nodes."""

    attempts: list[_Attempt] = field(default_factory=list)
    banned: set[int] = field(default_factory=set)


@dataclass
class Regulator:
    settings: Regulation
    pen: Pen
    request: str
    before: str  # the text that the output follows
    goal: Goal
    embedder: Embedder
    checker: Checker | None
    bridge: Bridge | None
    trace: Trace
    formulaic: bool = False  # the model writes records or the like, whose repeats are no fault
    assess: Callable[..., Signals] = gates.assess

    def __post_init__(self) -> None:
        self.kept: list[_Attempt] = []
        self.end_token: int | None = None  # if the model ended the text itself
        self._positions = [_Position()]  # one more than the kept Nodes
        self._grams = Counter[tuple[str, ...]]()
        self._spelling = Spelling(self.pen.writer.tokenizer)
        self._yielded = self._rollbacks = self._recoveries = 0
        self._tightening, self._only_repeats = 1.0, False
        state, watched = self.pen.writer.state, "wai" in self.settings.gates or self.settings.bbam
        self._heads = state if watched and isinstance(state, Attends) else None

    def texts(self, limit: int | None) -> Generator[str, None, None]:
        with closing(self.run(limit)) as nodes:
            yield from (node.text for node in nodes)

    def run(self, limit: int | None) -> Generator[Node, None, None]:
        """Yield each Node once no rollback can reach it."""
        self._limit = sys.maxsize if limit is None else limit
        steering, reason = Steering(self._spelling), None
        try:
            while not (reason := self._reason_to_stop()):
                steering = self._step(steering)
                while self._yielded < self._settled():
                    self._yielded += 1
                    yield self.kept[self._yielded - 1].node
            if reason == "budget":
                self._keep_best()
        finally:
            self._close_trace(reason or "interrupted")
        yield from (attempt.node for attempt in self.kept[self._yielded :])

    def _settled(self) -> int:
        """How many Nodes are final. WTF goes back to the closest of the last, and never past it."""
        kept = self.kept
        if "wtf" not in self.settings.gates or not kept:
            return len(kept)
        reachable = range(max(1, self._yielded, len(kept) - _REACH + 1), len(kept) + 1)
        return min(reversed(reachable), key=lambda at: kept[at - 1].signals.delta)

    @property
    def _horizon(self) -> int:
        """The length to budget for. With no limit, the budget grows with the text."""
        return self._limit if self._limit < sys.maxsize else self.pen.length + _USUAL_LENGTH

    @property
    def _budget(self) -> int:
        return int(_BUDGET * self._horizon)

    def _close_trace(self, reason: str) -> None:
        missing = self.kept[-1].signals.missing if self.kept else self.goal.anchors
        asked = [anchor.text for anchor in missing] if self._recoveries >= _ASK_AFTER else None
        tokens = {"tokens_generated": self.pen.generated, "tokens_kept": self.pen.length}
        totals = {"rollbacks": self._rollbacks, **tokens, "ask_for": asked}
        self.trace.close(reason, {attempt.number for attempt in self.kept}, totals)

    def _reason_to_stop(self) -> str | None:
        settings, last = self.settings, self.kept[-1].signals if self.kept else None
        close = settings.stop_when_close and last and last.delta < settings.delta_stop
        anchored = last and len(self.kept) > 1 and last.s >= settings.tau_wri
        reasons = {
            "every retry repeats": self._only_repeats,
            "end of text": self.end_token is not None,
            "length": self.pen.length >= self._limit,
            "t_max": settings.t_max and len(self.kept) >= settings.t_max,
            "close": close and (settings.literal or anchored),
            "budget": self.pen.generated >= self._budget,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _step(self, steering: Steering) -> Steering:
        """Try one Node. Return how to steer the next."""
        settings, pen, here = self.settings, self.pen, self._positions[-1]
        if self._heads:
            last = self.kept[-1].signals if self.kept else None
            self._heads.steer_heads(steering.temperatures, gates.flatness(settings, last))
        node = pen.write(steering, min(self._limit - pen.length, self._budget - pen.generated))
        if not node.tokens:
            if self.kept or not self._keep_best():
                self.end_token = node.end_token
            return Steering(self._spelling)
        attempt = self._attempt(node, entropy=steering.entropy)
        here.attempts.append(attempt)
        signals, self._tightening = attempt.signals, 1.0
        for gate in (gate for gate in ("wtf", "way", "wdt") if gate in signals.fired):
            if gate == "wdt" and self._spare(node) >= 0 and self._bridged(attempt):
                return self._after(self.kept[-1].signals)
            if gate != "way" and self._spare(node) < 0:  # a text that drifts beats a short one
                continue
            if gate == "wtf" and (target := self._recovery_point(attempt)) is not None:
                return self._recover(attempt, target)
            if len(here.attempts) <= _RETRIES or settings.literal:
                return self._retry(attempt, gate, len(self.kept))
            self.trace.act(attempt.number, "drop", gate, len(self.kept))
            self._roll_back(len(self.kept))
            self._only_repeats = not self._keep_best()
            return steering if self._only_repeats else self._after(self.kept[-1].signals)
        self._keep(attempt)
        return self._after(signals)

    def _spare(self, node: Node) -> int:
        """What would be left of the budget if the text were written again from this Node on."""
        return self._budget - self.pen.generated - (self._horizon - node.start)

    def _attempt(self, node: Node, entropy: float | None = None, heads: bool = True) -> _Attempt:
        words = words_of(node.text)
        whole = len(words) >= FEWEST_WORDS
        embedding = self.embedder([node.text.strip()])[0]
        measure = Measure(node.text, embedding, self._repeats(node, words), whole=whole)
        if self._heads and heads:
            measure = measure._replace(heads=self._heads.attention(self.settings.literal))
        if self.checker and whole:
            claims = [anchor.text for anchor in self.goal.anchors]
            truths = self.checker([self.request, *[node.text] * len(claims)], [node.text, *claims])
            contradicts = bool(self.request and truths[0] < _CONTRADICTED)
            measure = measure._replace(contradiction=contradicts, truths=np.asarray(truths[1:]))
        kept = [attempt.signals for attempt in self.kept]
        signals = self.assess(
            self.settings, self.goal, kept, measure, self._tightening, self._rollbacks
        )
        number = self.trace.add(len(self.kept), node, signals, entropy)
        earlier = words_of(self.kept[-1].node.text)[-3:] if self.kept else []
        return _Attempt(node, signals, number, list(grams(earlier + words)))

    def _repeats(self, node: Node, words: list[str]) -> bool:
        """Data and code share most of their words from line to line, so only a cycle counts."""
        if self.formulaic:
            return False
        if is_symbolic(node.text):
            copies = sum(each.node.text.strip() == node.text.strip() for each in self.kept[-8:])
            return node.stuck or copies >= 2 or repeated_share(words, Counter()) > _CYCLIC_SHARE
        return node.stuck or repeated_share(words, self._grams) > REPEATED_SHARE

    def _keep(self, attempt: _Attempt) -> None:
        self.kept.append(attempt)
        self._positions.append(_Position())
        self._grams.update(attempt.grams)
        self.end_token = attempt.node.end_token

    def _keep_best(self) -> bool:
        """Put back the closest Node that was tried here and does not repeat, if there is one."""
        fresh = [each for each in self._positions[-1].attempts if not each.signals.measure.repeat]
        if fresh:
            best = min(fresh, key=lambda each: (not each.signals.measure.whole, each.signals.delta))
            self.pen.go_back(best.node.start, self._text() + best.node.text, best.node.tokens)
            self.trace.act(best.number, "restore")
            self._keep(best)
        return bool(fresh)

    def _roll_back(self, position: int) -> None:
        """To just before the Node at `position`. Bans and budgets stay."""
        for attempt in self.kept[position:]:
            self._grams.subtract(attempt.grams)
        del self.kept[position:], self._positions[position + 1 :]
        self.pen.go_back(self.kept[-1].node.stop if self.kept else 0, self._text())
        self._rollbacks += 1

    def _after(self, signals: Signals, armed: bool = False) -> Steering:
        """What WRI and WAI ask of the Node after this one."""
        settings, steering = self.settings, Steering(self._spelling)
        if "wri" in signals.fired or (armed and "wri" in settings.gates):
            steering.boost = gates.anchor_boost(settings, signals)
            steering.anchors = self.goal.anchors if settings.literal else signals.missing
        if "wai" in signals.fired:
            steering.temperatures = gates.head_temperatures(settings, signals)
        return steering

    def _retry(self, failed: _Attempt, gate: str, position: int) -> Steering:
        settings, here = self.settings, self._positions[position]
        self.trace.act(failed.number, "drop", gate, position)
        opening = (*self.kept, failed)[position].node.opening
        here.banned |= self._spelling.variants(*opening) if opening else set(failed.node.tokens[:1])
        self._roll_back(position)
        steering = self._after(failed.signals, armed=gate != "way")
        structured = self.formulaic or is_symbolic(failed.node.text)  # its opening is syntax
        steering.banned = set() if structured and not failed.signals.measure.repeat else here.banned
        steering.backward = settings.literal
        if "way" in failed.signals.fired:
            anchored = bool(self.goal.anchors)
            steering.pump = partial(gates.wanted_entropy, settings, failed.signals.w, anchored)
            steering.bars_repeats = settings.bar_repeats
        return steering

    def _recovery_point(self, failed: _Attempt) -> int | None:
        """The position after the closest of the last Nodes, of those that may still be retried."""
        nodes, literal = [*self.kept, failed], self.settings.literal
        reachable = range(max(1, self._yielded, len(self.kept) - _REACH + 1), len(nodes) + literal)
        open_positions = [
            position
            for position in reachable
            if literal
            or (
                len(self._positions[position].attempts) <= _RETRIES
                and self._spare(nodes[position].node) >= 0
                and nodes[position].node.opening  # a bridge has none, and stays with its jump
            )
        ]
        return min(
            reversed(open_positions), key=lambda at: nodes[at - 1].signals.delta, default=None
        )

    def _recover(self, failed: _Attempt, position: int) -> Steering:
        self._recoveries += 1
        if position > len(self.kept):  # the note's rule may go back to the failed Node itself
            self._keep(failed)
            steering = self._after(failed.signals, armed=True)
        else:
            steering = self._retry(failed, "wtf", position)
        self._tightening = 1 + self.settings.gamma_wtf * failed.signals.gain
        return steering

    def _bridged(self, jump: _Attempt) -> bool:
        """Keep a jump if the model can tie it to the request, in a sentence that is near both."""
        settings, pen, signals = self.settings, self.pen, jump.signals
        capacity = min(self._limit - pen.length, self._budget - pen.generated, _BRIDGE_TOKENS)
        tried = len(self._positions[-1].attempts) > 1
        fits = jump.node.end_token is None and capacity >= 2 * FEWEST_WORDS
        if tried or not (self.bridge and settings.bridges and fits):
            return False
        text, cost = self.bridge(self._text(False) + jump.node.text, capacity)
        pen.generated += cost
        text = text if jump.node.text[-1:].isspace() else " " + text
        node = Node(pen.length, self._spelling.tokens_of(text), text)
        self._keep(jump)
        attempt = self._attempt(node, heads=False)
        new = attempt.signals
        near_jump = 1 - float(new.measure.embedding @ signals.measure.embedding) <= settings.risk
        near_both = near_jump and new.delta <= settings.risk
        closer = new.delta < signals.delta and (settings.literal or near_both)
        sound = new.measure.whole and not new.measure.repeat and node.stop <= self._limit
        if closer and sound and new.w < settings.theta_c / 2:
            self.trace.act(attempt.number, "bridge", "wdt")
            pen.go_back(pen.length, self._text() + text, node.tokens)
            self._positions[-1].attempts.append(attempt)
            self._keep(attempt)
            return True
        self.trace.act(attempt.number, "failed bridge", "wdt")
        self._grams.subtract(self.kept.pop().grams)
        self._positions.pop()
        return False

    def _text(self, with_before: bool = True) -> str:
        """How the kept text ends."""
        nodes = self.kept[-8:]
        lead = self.before if with_before and len(nodes) == len(self.kept) else ""
        return lead + "".join(attempt.node.text for attempt in nodes)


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
    """`model` is None if it is on a server. `facts` go into the trace's header."""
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
    goal = Goal(embedder([request])[0] if request.strip() else None, anchors_of(request, anchors))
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
