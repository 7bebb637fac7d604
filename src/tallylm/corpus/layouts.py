"""The name, format and columns of a file of scored records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tallylm.corpus.outputs import rereadable
from tallylm.corpus.rejects import first_pass
from tallylm.corpus.writers import (
    Columns,
    DelimitedWriter,
    JsonWriter,
    ParquetWriter,
    Writer,
    arrow_rows,
    records_of,
)
from tallylm.errors import InputError
from tallylm.text.batches import Batch, Reading
from tallylm.text.readers import read_sources
from tallylm.text.sources import COMPRESSIONS, Source, format_of


@contextmanager
def choosing_writer(
    path: Path | None, sources: Sequence[Source], reading: Reading, added: Columns
) -> Iterator[tuple[Writer, Sequence[Source]]]:
    """The writer that suits `path`, and the sources to read, since looking ahead spends a pipe."""
    if (form := path and format_of(path)) in ("csv", "tsv", "parquet"):
        with rereadable(sources) as saved:
            yield _tabular_writer(form, saved, first_pass(reading), added), saved
    else:
        yield JsonWriter(), sources


def scored_name(source: Source) -> Path:
    """Records keep their file's name, and plain text gains `.jsonl`."""
    name = source.relative
    if source.format != "text":
        return name
    if name.suffix.lower() in COMPRESSIONS:
        return name.with_name(f"{name.stem}.jsonl{name.suffix}")
    return name.with_name(f"{name.name}.jsonl")


def _tabular_writer(
    form: str, sources: Sequence[Source], reading: Reading, added: Columns
) -> Writer:
    """A table needs all its columns before its first row, so this looks ahead."""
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
