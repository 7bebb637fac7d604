"""The name, format and columns of a file of scored records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tallylm.corpus.columnar import ColumnarWriter, common_storage
from tallylm.corpus.outputs import rereadable
from tallylm.corpus.rejects import first_pass
from tallylm.corpus.writers import Columns, DelimitedWriter, JsonWriter, Writer, records_of
from tallylm.text.batches import Batch, Reading
from tallylm.text.readers import read_sources
from tallylm.text.sources import COLUMNAR, COMPRESSIONS, Source, format_of, without_compression


@contextmanager
def choosing_writer(
    path: Path | None, sources: Sequence[Source], reading: Reading, added: Columns
) -> Iterator[tuple[Writer, Sequence[Source]]]:
    """The writer that suits `path`, and the sources to read, since looking ahead spends a pipe."""
    if path and format_of(path) in ("csv", "tsv", *COLUMNAR):
        with rereadable(sources) as saved:
            yield _tabular_writer(path, saved, first_pass(reading), added), saved
    else:
        named_json = path is not None and without_compression(path).suffix.lower() == ".json"
        yield JsonWriter(keeps_array=named_json), sources


def scored_name(source: Source) -> Path:
    """Records keep their file's name, and plain text gains `.jsonl`."""
    name = source.relative
    if source.format != "text":
        return name
    if name.suffix.lower() in COMPRESSIONS:
        return name.with_name(f"{name.stem}.jsonl{name.suffix}")
    return name.with_name(f"{name.name}.jsonl")


def _tabular_writer(
    path: Path, sources: Sequence[Source], reading: Reading, added: Columns
) -> Writer:
    """A table needs all its columns before its first row, so this looks ahead."""
    form, batches = format_of(path), _telling_batches(sources, reading)
    if form in COLUMNAR:
        return ColumnarWriter(form, path, common_storage(batches), added)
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
