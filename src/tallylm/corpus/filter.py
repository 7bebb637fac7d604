"""Filtering files: keep the records that a model finds most like its text.

`Judge` scores each batch. Fixed thresholds then decide in one pass. To keep a share, a first
pass writes the scores to disk, `find_cutoffs` selects among them, and a second pass copies.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import InputError, require
from tallylm._io.files import Output, refuse_overwriting, temporary_file
from tallylm._runtime.parallel import map_anywhere
from tallylm.evaluation.metrics import score_batch
from tallylm.interface import BatchScorer
from tallylm.text.documents import Texts
from tallylm.text.filler import blank, degenerate
from tallylm.text.formats.outputs import (
    Job,
    Kind,
    first_pass,
    kind_of_file,
    kind_of_format,
    plan_jobs,
    rereadable,
)
from tallylm.text.formats.readers import read_sources
from tallylm.text.formats.records import Batch, Reading, RecordError, find_field
from tallylm.text.formats.sinks import check_formats, open_copier
from tallylm.text.formats.sources import Source
from tallylm.text.tokenizers import SharedVocabulary

MAX_GROUPS = 100_000
ENTRY = np.dtype([("score", "<f8"), ("group", "<u4"), ("decision", "u1")])
"""What the first pass records of each record. Only those with decision 0 compete."""
_TOLERANCE = 0.002  # for rounded scores, and for a network on another device
_AT_ONCE = 1 << 19
_SIGN = np.uint64(1 << 63)


class _Decision(IntEnum):
    KEPT = 0
    BLANK = 1
    REPETITIVE = 2
    TOO_LOW = 3
    TOO_HIGH = 4


class _Judged(NamedTuple):
    scores: Array
    decisions: Array
    groups: list[str] | None


class _Cutoffs(NamedTuple):
    """For each group: keep what is below its score, and so many of those that equal it."""

    scores: Array
    ties: Array


@dataclass(frozen=True, eq=False)
class Judge:
    model: BatchScorer | None  # none if every score is reused
    against: BatchScorer | None = None
    reuse: str | None = None  # the field that already holds the first model's score
    by: str | None = None
    keep_repetitive: bool = False
    lowest: float = -np.inf
    highest: float = np.inf

    def __call__(self, batch: Batch) -> _Judged:
        blanks = blank(batch.texts)
        records = batch.fields() if self.reuse or self.by else []
        if self.reuse:
            scores = self._stored_scores(batch, _values(batch, records, self.reuse), blanks)
        # A stored score charges unknown words by its model's vocabulary alone.
        if self.model and (self._vocabulary or not self.reuse):
            scores = score_batch(self.model, batch, self._vocabulary).bits_per_byte
        if self.against:  # filler that it finds dear must not count in a record's favour
            other = score_batch(self.against, batch, self._vocabulary, lenient=True)
            scores = scores - other.bits_per_byte
        decisions = np.zeros(len(scores), np.uint8)
        decisions[scores > self.highest] = _Decision.TOO_HIGH
        decisions[scores < self.lowest] = _Decision.TOO_LOW
        if not self.keep_repetitive:
            decisions[degenerate(batch.texts)] = _Decision.REPETITIVE
        decisions[blanks | np.isnan(scores)] = _Decision.BLANK  # it may hold only skipped markers
        groups = list(map(_group_name, _values(batch, records, self.by))) if self.by else None
        return _Judged(scores, decisions, groups)

    @cached_property
    def _vocabulary(self) -> SharedVocabulary | None:
        return SharedVocabulary.of([each.tokenizer for each in (self.model, self.against) if each])

    def _stored_scores(self, batch: Batch, values: list[Any], blanks: Array) -> Array:
        scores = np.full(len(values), np.nan)
        for record in np.flatnonzero(~blanks).tolist():
            with suppress(TypeError, ValueError, OverflowError):
                scores[record] = float(values[record])
            if not np.isfinite(scores[record]):
                raise InputError(f"{batch.where(record)}: field {self.reuse!r} holds no score")
        if self.model:
            self._check_scores(self.model, batch, scores)
        return scores

    def _check_scores(self, model: BatchScorer, batch: Batch, stored: Array) -> None:
        """Score a few records of each batch again, to see that the scores are this model's."""
        rated = np.flatnonzero(np.isfinite(stored))
        for record in np.unique(rated[[0, len(rated) // 2, -1]]) if len(rated) else ():
            [text] = batch.texts[record : record + 1]
            scores = (score_batch(model, each).bits_per_byte[0] for each in _originals(text))
            if not any(abs(x - stored[record]) <= _TOLERANCE * (1 + x) for x in scores):
                raise InputError(
                    f"{batch.where(record)}: {self.reuse} is not this model's score; "
                    "name the model and options that scored it, or none"
                )


def _originals(text: bytes) -> Iterator[Batch]:
    """What a scored record may have been: a record or a whole file, and before a CSV's `'`."""
    for unmarked in dict.fromkeys([text, text.removeprefix(b"'")]):
        for ending, closed in ((b"", True), (b"\n", False), (b"", False)):
            yield Batch(Texts.of_bytes([unmarked + ending]), closed)


def _values(batch: Batch, records: list[dict[str, Any]], field: str) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(find_field(record, field) for record in records)
    except RecordError as error:
        raise InputError(f"{batch.where(len(values))}: {error}") from None
    return values


def _group_name(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


@dataclass(frozen=True)
class FilterReport:
    """How many records `Model.filter` kept, and how many it dropped for each reason.

    Examples:
        >>> _ = Path("lines.txt").write_text("zebra quagga\\nthe cat sat\\n")
        >>> report = model.filter("lines.txt", "best.txt", keep=0.5)
        >>> report.records, report.kept, report.too_high
        (2, 1, 1)
    """

    records: int
    kept: int
    dropped: int
    share_kept: float
    blank: int
    repetitive: int
    too_low: int
    too_high: int
    cut_off: float | None
    """The highest score that could stay. Groups that are cut by `keep` each have their own."""
    groups: dict[str, "FilterReport"] | None = None

    @classmethod
    def of(cls, decisions: Array, cut_off: float) -> "FilterReport":
        kept, blank, repetitive, too_low, too_high = decisions.tolist()
        records = int(decisions.sum())
        limit = float(cut_off) if np.isfinite(cut_off) else None
        share = kept / max(records, 1)
        return cls(
            records, kept, records - kept, share, blank, repetitive, too_low, too_high, limit
        )


class _GroupCounts:
    """Numbers the groups as they appear, and counts each one's decisions."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.decisions = np.zeros((1, len(_Decision)), np.int64)

    def entries(self, judged: _Judged) -> Array:
        entries = np.zeros(len(judged.scores), ENTRY)
        entries["score"], entries["decision"] = judged.scores, judged.decisions
        if judged.groups:
            numbers = self.numbers
            entries["group"] = [numbers.setdefault(name, len(numbers)) for name in judged.groups]
            if len(numbers) > MAX_GROUPS:
                raise InputError(f"--by gives more than {MAX_GROUPS:,} groups")
            self.decisions = np.pad(
                self.decisions, ((0, len(numbers) - len(self.decisions)), (0, 0))
            )
        return entries

    def count(self, entries: Array) -> None:
        cells = entries["group"] * len(_Decision) + entries["decision"]
        self.decisions += np.bincount(cells, minlength=self.decisions.size).reshape(
            -1, len(_Decision)
        )


def plan_filtering(
    sources: Sequence[Source], output: Output, dropped: Output | None, inputs: Sequence[Path]
) -> tuple[list[Job], list[Job] | None]:
    """The jobs for the kept records, and for the dropped ones if they are wanted."""
    plan = partial(plan_jobs, sources, inputs=inputs, mirror=attrgetter("relative"), kinds=_kinds)
    jobs, rest = plan(output), None if dropped is None else plan(dropped)
    if rest:
        require(len(rest) == len(jobs), "-o and --dropped must both be files or both be folders")
        refuse_overwriting((), [job.path for job in (*jobs, *rest)])
        require(rest[0].path or jobs[0].path, "-o and --dropped cannot both be standard output")
    for job in (*jobs, *(rest or ())):
        check_formats(job.sources, job.path)
    return jobs, rest


def _kinds(job: Job) -> tuple[Kind, Kind | None]:
    """Lines of text may look like anything, and an earlier output then does too."""
    source = job.sources[0]
    return kind_of_format(source.format), kind_of_file(source.file)


def filter_files(
    judge: Judge,
    keep: float | None,
    jobs: Sequence[Job],
    dropped_jobs: Sequence[Job] | None,
    reading: Reading,
) -> FilterReport:
    """With `keep`, a first pass scores everything onto disk, to find one cut-off for all files."""
    counts = _GroupCounts()
    with ExitStack() as stack:
        sources = [source for job in jobs for source in job.sources]
        stamps = {}
        if keep is None:
            limits, decide = np.array(judge.highest), partial(_by_thresholds, judge, counts)
        else:
            saved = dict(zip(sources, stack.enter_context(rereadable(sources)), strict=True))
            jobs = [job._replace(sources=[saved[source] for source in job.sources]) for job in jobs]
            stamps = {source: _stamp(source) for source in saved.values()}
            spool = stack.enter_context(temporary_file())
            batches = read_sources(list(saved.values()), first_pass(reading), "Scoring")
            cutoffs = _rank(map_anywhere(judge, batches), keep, counts, spool)
            limits, decide = cutoffs.scores, partial(_by_cutoffs, spool, cutoffs)
            spool.seek(0)
        for number, job in enumerate(jobs):
            with ExitStack() as outputs:
                paths = [job.path, *([dropped_jobs[number].path] if dropped_jobs else [])]
                kept, *rest = (outputs.enter_context(open_copier(path, reading)) for path in paths)
                for batch, entries in decide(read_sources(job.sources, reading, "Filtering")):
                    counts.count(entries)
                    kept.add(batch, entries["decision"] == _Decision.KEPT)
                    for copier in rest:
                        copier.add(batch, entries["decision"] != _Decision.KEPT)
                for source in job.sources:
                    if stamps and stamps[source] != _stamp(source):
                        raise InputError(f"{source.name} changed between the two passes")
    return _report(counts, np.broadcast_to(limits, len(counts.decisions)))


def _stamp(source: Source) -> tuple[int, int]:
    status = source.file.stat()
    return status.st_size, status.st_mtime_ns


def _rank(
    judged: Iterable[_Judged], keep: float, counts: _GroupCounts, spool: BinaryIO
) -> _Cutoffs:
    """The share is of the records that have text, and only those with no other fault compete."""
    for part in judged:
        entries = counts.entries(part)
        counts.count(entries)
        spool.write(entries.tobytes())
    with_text = counts.decisions.sum(axis=1) - counts.decisions[:, _Decision.BLANK]
    quotas = np.minimum(keep * with_text, counts.decisions[:, _Decision.KEPT])
    counts.decisions[:] = 0
    return find_cutoffs(spool, _apportioned(quotas, spool))


def _apportioned(quotas: Array, spool: BinaryIO) -> Array:
    """Round each group's quota so that the total is kept, which small groups would lose.

    The largest remainders round up, and among equal ones those with the best next record.
    """
    wanted = quotas.astype(np.int64)
    remainders = (quotas - wanted).round(9)
    next_best = np.zeros(1)
    if len(quotas) > 1:
        next_best = find_cutoffs(spool, wanted + (remainders > 0)).scores
    wanted[np.lexsort((next_best, -remainders))[: int(remainders.sum() + 0.5)]] += 1
    return wanted


def _by_thresholds(
    judge: Judge, counts: _GroupCounts, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Array]]:
    waiting = deque[Batch]()

    def noted(batch: Batch) -> Batch:
        waiting.append(batch)
        return batch

    for judged in map_anywhere(judge, map(noted, batches)):
        yield waiting.popleft(), counts.entries(judged)


def _by_cutoffs(
    spool: BinaryIO, cutoffs: _Cutoffs, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Array]]:
    for batch in batches:
        entries = np.frombuffer(spool.read(len(batch.texts) * ENTRY.itemsize), ENTRY).copy()
        if len(entries) < len(batch.texts):
            raise InputError("an input grew between the two passes")
        competing = np.flatnonzero(entries["decision"] == _Decision.KEPT)
        stays = apply_cutoffs(cutoffs, entries["score"][competing], entries["group"][competing])
        entries["decision"][competing[~stays]] = _Decision.TOO_HIGH
        yield batch, entries


def _report(counts: _GroupCounts, limits: Array) -> FilterReport:
    shared = limits[0] if (limits == limits[0]).all() else np.inf
    groups = {
        name: FilterReport.of(counts.decisions[number], limits[number])
        for name, number in counts.numbers.items()
    }
    return replace(FilterReport.of(counts.decisions.sum(axis=0), shared), groups=groups or None)


def find_cutoffs(entries: BinaryIO, wanted: Array) -> _Cutoffs:
    """Select the `wanted[g]`-th lowest score of each group by radix, a few bits a pass."""
    bits = 16 if len(wanted) <= 32 else 8 if len(wanted) <= 8192 else 4
    prefixes, left = np.zeros(len(wanted), np.uint64), wanted.copy()
    for shift in range(64 - bits, -1, -bits):
        counts = np.zeros(len(wanted) << bits, np.int64)
        for keys, groups in _sortable(entries):
            high = keys >> np.uint64(shift)
            inside = high >> np.uint64(bits) == prefixes[groups]
            digits = (high[inside] & np.uint64((1 << bits) - 1)).astype(np.int64)
            counts += np.bincount(groups[inside] << bits | digits, minlength=len(counts))
        running = counts.reshape(len(wanted), -1).cumsum(axis=1)
        digits = (running < left[:, None]).sum(axis=1)
        left -= np.where(digits > 0, running[np.arange(len(wanted)), digits - 1], 0)
        prefixes = prefixes << np.uint64(bits) | digits.astype(np.uint64)
    scores = np.where(prefixes & _SIGN, prefixes ^ _SIGN, ~prefixes).view(np.float64)
    return _Cutoffs(np.where(wanted > 0, scores, -np.inf), left)


def apply_cutoffs(cutoffs: _Cutoffs, scores: Array, groups: Array) -> Array:
    """Mark the scores that stay. The earliest ties do, and `cutoffs.ties` counts them off."""
    kept: Array = scores < cutoffs.scores[groups]
    for position in np.flatnonzero(scores == cutoffs.scores[groups]).tolist():
        kept[position] = cutoffs.ties[groups[position]] > 0
        cutoffs.ties[groups[position]] -= 1
    return kept


def _sortable(entries: BinaryIO) -> Iterator[tuple[Array, Array]]:
    """The competing scores as integers in the same order, with their groups."""
    entries.seek(0)
    while data := entries.read(_AT_ONCE * ENTRY.itemsize):
        chunk = np.frombuffer(data, ENTRY)
        competing = chunk["decision"] == 0
        bits = (chunk["score"][competing] + 0.0).view(np.uint64)  # -0.0 becomes 0.0
        yield (
            np.where(bits & _SIGN, ~bits, bits | _SIGN),
            chunk["group"][competing].astype(np.int64),
        )
