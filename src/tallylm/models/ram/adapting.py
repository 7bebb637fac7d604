"""`ram` learning from the text that it is scored on, each token only after its score."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tallylm._base.arrays import Array, spans
from tallylm._kernels.hashing import new_map
from tallylm._runtime.parallel import map_shards
from tallylm.interface import TokenScores
from tallylm.models.ram.gate import Learner
from tallylm.models.ram.member import Member
from tallylm.models.ram.paths import Walk, floored_log, walk_paths
from tallylm.models.ram.reading import Reader, score_sections, score_span
from tallylm.models.ram.tape import link_addresses, read_tape
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.counts import NO_ADDRESS, addresses_of
from tallylm.text.documents import Documents

_MEMORY = 1 << 20  # the tables keep at least so many of the tokens that they have read
_SECTION = 1 << 19
_GATE_STEP = 256  # tokens between two lessons of the gate
_RATE = 2e-4


class RamAdaptation:
    """Each table adds to its row what last followed the same address, in any document.

    The gate learns too, since it was trained on tables that knew nothing of the text at hand.
    """

    every = 1

    def __init__(self, wiring: Wiring, members: Sequence[Member], recency: bool) -> None:
        self._wiring, self._recency = wiring, recency
        self._members = [each.changed(gate=each.network.gate.copy()) for each in members]
        self._learners = [Learner.for_gate(each.network.gate) for each in members]
        self._past = Documents.of([])

    def score_tokens(self, docs: Documents) -> TokenScores:
        found = score_sections(docs, _SECTION, self._wiring.reach, self._read)
        return TokenScores(floored_log(found[0]), found[1] <= found[0])

    def _read(self, new: Documents) -> Array:
        docs, first = Documents.join([self._past, new]), len(self._past.tokens)
        size = len(docs.tokens)
        self._past = docs.section(max(0, size - _MEMORY), size)
        readers = list(map_shards(partial(self._reader, docs), self._members))
        found, ignored = np.ones((2, size)), np.zeros(size)
        for start, stop in spans(size - first, _GATE_STEP):
            span = first + start, first + stop
            score_span(readers, docs, span, "own", found)
            runs = readers[0].runs_in(docs, span)
            for reader, learner in zip(readers, self._learners, strict=True):
                walk = Walk.learning(learner, _RATE)
                walk_paths(reader.network, reader.tape, runs, reader.bench, ignored, walk)
        return found

    def _reader(self, docs: Documents, member: Member) -> Reader:
        wiring, network, given = self._wiring, member.network, ~docs.predicted()
        tape = read_tape(docs, wiring, member.traits, network.tree, self._recency)
        learned = np.empty((len(wiring.counted), len(given)), np.int32)
        for table, links in enumerate(learned):
            addresses = addresses_of(wiring.taps, table, tape.fields, tape.history)
            addresses[given] = NO_ADDRESS  # overlapping windows must not count twice
            link_addresses(addresses, 0, new_map(len(given)), links)
        return Reader(network, tape._replace(learned=learned), self._recency)
