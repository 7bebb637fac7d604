"""Scoring files into files: every record, in order, with its fields and its scores."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tallylm import __version__, budget, progress
from tallylm.checkpoints import mark_of
from tallylm.corpus.layouts import choosing_writer, scored_name
from tallylm.corpus.outputs import Job, open_output, plan_jobs
from tallylm.corpus.receipts import Receipt, keeping_rejects, kept_rejects
from tallylm.corpus.writers import (
    Writer,
    refuse_clashes,
)
from tallylm.errors import ClusterError
from tallylm.evaluation.scores import Scores, score_batch
from tallylm.files import Output
from tallylm.interface import LanguageModel
from tallylm.parallel import cluster_size, map_anywhere
from tallylm.text.batches import Batch, Reading, refuse
from tallylm.text.destinations import Kind, kind_of_format
from tallylm.text.readers import read_sources
from tallylm.text.sources import COLUMNAR, Source, format_of, without_compression

_FILES_AHEAD = 100  # so that one long file does not leave the other workers idle


def plan_scoring(
    sources: Sequence[Source], output: Output | None, inputs: Sequence[Path]
) -> list[Job]:
    jobs = plan_jobs(sources, output, inputs, scored_name, _kinds)
    _require_space(jobs)
    return jobs


def _kinds(job: Job) -> tuple[Kind, None]:
    form = job.path and format_of(job.path)
    return kind_of_format(form if form and form != "text" else "jsonl"), None


def _require_space(jobs: Sequence[Job]) -> None:
    """Scored records take at least the room of their inputs, unless they are packed."""
    needed, folder = 0, None
    for sources, path, mirrors in jobs:
        if not path or path != without_compression(path) or format_of(path) in COLUMNAR:
            continue
        if path.exists() and (mirrors or not path.is_file()):  # finished perhaps, or a device
            continue
        needed += sum(source.file.stat().st_size for source in sources if source.is_plain_file)
        folder = folder or next(each for each in path.absolute().parents if each.exists())
    if folder and needed > shutil.disk_usage(folder).free:
        raise budget.no_disk("the output", needed, folder)


def write_scores(
    model: LanguageModel,
    identity: Callable[[], object],
    jobs: Sequence[Job],
    reading: Reading,
    prefix: str,
) -> None:
    """A folder's finished files are skipped, if the model that made them had this `identity`.

    A cluster takes whole files where there are enough to go round, and else batches.
    """
    if not any(job.mirrors for job in jobs):
        for job in jobs:
            _write(model, job, reading, prefix)
        return
    for folder in {job.path.parent for job in jobs if job.path}:
        folder.mkdir(parents=True, exist_ok=True)
    options = prefix, reading.docs, reading.field, reading.encoding
    run = mark_of((__version__, identity(), *options))
    strict = reading.on_bad_record is refuse
    mirror = _Mirror(model, replace(reading, on_bad_record=refuse), strict, prefix, run)
    placed = (job._replace(path=job.path and job.path.absolute()) for job in jobs)
    spread = 0 < cluster_size() <= len(jobs) and all(job.sources[0].is_shared for job in jobs)
    done = map_anywhere(mirror, placed, _FILES_AHEAD) if spread else map(mirror, placed)
    skipped = 0
    for was_finished, ((source,), path, _) in zip(
        progress.track(done, "Files", len(jobs)), jobs, strict=True
    ):
        skipped += was_finished
        for record in kept_rejects(source, path) if path else ():
            reading.on_bad_record(record)
    if skipped:
        progress.notice(f"Skipped {skipped:,} of {len(jobs):,} files, which were finished.")


@dataclass(frozen=True, eq=False)
class _Mirror:
    model: LanguageModel
    reading: Reading
    strict: bool
    prefix: str
    run: str

    def __call__(self, job: Job) -> bool:
        """Whether the file was finished already."""
        (source,), path = job.sources, job.path
        assert path
        if not (path.parent.is_dir() and source.file.exists()):
            raise ClusterError(f"{source.name} and {path.parent} must be there for every worker")
        receipt = Receipt(source, path, self.run) if source.file.is_file() else None
        if receipt and receipt.holds():
            return True
        with keeping_rejects(path) as keep:
            reading = replace(self.reading, on_bad_record=refuse if self.strict else keep)
            _write(self.model, job, reading, self.prefix)
        if receipt:
            receipt.write()
        return False


def _write(model: LanguageModel, job: Job, reading: Reading, prefix: str) -> None:
    sources, path, _ = job
    added = Scores.join([]).columns(prefix)
    with choosing_writer(path, sources, reading, added) as (writer, sources):
        render = partial(_render, model, writer, prefix)
        rendered = map_anywhere(render, read_sources(sources, reading, "Scoring"))
        with open_output(path) as file:
            writer.write(file, rendered)


def _render(model: LanguageModel, writer: Writer, prefix: str, batch: Batch) -> Any:
    added = score_batch(model, batch).columns(prefix)
    refuse_clashes(batch, added)
    return writer.render(batch, added)
