"""Scoring files into files: every record, in order, with its fields and its scores."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tallylm import progress
from tallylm.corpus.outputs import Job, Output, open_output, plan_jobs, rereadable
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
from tallylm.errors import InputError
from tallylm.evaluation.scores import Scores, score_batch
from tallylm.interface import LanguageModel
from tallylm.parallel import map_shards
from tallylm.text.batches import Batch, Reading
from tallylm.text.readers import read_sources
from tallylm.text.sources import COMPRESSIONS, Source, format_of


def plan_scoring(
    sources: Sequence[Source], output: Output | None, inputs: Sequence[Path]
) -> list[Job]:
    return plan_jobs(sources, output, inputs, _scored_name)


def write_scores(model: LanguageModel, jobs: Sequence[Job], reading: Reading, prefix: str) -> None:
    def render(writer: Writer, batch: Batch) -> Any:
        added = score_batch(model, batch).columns(prefix)
        refuse_clashes(batch, added)
        return writer.render(batch, added)

    for sources, path in progress.track(jobs, "Files", len(jobs)) if len(jobs) > 1 else jobs:
        with ExitStack() as stack:
            writer: Writer = JsonWriter()
            if (form := path and format_of(path)) in ("csv", "tsv", "parquet"):
                sources = stack.enter_context(rereadable(sources))
                writer = _tabular_writer(form, sources, first_pass(reading), prefix)
            rendered = map_shards(
                partial(render, writer), read_sources(sources, reading, "Scoring")
            )
            writer.write(stack.enter_context(open_output(path)), rendered)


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
