"""Reading CSV and TSV, as programs and spreadsheets write them."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, takewhile

import numpy as np

from tallylm._base import progress
from tallylm._base.errors import InputError
from tallylm.text.documents import Texts, normalised, without_line_ends
from tallylm.text.formats.records import (
    CHOOSING,
    BadRecord,
    Batch,
    Header,
    Reading,
    match_name,
    missing_field,
)
from tallylm.text.formats.sources import (
    Source,
    check_record_size,
    is_utf8,
    read_chunks,
    undecodable,
)

_MAX_CELL = 1 << 26
_MAX_TITLE_ROWS = 20
_SEPARATORS = {"csv": ",;\t|", "tsv": "\t,;|", "rawtsv": "\t"}


class _Lines:
    """The lines of a file, held from the first one that is not yet part of a batch."""

    def __init__(self, chunks: Iterator[bytes], source: Source) -> None:
        self._chunks, self._source, self.format = chunks, source, source.format
        self.held: list[bytes] = []
        self.first_number = 1

    def has(self, index: int) -> bool:
        while index >= len(self.held) and (chunk := next(self._chunks, None)) is not None:
            self.held += chunk.splitlines(keepends=True)
        return index < len(self.held)

    def read_on(self) -> bool:
        """Take the next chunk, if no line is held. At a pipe's pause, that has none either."""
        if not self.held:
            if (chunk := next(self._chunks, None)) is None:
                return False
            self.held += chunk.splitlines(keepends=True)
        return True

    def drop(self, lines: int) -> None:
        del self.held[:lines]
        self.first_number += lines

    def parse(self, index: int, separator: str, is_spaced: bool = False) -> tuple[list[str], int]:
        """The cells of the row that starts on this line, and the number of lines that it takes."""
        line = self.held[index].decode("utf-8", "surrogateescape").removeprefix("\ufeff")
        if '"' not in line or self.format == "rawtsv":
            cells = line.rstrip("\r\n").split(separator)
            return [cell.lstrip(" ") for cell in cells] if is_spaced else cells, 1

        def from_here() -> Iterator[str]:
            yield line
            following, size = count(index + 1), len(self.held[index])
            while self.has(later := next(following)):
                size += len(self.held[later])
                check_record_size(size, self._source, self.first_number + index, "row")
                yield self.held[later].decode("utf-8", "surrogateescape")

        reader = csv.reader(
            from_here(), delimiter=separator, skipinitialspace=is_spaced, strict=True
        )
        return next(reader), reader.line_num


def read_delimited(source: Source, reading: Reading) -> Iterator[Batch]:
    """A row with nothing in any cell is no record."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    lenient = reading.sets_aside
    lines = _Lines(read_chunks(source, reading.encoding, keep_mark=True, lenient=lenient), source)
    if not lines.has(0):  # as Spark saves a part with no rows
        return
    header, column = _find_header(lines, source, reading)
    held, empty_rows = lines.held, 0
    while True:
        rows, raw, numbers = [], [], []
        index, stop = 0, len(held)
        while index < stop:
            cells, taken, fault = _read_row(lines, index, header)
            record = held[index] if taken == 1 else b"".join(held[index : index + taken])
            if lenient and not is_utf8(record):
                fault = undecodable(reading.encoding)
            quoted_blank = len(cells) == 1 and record.strip()
            if not (quoted_blank or ("".join(cells).strip() if fault else any(cells))):
                empty_rows += 1
            elif fault:
                reading.on_bad_record(BadRecord(source, lines.first_number + index, fault, record))
            else:
                rows.append(cells)
                raw.append(record)
                numbers.append(lines.first_number + index)
            index += taken
        lines.drop(index)
        texts = without_line_ends(normalised(Texts.of(row[column] for row in rows)))
        records = partial(_as_records, header.names, rows)
        starts = np.array(numbers, np.int64)
        yield Batch(texts, True, source, starts, Texts.of_bytes(raw), False, records, header)
        if not lines.read_on():
            break
    if empty_rows and not reading.quiet:
        progress.notice(f"Passed over {empty_rows:,} empty rows in {source.name}.")


def _as_records(names: tuple[str, ...], rows: list[list[str]]) -> list[dict[str, str]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def _read_row(lines: _Lines, index: int, header: Header) -> tuple[list[str], int, str]:
    """Cells, lines taken, and what is wrong with the row, if anything."""
    width = len(header.names)
    try:
        cells, taken = lines.parse(index, header.separator, header.is_spaced)
        fault = "" if len(cells) == width else f"{len(cells)} cells under a header of {width}"
    except csv.Error as error:
        cells, taken, fault = ['"'], 1, f"a quotation mark is out of place ({error})"
    if lines.format == "tsv" and (fault or (taken > 1 and width > 1)):
        # Many TSV files use no quoting, which shows where each line is a whole row.
        spanned = lines.held[index : index + (1 if fault else taken)]
        if header.separator == "\t" and all(line.count(b"\t") == width - 1 for line in spanned):
            if fault:
                line = spanned[0].decode("utf-8", "surrogateescape")
                return line.rstrip("\r\n").split("\t"), 1, ""
            fault = (
                f"the next {taken} lines are one row if quotation marks count (--format csv) "
                f"and {taken} rows if they do not (--format rawtsv)"
            )
    return cells, taken, fault


def _find_header(lines: _Lines, source: Source, reading: Reading) -> tuple[Header, int]:
    """The first row that names the field, under whichever separator shows it.

    It must be the first full row of its width, or a mere cell that reads `text` would pass for one.
    """
    field = reading.field
    widest: list[str] = []
    full_rows = set()
    for index in takewhile(lines.has, range(_MAX_TITLE_ROWS)):
        for separator in _SEPARATORS[source.format]:
            try:
                names, taken = lines.parse(index, separator)
            except csv.Error:
                continue
            is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
            if is_spaced:
                with suppress(csv.Error):
                    names, taken = lines.parse(index, separator, is_spaced)
            widest = max(widest, names, key=len)
            name = None if (separator, len(names)) in full_rows else match_name(names, field)
            # An index column has no name, while a gap further in shows a row of group titles.
            named, width = sum(map(bool, names)), len(names)
            if all(names[1:-1]) and named >= max(width - 1, min(width, 2)):
                full_rows.add((separator, width))
            if name is not None:
                if names.count(name) > 1:
                    raise InputError(f"{source.name} has several columns named {name!r}")
                if index and not reading.quiet:
                    progress.notice(f"The header of {source.name} is on line {index + 1}.")
                raw = b"".join(lines.held[: index + taken])
                if not is_utf8(raw):
                    raise InputError(f"{source.name}, line 1: {undecodable(reading.encoding)}")
                lines.drop(index + taken)
                return Header(raw, _distinct(names), separator, is_spaced), names.index(name)
    raise InputError(f"{source.name}, line 1: {missing_field(widest, field)}; {CHOOSING}")


def _distinct(names: list[str]) -> tuple[str, ...]:
    """Number the repeats of a name, so that no column hides another."""
    distinct: list[str] = []
    for name in names:
        choices = (f"{name}.{repeat}" if repeat else name for repeat in count())
        distinct.append(next(choice for choice in choices if choice not in distinct))
    return tuple(distinct)
