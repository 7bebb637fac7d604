"""The likeliest tokens in each place, from any model."""

import numpy as np

from tallylm.arrays import Array, ranges
from tallylm.interface import PEAK_FLOOR, FindsPeaks, LanguageModel, Leaders, Peaks, Proposes
from tallylm.models.states import distributions
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import NO_TOKEN


def leaders_of(model: LanguageModel, docs: Documents, count: int, floor: float) -> Leaders:
    if not len(docs.tokens):
        return Leaders(np.zeros(0), np.zeros((0, count), np.int32), np.zeros((0, count)))
    if isinstance(model, Proposes):
        return model.leaders(docs, count, floor)
    places, tokens, found = [], [], []
    for place, logs in enumerate(distributions(model, docs)):
        tokens.append(np.flatnonzero(logs >= np.log(floor)))
        found.append(logs[tokens[-1]])
        places.append(np.full(len(tokens[-1]), place))
    listed = np.concatenate(places), np.concatenate(tokens), np.exp(np.concatenate(found))
    return best_of(model.log_probs(docs), *listed, count)


def peaks_of(model: LanguageModel, docs: Documents) -> Peaks:
    if isinstance(model, FindsPeaks):
        return model.peaks(docs)
    logs, _, probs = leaders_of(model, docs, 1, PEAK_FLOOR)
    return Peaks(logs, np.maximum(probs[:, 0], PEAK_FLOOR, dtype=np.float64))


def best_of(logs: Array, places: Array, tokens: Array, probs: Array, count: int) -> Leaders:
    """From candidates in any order, none of them twice."""
    order = np.lexsort((-probs, places))
    sizes = np.bincount(places, minlength=len(logs))
    ranks = ranges(np.zeros_like(sizes), sizes)
    kept, shape = order[ranks < count], (len(logs), count)
    leaders = Leaders(logs, np.full(shape, NO_TOKEN, np.int32), np.zeros(shape, np.float32))
    leaders.tokens[places[kept], ranks[ranks < count]] = tokens[kept]
    leaders.probs[places[kept], ranks[ranks < count]] = probs[kept]
    return leaders


def context_name(tokens: int) -> str:
    return {0: "no context", 1: "last token"}.get(tokens, f"last {tokens} tokens")


def count_sentence(tokens: int) -> str:
    """For `Evidence.sentences`: the counts of an n-gram order with this much context."""
    where = f"After {{1-{tokens}}}" if tokens else "In all the training text"
    return where + ", {token} came {times} in {total}"
