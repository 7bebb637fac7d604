"""Classifiers side by side on the same labelled records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.analysis.comparison import timed
from tallylm.analysis.comparison_page import size_text
from tallylm.analysis.pages import aligned, render, visible
from tallylm.evaluation.labels import judge, positive_of, summarise
from tallylm.models.classifier.base import Labeller
from tallylm.text.labels import Label, Labelled

_Z = 1.96  # standard errors in a 95% interval
_MEANINGS = {
    "Accuracy": "How often the likeliest label was right.",
    "Behind the best (95%)": "The gap in points, and the range in which it likely lies.",
    "Macro F1": "The balance of precision and recall, averaged over the labels.",
    "AUC": "How often a record with the positive label outranks one without it.",
    "Calibration error": "The mean gap between a probability and how often it comes true.",
    "Classifies": "How much text it labels in a second.",
}


class Entrant(NamedTuple):
    name: str
    model: Labeller
    size: int
    fit_seconds: float | None


@dataclass(frozen=True)
class ClassifierStanding:
    name: str
    accuracy: float
    behind_best: float
    behind_interval: tuple[float, float]
    macro_f1: float
    auc: float | None
    calibration_error: float
    model_bytes: int
    bytes_per_second: float
    fit_seconds: float | None


@dataclass(frozen=True)
class ClassifierComparison:
    """What `compare` found for classifiers, the most accurate first. It prints as a table.

    Examples:
        >>> result = tallylm.compare([classifier], ["a cat", "a bank"], labels=["pets", "money"])
        >>> result.records, result.models[0].accuracy
        (2, 1.0)
    """

    models: list[ClassifierStanding]
    records: int
    verdict: str = field(init=False)
    """Which model won, and whether that could be chance."""

    def __post_init__(self) -> None:
        best, *others = self.models
        verdict = f"{best.name} labels {best.accuracy:.2%} of {self.records:,} records rightly."
        if tied := [each.name for each in others if each.behind_interval[0] <= 0]:
            verdict += f" Its lead over {' and '.join(tied)} could be chance."
        elif others:
            verdict += f" Its lead over {others[0].name} is real."
        object.__setattr__(self, "verdict", visible(verdict))

    def __str__(self) -> str:
        return "\n".join([*aligned(self._table()), "", self.verdict])

    def _table(self) -> list[list[str]]:
        rows = [
            {
                "Model": visible(each.name),
                "Accuracy": f"{each.accuracy:.2%}",
                "Behind the best (95%)": _gap(each) if rank else "",
                "Macro F1": f"{each.macro_f1:.3f}",
                "AUC": "" if each.auc is None else f"{each.auc:.4f}",
                "Calibration error": f"{each.calibration_error:.3f}",
                "Size": size_text(each.model_bytes),
                "Classifies": size_text(each.bytes_per_second) + "/s",
                "Fit": "" if each.fit_seconds is None else f"{each.fit_seconds:.1f} s",
            }
            for rank, each in enumerate(self.models)
        ]
        titles = [title for title in rows[0] if any(row[title] for row in rows)]
        return [titles, *([row[title] for title in titles] for row in rows)]

    def page(self) -> str:
        """A self-contained HTML page."""
        from tallylm._io import plots

        (header, *rows), models = self._table(), self.models
        names, accuracies = [row[0] for row in rows], [100 * each.accuracy for each in models]
        speeds = [each.bytes_per_second for each in models]
        figure = plots.points("Bytes classified a second", "Accuracy, %", names, speeds, accuracies)
        return render(
            "comparison.html",
            title="Classifiers compared",
            summary=[],
            verdict=self.verdict,
            notes=[],
            meanings={name: _MEANINGS[name] for name in header if name in _MEANINGS},
            header=header,
            rows=rows,
            figures={"Accuracy against speed": figure},
        )


def _gap(model: ClassifierStanding) -> str:
    low, high = (100 * end for end in model.behind_interval)
    return f"{100 * model.behind_best:.2f} ({low:.2f} to {high:.2f})" + ", a tie" * (low <= 0)


def compare_classifiers(
    entrants: Sequence[Entrant], batches: Sequence[Labelled], positive: Label | None
) -> ClassifierComparison:
    measured = []
    for entrant in entrants:
        model, wanted = entrant.model, positive_of(entrant.model, positive)
        judged = list(map_shards(partial(judge, model, wanted), batches))
        result = summarise(model, wanted, judged)
        measured.append((entrant, result, np.concatenate([part.hits for part in judged])))
    measured.sort(key=lambda each: -each[1].accuracy)
    best = measured[0][2]
    standings = [
        ClassifierStanding(
            entrant.name,
            result.accuracy,
            *_behind(best, hits),
            result.macro_f1,
            result.auc,
            result.calibration_error,
            entrant.size,
            _speed(entrant.model, batches),
            entrant.fit_seconds,
        )
        for entrant, result, hits in measured
    ]
    return ClassifierComparison(standings, len(best))


def _behind(best: Array, hits: Array) -> tuple[float, tuple[float, float]]:
    """From the records that only one of the two gets right, as in McNemar's test."""
    gap = float(best.mean() - hits.mean())
    margin = _Z * math.sqrt(np.count_nonzero(best != hits)) / len(hits)
    return gap, (gap - margin, gap + margin)


def _speed(model: Labeller, batches: Sequence[Labelled]) -> float:
    texts = [each.batch.texts for each in batches]
    seconds = timed(lambda: list(map_shards(partial(model.top_labels, k=1), texts)))[1]
    return sum(int(part.sizes.sum()) for part in texts) / seconds
