"""Scoring files into files: every record, in order, with its fields and its scores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tallylm import __version__, progress
from tallylm.checkpoints import mark_of
from tallylm.corpus.outputs import Job, open_output, plan_jobs, rereadable
from tallylm.corpus.receipts import Receipt, keeping_rejects, kept_rejects
from tallylm.corpus.rejects import first_pass
from tallylm.corpus.writers import (
    DelimitedWriter,
    JsonWriter,
    ParquetWriter,
    Writer,
    arrow_rows,
    records_of,
    refuse_clashes,
)
from tallylm.errors import ClusterError, InputError
from tallylm.evaluation.scores import Scores, score_batch
from tallylm.files import Output
from tallylm.interface import LanguageModel
from tallylm.parallel import cluster_size, map_anywhere
from tallylm.text.batches import Batch, Reading, refuse
from tallylm.text.readers import read_sources
from tallylm.text.sources import COMPRESSIONS, Source, format_of

_FILES_AHEAD = 100  # so that one long file does not leave the other workers idle


def plan_scoring(
    sources: Sequence[Source], output: Output | None, inputs: Sequence[Path]
) -> list[Job]:
    return plan_jobs(sources, output, inputs, _scored_name)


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
    run = mark_of((__version__, identity(), prefix, reading.docs, reading.field, reading.encoding))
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
    with ExitStack() as stack:
        writer: Writer = JsonWriter()
        if (form := path and format_of(path)) in ("csv", "tsv", "parquet"):
            sources = stack.enter_context(rereadable(sources))
            writer = _tabular_writer(form, sources, first_pass(reading), prefix)
        render = partial(_render, model, writer, prefix)
        rendered = map_anywhere(render, read_sources(sources, reading, "Scoring"))
        writer.write(stack.enter_context(open_output(path)), rendered)


def _render(model: LanguageModel, writer: Writer, prefix: str, batch: Batch) -> Any:
    added = score_batch(model, batch).columns(prefix)
    refuse_clashes(batch, added)
    return writer.render(batch, added)


def _scored_name(source: Source) -> Path:
    """Records keep their file's name, and plain text gains `.jsonl`."""
    name = source.relative
    if source.format != "text":
        return name
    if name.suffix.lower() in COMPRESSIONS:
        return name.with_name(f"{name.stem}.jsonl{name.suffix}")
    return name.with_name(f"{name.name}.jsonl")


def _tabular_writer(form: str, sources: Sequence[Source], reading: Reading, prefix: str) -> Writer:
    """A table needs all its columns before its first row, so this looks ahead."""
    added = Scores.join([]).columns(prefix)
    batches = _telling_batches(sources, reading)
    if form == "parquet":
        return ParquetWriter(_common_schema(batches), added)
    names: dict[str, None] = {}
    separator = "\t" if form == "tsv" else ","
    for batch in batches:
        if batch.header and len(sources) == 1 and sources[0].format == form:
            separator = batch.header.separator
        for record in [batch.header.names] if batch.header else records_of(batch):
            names.update(dict.fromkeys(record))
    return DelimitedWriter(list(names), list(added), separator)


def _telling_batches(sources: Sequence[Source], reading: Reading) -> Iterator[Batch]:
    """Enough batches to show every field: the first of each file, but all of JSON Lines."""
    for source in sources:
        for batch in read_sources([source], reading):
            yield batch
            if source.format != "jsonl" and len(batch.texts):
                break


def _common_schema(batches: Iterator[Batch]) -> Any:
    import pyarrow as pa

    schema = None
    for batch in batches:
        own = arrow_rows(batch).schema
        try:
            schema = pa.unify_schemas([schema or own, own], promote_options="permissive")
        except pa.ArrowException as error:
            name = batch.source.name if batch.source else ""
            raise InputError(f"{name}: {error}; write JSON Lines, or to a folder") from None
    return schema or pa.schema([])
