"""Measuring a classifier, or a language model's scores, against labelled texts."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._base.errors import InputError
from tallylm._runtime.parallel import map_shards
from tallylm.models.classifier.base import Labeller
from tallylm.text.formats.records import Batch, match_name
from tallylm.text.labels import Label, Labelled, find_label, name_of

_BINS = 10  # of confidence, for the calibration error


@dataclass(frozen=True)
class LabelScores:
    """How well one label is found among `records` that have it."""

    records: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Separation:
    """How well one score tells a label's records from the others.

    Examples:
        >>> found = model.evaluate(["the cat sat", "zebra quagga"], labels=["good", "junk"])
        >>> found.positive, found.auc
        ('good', 1.0)
    """

    records: int
    positive: str | None
    """The label that is told from the rest."""
    auc: float | None
    """The area under the ROC curve: how often a positive record outranks another."""
    cut_off: float | None
    """The threshold that is most accurate on these records, as `filter` takes it."""
    accuracy_at_cut_off: float | None


@dataclass(frozen=True)
class LabelEvaluation(Separation):
    """What `Classifier.evaluate` measured. With more than two labels, `auc` needs a `positive`.

    Examples:
        >>> result = classifier.evaluate(["the cat sat", "shares fell"], labels=["pets", "money"])
        >>> result.accuracy, result.labels["pets"].recall
        (1.0, 1.0)
    """

    accuracy: float
    """The share of records whose likeliest label is right."""
    macro_f1: float
    """The mean over the labels that the records have."""
    micro_f1: float
    calibration_error: float
    """The mean gap between the likeliest label's probability and how often it is right."""
    labels: dict[str, LabelScores]


class Judged(NamedTuple):
    """What a classifier made of some labelled texts."""

    hits: Array  # bool[texts]
    confidences: Array
    counts: Array  # int64[3, labels]: true, predicted, and both
    strangers: Counter[str]  # true labels that the classifier lacks
    is_positive: Array  # bool[texts], or empty
    probabilities: Array  # of the positive label


def judge(model: Labeller, positive: int | None, labelled: Labelled) -> Judged:
    numbers = {name: number for number, name in enumerate(model.labels)}
    wanted = [] if positive is None else [positive]
    is_unlabelled = np.array([not labels for labels in labelled.labels], np.bool_)
    strangers, first, parts = Counter[str](), 0, []
    for texts in model.portions(labelled.batch.texts):
        probabilities = model.probabilities(texts)
        truth: Array = np.zeros(probabilities.shape, np.bool_)
        rows = np.arange(len(texts))
        for row, labels in enumerate(labelled.labels[first : first + len(texts)]):
            for name in map(name_of, labels):
                if name not in numbers:
                    numbers[name] = _number_of(name, model.labels)
                if numbers[name] < 0:
                    strangers[name] += 1
                else:
                    truth[row, numbers[name]] = True
        best, first = probabilities.argmax(axis=1), first + len(texts)
        chosen = np.arange(truth.shape[1]) == best[:, None]
        chosen = probabilities >= 0.5 if model.multilabel else chosen
        counts = np.array([truth, chosen, truth & chosen]).sum(axis=1)
        hits = truth[rows, best] | (is_unlabelled[first - len(texts) : first] & ~chosen.any(axis=1))
        shares = model.share_of(probabilities, wanted) if wanted else np.zeros(0)
        parts.append(
            (hits, probabilities[rows, best], counts[None], truth[:, wanted].ravel(), shares)
        )
    hits, confidences, counts, is_positive, shares = map(np.concatenate, zip(*parts, strict=True))
    return Judged(hits, confidences, counts.sum(axis=0), strangers, is_positive, shares)


def _number_of(name: str, labels: Sequence[str]) -> int:
    """In another letter case, or as pandas writes a whole number; else -1."""
    spellings = (match_name(labels, each) for each in (name, name.removesuffix(".0"), name + ".0"))
    return next((labels.index(found) for found in spellings if found is not None), -1)


def positive_of(model: Labeller, positive: Label | None) -> int | None:
    if positive is not None:
        return find_label(model.labels, positive)
    return 1 if len(model.labels) == 2 else None


def summarise(model: Labeller, positive: int | None, parts: Iterable[Judged]) -> LabelEvaluation:
    counts, strangers = np.zeros((3, len(model.labels)), np.int64), Counter[str]()
    bins, ranked = np.zeros((3, _BINS)), []
    for part in parts:
        counts, strangers = counts + part.counts, strangers + part.strangers
        cells = np.minimum(part.confidences * _BINS, _BINS - 1).astype(int)
        bins += [np.bincount(cells, each, _BINS) for each in (None, part.hits, part.confidences)]
        ranked.append((part.is_positive, part.probabilities))
    if not (records := int(bins[0].sum())):
        raise InputError("there is no labelled text to evaluate")
    if strangers:
        names = ", ".join(repr(name[:40]) for name, _ in strangers.most_common(5))
        if not counts[0].any():
            known = ", ".join(repr(name[:40]) for name in model.labels[:5])
            raise InputError(f"the records have labels such as {names}, and the model {known}")
        progress.warn(f"The model lacks {strangers.total():,} of the records' labels: {names}.")
    counts = np.append(counts, np.outer([1, 0, 0], list(strangers.values())), axis=1).astype(int)
    labels = {
        name: _label_scores(*column)
        for name, column in zip([*model.labels, *strangers], counts.T.tolist(), strict=True)
        if any(column)
    }
    found = Separation(records, None, None, None, None)
    if positive is not None:
        found = separation(model.labels[positive], *map(np.concatenate, zip(*ranked, strict=True)))
    return LabelEvaluation(
        **vars(found),
        accuracy=float(bins[1].sum() / records),
        macro_f1=float(np.mean([each.f1 for each in labels.values() if each.records] or 0)),
        micro_f1=_label_scores(*counts.sum(axis=1).tolist()).f1,
        calibration_error=float(np.abs(bins[1] - bins[2]).sum() / records),
        labels=labels,
    )


def _label_scores(true: int, predicted: int, both: int) -> LabelScores:
    precision, recall = both / max(predicted, 1), both / max(true, 1)
    return LabelScores(true, precision, recall, 2 * both / max(true + predicted, 1))


def separation(positive: str, is_positive: Array, scores: Array) -> Separation:
    """Positive records should have the higher scores. Ties count as half."""
    values, ranks = np.unique(scores, return_inverse=True)
    ones, others = (
        np.bincount(ranks[m], minlength=len(values)) for m in (is_positive, ~is_positive)
    )
    if not (ones.any() and others.any()):
        return Separation(len(scores), positive, None, None, None)
    below = np.cumsum(others) - others
    auc = float(ones @ (below + others / 2) / ones.sum() / others.sum())
    right = below + np.cumsum(ones[::-1])[::-1]  # if the records from this score on are kept
    best, finite = int(right.argmax()), values.clip(-1e9, 1e9)
    cut_off = float(finite[best] + finite[max(best - 1, 0)]) / 2
    return Separation(len(scores), positive, auc, cut_off, float(right[best] / len(scores)))


def separation_by_rate(
    rate: Callable[[Batch], Array], batches: Iterable[Labelled], positive: Label | None
) -> Separation:
    """Lower rates are better. By default the positive label is the one with the better rates."""
    numbers: dict[tuple[Label, ...], int] = {}
    rates, ids = [np.zeros(0)], [np.zeros(0, int)]
    for rated, labels in map_shards(lambda each: (rate(each.batch), each.labels), batches):
        rates.append(np.nan_to_num(rated, nan=np.inf))  # a blank record is the worst
        ids.append(np.array([numbers.setdefault(each, len(numbers)) for each in labels], int))
    names = sorted({name_of(label) for labels in numbers for label in labels})
    _require_two(names, positive)
    scores, groups = -np.concatenate(rates), np.concatenate(ids)

    def separating(name: str) -> Separation:
        has_it = np.array([name in map(name_of, labels) for labels in numbers])
        return separation(name, has_it[groups], scores)

    tried = names if positive is None else [names[find_label(names, positive)]]
    found = max(map(separating, tried), key=lambda each: each.auc or 0)
    cut_off = found.cut_off and -found.cut_off
    return replace(found, cut_off=cut_off)


def _require_two(names: Sequence[str], positive: Any) -> None:
    if len(names) < 2:
        raise InputError(f"the records must have two labels, and have {len(names)}")
    if len(names) > 2 and positive is None:
        raise InputError(f"the records have {len(names):,} labels; name one with --positive")
