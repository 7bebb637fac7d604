"""A `ram` wiring as a genome. Each cluster is a slot for one neuron, and a wire is a tap."""

from dataclasses import replace

import numpy as np

from tallylm.models.ram.fields import Field
from tallylm.models.ram.wiring import MAX_NEURONS, Wiring, parse_taps
from tallylm.search.genomes import Genome, Neuron, Space, genome_of

_SPARE_COUNTED, _SPARE_RECENT = 18, 12
_RECALLS = (256, 48, 16)  # by the number of taps
_FAR, _NEAR = 65536, 128


def _taps() -> dict[str, float]:
    """Each tap that a search may choose, and how likely it is to."""
    odds = {str(back): 8 / back**1.7 for back in range(1, 17)}
    odds |= {f"1-{order}": 4 / order for order in (2, 3, 4, 5, 6, 8, 11, 16, 24)}
    for bits in (1, 2, 3, 4, 6, 8, 11):
        odds |= {f"{back}:{bits}": 0.5 / back for back in range(1, 7)}
        odds |= {f"1-{order}:{bits}": 0.12 for order in (2, 3, 4, 6, 10) if order * bits <= 24}
    odds |= {field.name.lower(): 1.5 for field in Field if field > Field.CODE}
    odds |= {f"shapes:{bits}": 0.8 for bits in (4, 8, 12, 16, 24)}
    return odds | {"word": 5, "brackets:4": 1, "brackets:8": 0.5, "once": 2, "once:256": 1}


def _implied(tap: str, others: str) -> bool:
    """Whether the other taps already read all that this one does."""
    own, known = parse_taps(tap), parse_taps(others)
    return bool(own) and all(
        any(
            other.distance == each.distance
            and (
                (other.field == each.field and other.dropped <= each.dropped)
                or (other.field, each.field) == (Field.TOKEN, Field.CODE)
            )
            for other in known
        )
        for each in own
    )


class Genes:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        recent = [taps for taps, *_ in wiring.recent]
        own = {tap: 0.2 for taps in (*wiring.counted, *recent) for tap in taps.split()}
        odds = own | _taps()
        self._taps = list(odds)
        room = MAX_NEURONS - 1 - wiring.neurons
        self.counted = len(wiring.counted) + min(_SPARE_COUNTED, room // 2)
        slots = self.counted + len(recent) + min(_SPARE_RECENT, room // 2)
        sizes = [(1, 1)] + [(0, 1)] * (slots - 1)
        self.space = Space(sizes, (0, 6), (1, 3), np.array(list(odds.values())))
        filled = dict(enumerate(wiring.counted)) | dict(enumerate(recent, self.counted))
        self.genome = genome_of(
            [set(map(self._taps.index, filled[slot].split()))] if slot in filled else []
            for slot in range(slots)
        )

    def slots(self, genome: Genome) -> dict[int, str | tuple[str, int, float, float]]:
        """The neuron in each filled slot, as a wiring spells it."""
        return {slot: self._neuron(slot, own[0]) for slot, own in enumerate(genome) if own}

    def wiring(self, genome: Genome) -> Wiring:
        neurons = dict.fromkeys(self.slots(genome).values())
        counted = tuple(own for own in neurons if isinstance(own, str))
        recent = tuple(own for own in neurons if not isinstance(own, str))
        return replace(self._wiring, counted=counted, recent=recent)

    def _neuron(self, slot: int, wires: Neuron) -> str | tuple[str, int, float, float]:
        taps, known = [self._taps[wire] for wire in wires], self._wiring.recent
        for tap in list(taps):
            if _implied(tap, " ".join(other for other in taps if other != tap)):
                taps.remove(tap)
        if slot < self.counted:
            return " ".join(sorted(taps))
        if slot - self.counted < len(known) and (wires,) == self.genome[slot]:
            return known[slot - self.counted]
        taps = sorted(tap for tap in taps if not tap.startswith("once"))
        return " ".join(taps), _RECALLS[min(len(taps), 2)], _FAR, _NEAR
