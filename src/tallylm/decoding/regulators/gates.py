"""The gates themselves: pure functions from what was measured to what fires."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tallylm.arrays import Array
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.words import Anchor, content_words, stems_of

_RESIDUE_NODES, _ANCHOR_NODES = 5, 3
_RISE = 0.02
_UNANCHORED_SLACK = 1.25
_GPT2_NATS = 10.8


class Goal(NamedTuple):
    embedding: Array | None  # G; none for an empty request
    anchors: Sequence[Anchor]


class Measure(NamedTuple):
    """What is read off a Node."""

    text: str
    embedding: Array
    repeat: bool = False
    contradiction: bool = False
    truths: Array | None = None  # of each anchor
    heads: Array | None = None  # [heads, keys]
    whole: bool = True  # a scrap of a few words tells nothing of the topic


@dataclass
class Signals:
    measure: Measure
    stems: list[str]
    delta: float = 0.0
    residue: float = 0.0
    e: float = 0.0
    s: float = 1.0
    d: float = 0.0
    r: float | None = None
    q: float | None = None
    redundancy: Array | None = None  # each head's mean cosine with the others
    alt: int = 1
    w: float = 0.0
    gain: float = 0.0
    tau: float = 0.0
    chi: int = 0
    missing: Sequence[Anchor] = ()
    fired: list[str] = field(default_factory=list)


def assess(
    own: Regulation,
    goal: Goal,
    kept: Sequence[Signals],
    measure: Measure,
    tightening: float = 1.0,
    cycles: int = 0,
) -> Signals:
    """The signals of a Node that follows `kept`. `cycles` is the rollbacks so far."""
    now, last = Signals(measure, stems_of(measure.text)), kept[-1] if kept else None
    _place(own, goal, kept, now)
    _hold(own, goal, kept, now)
    _compare_heads(now, last)
    progress = max(own.zeta_min, last.delta - now.delta) if last else own.zeta_min
    _couple(own, now, last, progress, cycles)
    now.tau = min(1.0, own.tau_wri * tightening + own.alpha_wri * now.gain)
    # The note tightens by scaling up, which loosens an upper limit.
    mu = own.mu * tightening if own.literal else own.mu / tightening
    mu *= 1 if goal.anchors else _UNANCHORED_SLACK

    margin = 0.0 if own.literal else _RISE
    drifts = last is not None and now.delta > last.delta + margin
    strays = last is not None and now.e > last.e + margin
    risky = measure.whole and (own.literal or now.delta > own.risk)
    now.chi = risky * (drifts + strays) + (measure.repeat or measure.contradiction)
    loses_hold = (drifts or strays) if own.literal else risky or (drifts and strays)
    stalls = progress < own.eta_prog if own.literal else measure.repeat
    fires = {
        "wri": bool(goal.anchors) and now.s < now.tau and loses_hold,
        "wai": now.r is not None
        and now.q is not None
        and now.r > own.rho_wai
        and now.q < own.sigma_wai,
        "way": stalls and not measure.contradiction,
        "wdt": risky and now.d > mu * (1 - own.gamma_wdt * now.gain),
        "wtf": last is not None and now.chi + last.chi >= 3,
    }
    now.fired = [gate for gate in own.gates if fires[gate]]
    return now


def _place(own: Regulation, goal: Goal, kept: Sequence[Signals], now: Signals) -> None:
    """δ, E and d. With no request, the first Node sets the topic."""
    here = now.measure.embedding
    target = goal.embedding if goal.embedding is not None else (*kept, now)[0].measure.embedding
    now.delta = _apart(here, target)
    now.residue = float(np.linalg.norm(here - target + own.k_bias))
    now.e = float(np.mean([each.residue for each in (*kept[1 - _RESIDUE_NODES :], now)]))
    centroid = np.mean([target, *(each.measure.embedding for each in kept[-256:])], axis=0)
    now.d = float(np.linalg.norm(here - centroid)) if own.literal else _apart(here, centroid)


def _hold(own: Regulation, goal: Goal, kept: Sequence[Signals], now: Signals) -> None:
    recent = [*kept[1 - _ANCHOR_NODES :], now]
    stems = [stem for each in recent for stem in each.stems]
    now.missing = [anchor for anchor in goal.anchors if not anchor.stands_in(stems)]
    held, among = len(goal.anchors) - len(now.missing), len(goal.anchors)
    if own.literal:
        content = " ".join(word for each in recent for word in content_words(each.measure.text))
        among += len(set(stems_of(content)).difference(*(a.stems for a in goal.anchors)))
    now.s = held / among if goal.anchors else 1.0


def _compare_heads(now: Signals, last: Signals | None) -> None:
    heads, before = now.measure.heads, last.measure.heads if last else None
    if heads is None or len(heads) < 2:
        return
    units = _units(heads)
    now.redundancy = ((units @ units.T).sum(axis=1) - (units * units).sum(axis=1)) / (
        len(heads) - 1
    )
    now.r = float(now.redundancy.mean())
    if before is not None:
        shared = min(heads.shape[1], before.shape[1])
        now.q = float((_units(heads[:, :shared]) * _units(before[:, :shared])).sum(axis=1).mean())


def _couple(
    own: Regulation, now: Signals, last: Signals | None, progress: float, cycles: int
) -> None:
    if own.literal:
        now.alt = (-1) ** cycles
    elif last:
        new, old = now.measure.truths, last.measure.truths
        flips = (
            new is not None
            and old is not None
            and ((new * old < 0) & (abs(new - old) >= own.h)).any()
        )
        now.alt = -last.alt if flips else last.alt
    w = now.delta * progress**own.omega + own.phi * now.alt + own.epsilon
    now.w = min(own.theta_c, max(-own.theta_c, w)) if own.constant_w is None else own.constant_w
    squashed = 1 / (1 + math.exp(-abs(now.w)))
    now.gain = squashed if own.literal else 2 * squashed - 1


def anchor_boost(own: Regulation, signals: Signals) -> float:
    return own.kappa_wri * max(0.0, signals.tau - signals.s)


def head_temperatures(own: Regulation, signals: Signals) -> Array:
    assert signals.redundancy is not None
    assert signals.r is not None
    warmth = 0.5 * (1 + own.beta_wai * signals.gain) * (signals.r - own.rho_wai)
    temperatures: Array = 1 + warmth * (signals.redundancy > signals.r)
    return temperatures / temperatures.mean()  # type: ignore[no-any-return]


def flatness(own: Regulation, signals: Signals | None) -> float:
    """BBAM: the share of attention that is spread evenly."""
    share = 0.5 + 0.25 * math.tanh(signals.w if signals else 0.0)
    return min(0.65, max(0.35, share)) if own.bbam else 0.0


def wanted_entropy(own: Regulation, w: float, anchored: bool, now: float, vocabulary: int) -> float:
    """H*, for a stall, whose progress counts as 0."""
    scale = min(1.0, math.log(vocabulary) / _GPT2_NATS)
    raised = now + own.xi * own.eta_prog * (1 + own.gamma_way * abs(w)) if anchored else 0.0
    return min(own.h_max * scale, max(own.h_min * scale, raised))


def _apart(one: Array, other: Array) -> float:
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return min(1.0, max(0.0, 1 - float(one @ other) / lengths)) if lengths else 1.0


def _units(rows: Array) -> Array:
    units: Array = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return units
