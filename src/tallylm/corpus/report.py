"""What `filter` decides about a record, and its report."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

import numpy as np

from tallylm._base.arrays import Array


class Decision(IntEnum):
    KEPT = 0
    BLANK = 1
    REPETITIVE = 2
    TOO_LOW = 3
    TOO_HIGH = 4
    TOO_SHORT = 5
    HIGH_PERPLEXITY = 6


REASONS = np.array([decision.name.lower() if decision else None for decision in Decision], object)


@dataclass(frozen=True)
class FilterReport:
    """How many records `filter` or `select` kept, and how many it dropped for each reason.

    The last four fields are there when the call was given no `output`.

    Examples:
        >>> report = model.filter(["zebra quagga", "the cat sat"], keep=0.5)
        >>> report.records, report.kept, report.too_high
        (2, 1, 1)
        >>> report.rows, report.reasons.tolist()
        (['the cat sat'], ['too_high', None])
    """

    records: int
    kept: int
    dropped: int
    share_kept: float
    blank: int
    repetitive: int
    too_low: int
    too_high: int
    too_short: int
    high_perplexity: int
    cut_off: float | None
    """The worst score that could stay. Groups that are cut by `keep` each have their own."""
    groups: dict[str, "FilterReport"] | None = None
    rows: Any = field(default=None, repr=False, compare=False)
    """The strings or records that stay, or for a table, a table of the same kind."""
    mask: Any = field(default=None, repr=False, compare=False)
    """Whether each record stays."""
    reasons: Any = field(default=None, repr=False, compare=False)
    """Why each was dropped, as the name of a count above, or None."""
    scores: Any = field(default=None, repr=False, compare=False)
    """Each one's score, or the length or perplexity for which it was dropped."""

    @classmethod
    def of(cls, decisions: Array, cut_off: float) -> "FilterReport":
        kept, *dropped = decisions.tolist()
        records = kept + sum(dropped)
        limit = float(cut_off) if np.isfinite(cut_off) else None
        counts = dict(zip(REASONS[1:], dropped, strict=True))
        return cls(records, kept, sum(dropped), kept / max(records, 1), cut_off=limit, **counts)

    def totals(self) -> dict[str, Any]:
        """The counts and the cut-off, as `--json` prints them."""
        groups = {name: group.totals() for name, group in (self.groups or {}).items()} or None
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr} | {"groups": groups}
