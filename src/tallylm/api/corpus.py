"""Filtering files, by a model or by the scores that they already hold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from tallylm._base.errors import require
from tallylm._io.files import Output, refuse_overwriting
from tallylm._runtime.parallel import Cluster, on_cluster
from tallylm.api.options import ReadOptions, as_paths, reading_with
from tallylm.corpus.filter import FilterReport, Judge, filter_files, plan_filtering
from tallylm.corpus.score import clear_stale
from tallylm.interface import BatchScorer
from tallylm.text.formats.outputs import Job
from tallylm.text.formats.readers import Inputs, list_sources


def filter_scored(
    files: Inputs,
    output: Output,
    *,
    keep: float | None = None,
    max_bits_per_byte: float | None = None,
    min_bits_per_byte: float | None = None,
    dropped: Output | None = None,
    by: str | None = None,
    prefix: str = "lm_",
    keep_repetitive: bool = False,
    cluster: Cluster | None = None,
    **options: Unpack[ReadOptions],
) -> FilterReport:
    """`Model.filter` on what `score_files` wrote, with no model."""
    judge = judge_of(
        None, None, prefix, by, keep_repetitive, keep, min_bits_per_byte, max_bits_per_byte
    )
    return filtered(judge, keep, files, output, dropped, cluster, options)


def judge_of(
    model: BatchScorer | None,
    against: BatchScorer | None,
    reused_prefix: str | None,
    by: str | None,
    keep_repetitive: bool,
    keep: float | None,
    least: float | None,
    most: float | None,
) -> Judge:
    lowest, highest = -math.inf if least is None else least, math.inf if most is None else most
    limits = (keep, most, least)
    require(limits != (None,) * 3, "give --keep, --max-bits-per-byte or --min-bits-per-byte")
    require(None in limits[:2], "give --keep or --max-bits-per-byte, not both")
    require(keep is None or 0 <= keep <= 1, "--keep takes a fraction from 0 to 1")
    require(lowest <= highest, "--min-bits-per-byte must be a number below --max-bits-per-byte")
    reuse = None if reused_prefix is None else f"{reused_prefix}bits_per_byte"
    return Judge(model, against, reuse, by, keep_repetitive, lowest, highest)


def filtered(
    judge: Judge,
    keep: float | None,
    files: Inputs,
    output: Output,
    dropped: Output | None,
    cluster: Cluster | None,
    options: ReadOptions,
) -> FilterReport:
    paths = as_paths(files)
    with reading_with(options, "line", paths) as reading, on_cluster(cluster):
        jobs, rest = plan_filtering(list_sources(paths, reading), output, dropped, paths)
        refuse_rejects_among([*jobs, *(rest or ())], options)
        reading = replace(reading, other_fields=[name for name in (judge.by, judge.reuse) if name])
        report = filter_files(judge, keep, jobs, rest, reading)
    clear_stale_outputs(jobs, output, paths)
    clear_stale_outputs(rest or (), dropped, paths)
    return report


def refuse_rejects_among(jobs: Sequence[Job], options: ReadOptions) -> None:
    if rejects := options.get("rejects"):
        refuse_overwriting((), [*(job.path for job in jobs), Path(rejects)])


def clear_stale_outputs(jobs: Sequence[Job], output: Output | None, inputs: Sequence[Path]) -> None:
    if output is not None and (mirrored := [job.path for job in jobs if job.mirrors and job.path]):
        clear_stale(Path(output), mirrored, inputs)
