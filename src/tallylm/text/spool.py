"""Text that is read once and gone through several times, whatever its size."""

from collections.abc import Iterable, Iterator

import numpy as np

from tallylm import scratch
from tallylm.arrays import Array
from tallylm.text.batches import Batch
from tallylm.text.documents import Documents, Texts
from tallylm.text.framing import frame
from tallylm.text.tokenizers import Framed, Unit


class Spool:
    """The texts of some batches, without their records' other fields."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._parts: list[tuple[Array, Array, bool, bool, bool]] = []
        self.size = 0  # bytes, with one for each end marker
        self.has_text = self.has_records = False
        for batch in batches:
            texts, filled = batch.texts, int(batch.texts.sizes.sum())
            bounds = np.array([texts.starts, texts.stops], np.min_scalar_type(len(texts.data)))
            flags = batch.closed, batch.one_line_each, batch.continues
            self._parts.append((scratch.keep(texts.octets), scratch.keep(bounds), *flags))
            self.size += filled + batch.closed * len(texts)
            self.has_text |= filled > 0
            self.has_records |= batch.closed

    def __iter__(self) -> Iterator[Batch]:
        return self.sample(len(self._parts))

    def sample(self, count: int) -> Iterator[Batch]:
        """About so many of the batches, from all over the text."""
        step = max(1, len(self._parts) // max(1, count))
        for octets, bounds, closed, one_line_each, continues in self._parts[::step]:
            texts = Texts(octets.tobytes(), *bounds.astype(np.int64))
            yield Batch(texts, closed, one_line_each=one_line_each, continues=continues)

    def framed(self, unit: Unit) -> "FramedSpool":
        return FramedSpool(self, unit)

    def rejoined(self, docs: Documents, unit: Unit) -> Documents:
        """The encoded text, with the pieces of each long file as one document again."""
        continues = [part[-1] for part in self._parts]
        if unit == "line" or not any(continues):
            return docs
        opens = ~np.repeat(continues, [part[1].shape[1] for part in self._parts])
        return Documents(docs.tokens, docs.offsets[np.append(opens, True)], docs.given[opens])


class FramedSpool:
    def __init__(self, spool: Spool, unit: Unit) -> None:
        self._spool, self._unit = spool, unit

    def __iter__(self) -> Iterator[Framed]:
        return (frame(batch, self._unit).framed for batch in self._spool)
