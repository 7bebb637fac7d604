"""Hidden choices: running a machine on empty tables, and trying each value where it needs one."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import TypeVar

from tallylm.ramnet.layers import RAMTable
from tallylm.ramnet.parts import Part

Case = TypeVar("Case")
Key = tuple[int, ...]
Options = Sequence[tuple[int, int]]
"""The values that a cell may take, each with its cost."""
Read = Callable[[Key, Options], int]

_BEAM, _SETTLED_BEAM = 400, 8
_SETTLES_AFTER = 300  # cases in a row that needed no new cell
_TRIES = 20_000  # runs for one case
_GIVE_UP_AFTER = 10  # more unexplained cases than a tenth of those explained


class EmptyCellError(Exception):
    """A machine has read a cell that holds nothing. Its arguments are the key and the options."""


class ChoiceTable(Part):
    """A table whose cells steer a machine, and are found from the machine's results alone."""

    def __init__(self, sizes: Sequence[int], values: int) -> None:
        self.table = RAMTable(sizes, values)

    def reader(self) -> Read:
        @cache
        def look_up(key: Key) -> int:
            return int(self.table.best(key)) if min(key) >= 0 else -1

        def read(key: Key, options: Options) -> int:
            if (value := look_up(key)) < 0:
                raise EmptyCellError(key, options)
            return value

        return read

    def learn(self, explains: Callable[[Case, Read], bool], cases: Iterable[Case]) -> None:
        """Keep the cheapest sets of cells that explain each case in turn, and write the best.

        A case that none can explain is passed over. Easy cases should come first.
        """
        beam: list[tuple[int, dict[Key, int]]] = [(0, {})]
        missed = steady = 0
        for seen, case in enumerate(cases):
            width = _SETTLED_BEAM if steady > _SETTLES_AFTER else _BEAM
            survivors = _extended(beam, explains, case, width)
            steady = steady + 1 if survivors and survivors[0][1] is beam[0][1] else 0
            beam, missed = survivors or beam, missed + (not survivors)
            if missed > _GIVE_UP_AFTER + (seen - missed) // 10:
                break
        self.erase()
        for key, value in beam[0][1].items():
            self.table.add(key, value)


def _extended(
    beam: list[tuple[int, dict[Key, int]]],
    explains: Callable[[Case, Read], bool],
    case: Case,
    width: int,
) -> list[tuple[int, dict[Key, int]]]:
    def read(key: Key, options: Options) -> int:
        if key not in cells:
            raise EmptyCellError(key, options)
        return cells[key]

    turn = count()
    waiting = [(cost, next(turn), cells) for cost, cells in beam]
    survivors: list[tuple[int, dict[Key, int]]] = []
    for _ in range(_TRIES):
        if not waiting or len(survivors) == width:
            break
        cost, _, cells = heapq.heappop(waiting)
        try:
            if explains(case, read):
                survivors.append((cost, cells))
        except EmptyCellError as empty:
            key, options = empty.args
            for value, price in options:
                heapq.heappush(waiting, (cost + price, next(turn), cells | {key: value}))
    return survivors
