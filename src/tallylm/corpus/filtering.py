"""Filtering files: keep the records that a model finds most like its text."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tallylm.arrays import Array
from tallylm.corpus.copying import check_formats, open_copier
from tallylm.corpus.cutoffs import ENTRY, Cutoffs, apply_cutoffs, find_cutoffs
from tallylm.corpus.judging import Judge, Judged, Verdict
from tallylm.corpus.outputs import Job, plan_jobs, rereadable
from tallylm.corpus.rejects import first_pass
from tallylm.errors import InputError, require
from tallylm.files import Output, refuse_overwriting, temporary_file
from tallylm.parallel import map_anywhere
from tallylm.text.batches import Batch, Reading
from tallylm.text.destinations import Kind, kind_of_file, kind_of_format
from tallylm.text.readers import read_sources
from tallylm.text.sources import Source

MAX_GROUPS = 100_000


@dataclass(frozen=True)
class FilterReport:
    """How many records went which way."""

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
    def of(cls, verdicts: Array, cut_off: float) -> "FilterReport":
        kept, blank, repetitive, too_low, too_high = verdicts.tolist()
        records = int(verdicts.sum())
        limit = float(cut_off) if np.isfinite(cut_off) else None
        share = kept / max(records, 1)
        return cls(
            records, kept, records - kept, share, blank, repetitive, too_low, too_high, limit
        )


class _Ledger:
    """Numbers the groups as they appear, and counts each one's verdicts."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.verdicts = np.zeros((1, len(Verdict)), np.int64)

    def entries(self, judged: Judged) -> Array:
        entries = np.zeros(len(judged.scores), ENTRY)
        entries["score"], entries["verdict"] = judged.scores, judged.verdicts
        if judged.groups:
            numbers = self.numbers
            entries["group"] = [numbers.setdefault(name, len(numbers)) for name in judged.groups]
            if len(numbers) > MAX_GROUPS:
                raise InputError(f"--by gives more than {MAX_GROUPS:,} groups")
            self.verdicts = np.pad(self.verdicts, ((0, len(numbers) - len(self.verdicts)), (0, 0)))
        return entries

    def count(self, entries: Array) -> None:
        cells = entries["group"] * len(Verdict) + entries["verdict"]
        self.verdicts += np.bincount(cells, minlength=self.verdicts.size).reshape(-1, len(Verdict))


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
    ledger = _Ledger()
    with ExitStack() as stack:
        sources = [source for job in jobs for source in job.sources]
        stamps = {}
        if keep is None:
            limits, decide = None, partial(_by_thresholds, judge, ledger)
        else:
            saved = dict(zip(sources, stack.enter_context(rereadable(sources)), strict=True))
            jobs = [job._replace(sources=[saved[source] for source in job.sources]) for job in jobs]
            stamps = {source: _stamp(source) for source in saved.values()}
            spool = stack.enter_context(temporary_file())
            batches = read_sources(
                [saved[source] for source in sources], first_pass(reading), "Scoring"
            )
            cutoffs = _rank(map_anywhere(judge, batches), keep, ledger, spool)
            limits, decide = cutoffs.scores, partial(_by_cutoffs, spool, cutoffs)
            spool.seek(0)
        for number, job in enumerate(jobs):
            with ExitStack() as outputs:
                paths = [job.path, *([dropped_jobs[number].path] if dropped_jobs else [])]
                kept, *rest = (outputs.enter_context(open_copier(path, reading)) for path in paths)
                for batch, entries in decide(read_sources(job.sources, reading, "Filtering")):
                    ledger.count(entries)
                    kept.add(batch, entries["verdict"] == Verdict.KEPT)
                    for copier in rest:
                        copier.add(batch, entries["verdict"] != Verdict.KEPT)
                for source in job.sources:
                    if stamps and stamps[source] != _stamp(source):
                        raise InputError(f"{source.name} changed between the two passes")
    return _report(
        ledger, np.full(len(ledger.verdicts), judge.highest) if limits is None else limits
    )


def _stamp(source: Source) -> tuple[int, int]:
    status = source.file.stat()
    return status.st_size, status.st_mtime_ns


def _rank(judged: Iterable[Judged], keep: float, ledger: _Ledger, spool: BinaryIO) -> Cutoffs:
    """The share is of the records that have text, and only those with no other fault compete."""
    for part in judged:
        entries = ledger.entries(part)
        ledger.count(entries)
        spool.write(entries.tobytes())
    with_text = ledger.verdicts.sum(axis=1) - ledger.verdicts[:, Verdict.BLANK]
    quotas = np.minimum(keep * with_text, ledger.verdicts[:, Verdict.KEPT])
    ledger.verdicts[:] = 0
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
    judge: Judge, ledger: _Ledger, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Array]]:
    waiting = deque[Batch]()

    def noted(batch: Batch) -> Batch:
        waiting.append(batch)
        return batch

    for judged in map_anywhere(judge, map(noted, batches)):
        yield waiting.popleft(), ledger.entries(judged)


def _by_cutoffs(
    spool: BinaryIO, cutoffs: Cutoffs, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, Array]]:
    for batch in batches:
        entries = np.frombuffer(spool.read(len(batch.texts) * ENTRY.itemsize), ENTRY).copy()
        if len(entries) < len(batch.texts):
            raise InputError("an input grew between the two passes")
        competing = np.flatnonzero(entries["verdict"] == Verdict.KEPT)
        stays = apply_cutoffs(cutoffs, entries["score"][competing], entries["group"][competing])
        entries["verdict"][competing[~stays]] = Verdict.TOO_HIGH
        yield batch, entries


def _report(ledger: _Ledger, limits: Array) -> FilterReport:
    shared = limits[0] if (limits == limits[0]).all() else np.inf
    groups = {
        name: FilterReport.of(ledger.verdicts[number], limits[number])
        for name, number in ledger.numbers.items()
    }
    return replace(FilterReport.of(ledger.verdicts.sum(axis=0), shared), groups=groups or None)
