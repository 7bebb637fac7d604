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
"""Where a cell is. Its first number is its subject, such as a word."""
Options = Sequence[tuple[int, int]]
"""The values that a cell may take, each with its cost."""
Read = Callable[[Key, Options], int]
_Guess = tuple[int, dict[Key, int]]  # its cost, and its cells
_Beam = list[_Guess]

_BEAM, _SETTLED_BEAM = 400, 8
_SETTLES_AFTER = 300  # cases in a row that needed no new cell
_TRIES = 20_000  # runs for one case
_RECHECKED = 200  # cases, the latest first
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

        Where none can explain a case, all the cells about one subject are found again. If that
        fails too, the case is passed over. Easy cases should come first.
        """
        beam: _Beam = [(0, {})]
        explained: list[Case] = []
        missed = steady = 0
        for case in cases:
            width = _SETTLED_BEAM if steady > _SETTLES_AFTER else _BEAM
            survivors = _extended(beam, explains, case, width, _TRIES)
            steady = steady + 1 if survivors and survivors[0][1] is beam[0][1] else 0
            if survivors := survivors or _rethought(beam[0], explains, [case, *explained[::-1]]):
                beam = survivors
                explained.append(case)
            elif (missed := missed + 1) > _GIVE_UP_AFTER + len(explained) // 10:
                break
        self.erase()
        for key, value in beam[0][1].items():
            self.table.add(key, value)


def _rethought(best: _Guess, explains: Callable[[Case, Read], bool], cases: list[Case]) -> _Beam:
    """A guess made on too little can fill the beam, and push the right one out."""
    cost, cells = best
    for subject in dict.fromkeys(key[0] for key in reversed(cells)):
        beam = [(cost, {key: value for key, value in cells.items() if key[0] != subject})]
        for case in cases[:_RECHECKED]:
            beam = _extended(beam, explains, case, _BEAM, _TRIES // 10)
        if beam:
            return beam
    return []


def _extended(
    beam: _Beam, explains: Callable[[Case, Read], bool], case: Case, width: int, tries: int
) -> _Beam:
    def read(key: Key, options: Options) -> int:
        if key not in cells:
            raise EmptyCellError(key, options)
        return cells[key]

    turn = count()
    waiting = [(cost, next(turn), cells) for cost, cells in beam]
    survivors: _Beam = []
    for _ in range(tries):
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
