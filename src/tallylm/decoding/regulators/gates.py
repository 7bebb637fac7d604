"""The gates themselves: pure functions from what was measured to what fires."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import snowballstemmer

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm.decoding.regulators.settings import Regulation

# --- Words, anchors, repeats, and where a Node ends.

FEWEST_WORDS, MOST_WORDS = 6, 36
MOST_ANCHORS = 12
REPEATED_SHARE = 0.3
_SYMBOL_SHARE = 0.2  # English prose has about 0.03
_SYMBOLS = frozenset(string.punctuation + string.digits)
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # each such character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])+")
_CONTENT = re.compile(rf"[\u3400-\u9fff]{{2}}|[\u30a1-\u30ff]{{2,}}|[^\W{_UNSPACED}]{{3,}}")
_ENDED = re.compile(r"(?<!\b[A-Z])(?<!\b(?:Mr|Dr|St|vs))(?<!\bMrs)[.!?…।] ?[\"'”’)\]*]*$")
_ENDED_AT_ONCE = re.compile(r"(?:\n|[。！？][」』”）]?)$")
_FUNCTION_WORDS = """
about above after again against all also although among and another any are around because been
before being below between both but can cannot could describe did didn does doesn doing don down
during each either even ever every explain few for from further get give had has have having her
here hers herself him himself his how however into isn its itself just let like made make many may
might more most much must myself name neither nor not now off often once one only other our ours
out over own per please same say shall she should since some such tell than that the their theirs
them themselves then there these they this those though through thus too two under unk until upon
use used very was wasn were what when where whether which while who whom whose why will with
within without would write yet you your yours yourself
"""
_COMMON = frozenset(_FUNCTION_WORDS.split())


class Anchor(NamedTuple):
    text: str
    stems: tuple[str, ...]

    def stands_in(self, stems: Sequence[str]) -> bool:
        return self.stems in grams(stems, len(self.stems))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word[:64]))


def stems_of(text: str) -> list[str]:
    return list(map(_stem, words_of(text)))


def content_words(text: str) -> list[str]:
    return [word for word in _CONTENT.findall(text) if word.casefold() not in _COMMON]


def anchors_of(request: str, given: Sequence[str]) -> list[Anchor]:
    """The caller's, or the request's commonest content words, and of those the latest."""
    if given:
        require(len(given) <= 256, "give at most 256 anchors")
        anchors = [Anchor(text.strip(), tuple(stems_of(text))) for text in given]
        require(all(anchor.stems for anchor in anchors), "an --anchor must hold a word")
        return list({anchor.stems: anchor for anchor in anchors}.values())
    found = [Anchor(word, tuple(stems_of(word))) for word in reversed(content_words(request))]
    spelled: dict[tuple[str, ...], Anchor] = {}
    for anchor in reversed(found):
        spelled.setdefault(anchor.stems, anchor)
    counts = Counter(anchor.stems for anchor in found)
    chosen = {stems for stems, _ in counts.most_common(MOST_ANCHORS)}
    return [anchor for stems, anchor in spelled.items() if stems in chosen]


def grams(words: Sequence[str], size: int = 4) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def repeated_share(words: Sequence[str], earlier: Counter[tuple[str, ...]]) -> float:
    """The share of the words' 4-grams that stood earlier, or earlier among them."""
    own = list(grams(words))
    return 1 - sum(earlier[gram] <= 0 for gram in set(own)) / len(own) if own else 0.0


def is_symbolic(text: str) -> bool:
    """Whether it has the digits and punctuation of data or code, not of prose."""
    return sum(letter in _SYMBOLS for letter in text) > _SYMBOL_SHARE * len(text.strip())


def are_formulaic(passages: Sequence[Sequence[str]]) -> bool:
    """Whether Nodes such as these repeat or open alike as a rule, as records and logs do."""
    repeats, openings = 0, Counter[str]()
    for passage in passages:
        earlier = Counter[tuple[str, ...]]()
        for words in map(words_of, passage):
            repeats += repeated_share(words, earlier) > REPEATED_SHARE
            earlier.update(grams(words))
        openings.update(text.lstrip()[:1] for text in passage)
    nodes, signs = openings.total(), [n for first, n in openings.items() if not first.isalpha()]
    return repeats > nodes / 4 or max(signs, default=0) > nodes * 3 / 4


def ends_node(text: str, following: str) -> bool:
    """Whether a Node ends between these two. Most sentences end only before white space."""
    if not (following[:1].isspace() or _ENDED_AT_ONCE.search(text[-2:])):
        return bool(following) and following[0] >= "\u0e00" and len(words_of(text)) >= MOST_WORDS
    closes = _ENDED.search(text[-10:]) or _ENDED_AT_ONCE.search(text[-2:])
    least = FEWEST_WORDS if closes else MOST_WORDS
    return len(text) >= least and len(words_of(text)) >= least


# --- The gates themselves: pure functions from what was measured to what fires.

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
