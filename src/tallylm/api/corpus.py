"""Scoring and filtering files, by a model or by the scores that they already hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tallylm._base.options import takes
from tallylm._io.files import Output, refuse_overwriting
from tallylm._runtime.parallel import on_cluster
from tallylm.api.options import FilterScoredOptions, ScoreFilesOptions
from tallylm.api.reading import as_paths, reading_with
from tallylm.corpus.score import clear_stale, plan_scoring, write_scores
from tallylm.interface import BatchScorer
from tallylm.text.formats.folders import list_sources
from tallylm.text.formats.outputs import Job
from tallylm.text.formats.readers import Inputs

if TYPE_CHECKING:  # imported on first use, so that scoring starts sooner
    from tallylm.corpus.filter import FilterReport


@takes(FilterScoredOptions)
def filter_scored(files: Inputs, output: Output, **keywords: Any) -> "FilterReport":
    """`Model.filter` on what `Model.score_files` wrote, with no model.

    Examples:
        >>> _ = Path("lines.txt").write_text("the cat sat\\nzebra quagga\\n")
        >>> model.score_files("lines.txt", "scored.jsonl")
        >>> tallylm.filter_scored("scored.jsonl", "best.jsonl", keep=0.5).kept
        1
    """
    options = FilterScoredOptions(files=files, output=output, **keywords)
    return filtered(options, None, None, reuse_scores=True)


def filtered(
    options: FilterScoredOptions,
    model: BatchScorer | None,
    against: BatchScorer | None,
    reuse_scores: bool,
) -> "FilterReport":
    """Copy the records that pass, and say how many went where."""
    from tallylm.corpus.filter import Judge, filter_files, plan_filtering

    reused = f"{options.prefix}bits_per_byte" if reuse_scores else None
    judge = Judge(model, against, reused, options.by, options.keep_repetitive, *options.bounds)
    paths, output, dropped = as_paths(options.files), options.output, options.dropped
    with reading_with(options, "line", paths) as reading, on_cluster(options.cluster):
        jobs, rest = plan_filtering(list_sources(paths, reading), output, dropped, paths)
        _refuse_rejects_among([*jobs, *(rest or ())], options.rejects)
        reading = replace(reading, other_fields=[name for name in (options.by, reused) if name])
        report = filter_files(judge, options.keep, jobs, rest, reading)
    clear_stale(jobs, output, paths)
    clear_stale(rest or (), dropped, paths)
    return report


def score_to_files(
    options: ScoreFilesOptions, model: BatchScorer, identity: Callable[[], object]
) -> None:
    """Write each record with its scores. `identity` tells this model's outputs from others'."""
    paths = as_paths(options.files)
    with reading_with(options, "line", paths) as reading, on_cluster(options.cluster):
        jobs = plan_scoring(list_sources(paths, reading), options.output, paths)
        _refuse_rejects_among(jobs, options.rejects)
        write_scores(model, identity, jobs, reading, options.prefix)
        clear_stale(jobs, options.output, paths)


def _refuse_rejects_among(jobs: Sequence[Job], rejects: Output | None) -> None:
    if rejects:
        refuse_overwriting((), [*(job.path for job in jobs), Path(rejects)])
