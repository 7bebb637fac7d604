"""Choosing a mixture's weights on held-out text."""

from dataclasses import replace
from typing import Any

import numpy as np

from tallylm import progress
from tallylm.arrays import Array, spans
from tallylm.interface import Adjustable, LanguageModel, Peaks
from tallylm.models.leaders import peaks_of
from tallylm.models.mixture.gate import Gate, log_sum, tune, tune_fixed
from tallylm.models.mixture.model import Mixture, gate_inputs
from tallylm.text.documents import Documents
from tallylm.text.windows import windows

_BLOCK = 4096  # tokens, where a long text is sampled
_TOKENS_A_TICK = 8192


def sample_of(docs: Documents, window: int | None, most: int) -> Documents:
    """Evenly spaced blocks with about `most` tokens in all."""
    if window is None and len(docs.tokens) <= most:
        return docs
    blocks = Documents.join(list(windows(docs, window or min(_BLOCK, most), None)))
    count = int(np.clip(round(len(blocks) * most / len(blocks.tokens)), 1, len(blocks)))
    return blocks.take((2 * np.arange(count) + 1) * len(blocks) // (2 * count))


def tuned(mixture: Mixture, docs: Documents, fixed: bool, seed: int) -> Mixture:
    """Recency changes how far a model can be trusted, so each setting gets its own gate."""
    gates: list[Gate] = []
    peaks: dict[int, Peaks] = {}
    for recency in (False, True)[: 1 + ("recency" in mixture.options)]:
        variant = mixture.with_options(recency=recency)
        for number, (member, model) in enumerate(zip(variant.members, variant.models, strict=True)):
            if not recency or (isinstance(member, Adjustable) and "recency" in member.options):
                peaks[number] = _read(model, docs, f"Reading with {mixture.kinds[number]}")
        inputs = gate_inputs(docs, list(peaks.values()))
        logs, highest, last = (column[docs.predicted()] for column in inputs)
        gates.append(tune_fixed(logs) if fixed else tune(logs, highest, last, seed))
    return replace(mixture, gates=gates, tuning=_report(gates[-1], logs, highest, last))


def _read(model: LanguageModel, docs: Documents, label: str) -> Peaks:
    parts = list(spans(len(docs), max(1, len(docs) * _TOKENS_A_TICK // len(docs.tokens))))
    found = [
        peaks_of(model, docs.take(np.arange(*part)))[:2]
        for part in progress.track(parts, label, len(parts))
    ]
    return Peaks(*np.concatenate(found, 1))


def _report(gate: Gate, logs: Array, highest: Array, last: Array) -> dict[str, Any]:
    log_weights = gate.log_weights(highest, last)
    return {
        "weights": np.exp(log_weights).mean(0).tolist(),
        "weighted_by": "fixed" if gate.is_fixed else "confidence",
        "tuning_tokens": len(logs),
        "tuning_cross_entropy": {
            "members": (-logs.mean(0)).tolist(),
            "fixed": float(-log_sum(tune_fixed(logs).bias + logs).mean()),
            "mixture": float(-log_sum(log_weights + logs).mean()),
        },
    }
