"""`ram` learning from the text that it is scored on, each token only after its score."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm._kernels.hashing import new_map
from tallylm._runtime.parallel import map_shards
from tallylm.interface import TokenScores
from tallylm.models.ram.adam import AdamState, apply_gradient
from tallylm.models.ram.batch import Reader, score_sections, score_span
from tallylm.models.ram.features import COUNTS, NEW_TOKEN, NO_LINK, link_addresses, link_pairs
from tallylm.models.ram.member import Member
from tallylm.models.ram.paths import Walk, floored_log
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import NO_ADDRESS, Taps, addresses_of, ngram
from tallylm.text.documents import Documents

_MEMORY = 1 << 20  # the tables keep at least so many of the tokens that they have read
_SECTION = 1 << 19
_MIXER_STEP = 256  # tokens between two updates of the mixer
_RATE = 1.5e-4


class RamAdaptation:
    """Each table adds to its row what last followed the same address, in any document.

    The mixer learns too, since it was trained on tables that knew nothing of the text at hand.
    """

    every = 1

    def __init__(self, wiring: Wiring, members: Sequence[Member]) -> None:
        self._wiring = wiring
        self._members = [each.changed(mixer=each.network.mixer.copy()) for each in members]
        self._optimisers = [AdamState.for_mixer(each.network.mixer) for each in members]
        self._past = Documents.of([])

    def score_tokens(self, docs: Documents) -> TokenScores:
        found = score_sections(docs, _SECTION, self._wiring.reach, self._read)
        return TokenScores(floored_log(found[0]), found[1] <= found[0])

    def _read(self, new: Documents) -> Array:
        docs, first = Documents.join([self._past, new]), len(self._past.tokens)
        size = len(docs.tokens)
        self._past = docs.section(max(0, size - _MEMORY), size)
        readers = list(map_shards(partial(self._reader, docs), self._members))
        # The gradient is gathered while scoring, and applied once a whole span is scored.
        found, walks = np.ones((2, size)), list(map(Walk.gathering, self._optimisers))
        for start, stop in spans(size - first, _MIXER_STEP):
            score_span(readers, docs, (first + start, first + stop), "any likelier", found, walks)
            for reader, adam in zip(readers, self._optimisers, strict=True):
                apply_gradient(reader.network.mixer, adam, _RATE)
        return found

    def _reader(self, docs: Documents, member: Member) -> Reader:
        wiring, network, given = self._wiring, member.network, ~docs.predicted()
        features = member.read(docs, wiring)
        shape = len(wiring.counted), len(given)
        learned, novel = np.empty(shape, np.int32), np.zeros(shape, np.uint8)
        for table in range(len(learned)):
            addresses = addresses_of(wiring.taps, table, features.fields, features.history)
            addresses[given] = NO_ADDRESS  # overlapping windows must not count twice
            link_addresses(addresses, 0, new_map(len(given)), learned[table])
            first = np.flatnonzero(link_pairs(addresses, features.tokens) == NO_LINK)
            counts = network.tables.tallies(table, addresses[first], features.leaves[first])[0]
            novel[table, first] = NEW_TOKEN * (counts == 0)
            novel[table] |= COUNTS
            if order := wiring.continuation(table):
                longer = addresses_of(Taps.of([ngram(order)]), 0, features.fields, features.history)
                again = link_pairs(addresses ^ longer, features.tokens) != NO_LINK
                novel[table, again & (longer != NO_ADDRESS) & ~given] = 0
        return Reader(network, features._replace(learned=learned, novel=novel))
