"""Two ways to learn a choice that the examples do not show.

`ChoiceTable` runs a machine on empty cells, and tries each value where it needs one.

The rest picks among candidate answers by counting. Each question has some candidates, and each
candidate an address. A cell tallies how often each action was right for its candidates. The one
with the most confident cell answers; within a cell, the last one does.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np

from tallylm._base.arrays import Array
from tallylm._kernels.hashing import GOLDEN, finish, map_setdefault, mix, new_map
from tallylm._kernels.jit import inlined, int64, kernel
from tallylm._kernels.memory import read, trailing_zeros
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

Wire = TypeVar("Wire", bound=Hashable)

MAX_ACTIONS = 62  # with one more for the total, they are the bits of a signed word
_DOUBT = 1.5  # added to a cell's total, so that a rare cell is not trusted
_MOST_WIRES = 24


class EmptyCellError(Exception):
    """A machine has read a cell that holds nothing. Its arguments are the key and the options."""


class ChoiceTable(Part):
    """A table whose cells steer a machine, and are found from the machine's results alone.

    A machine is any function that calls `read(key, options)` for each choice that it makes. `key`
    is a tuple of whole numbers, and `options` lists the `(value, cost)` pairs that an empty cell
    may take.

    Args:
        sizes: For each number of a key, how many values it can take.
        values: How many values a cell can take.

    Examples:
        >>> from tallylm.ramnet import ChoiceTable
        >>> digits = [(digit, 0) for digit in range(10)]
        >>> def explains(case, read):
        ...     symbols, total = case
        ...     return sum(read((symbol,), digits) for symbol in symbols) == total
        >>> table = ChoiceTable([2], values=10)
        >>> table.learn(explains, [([0, 0], 6), ([0, 1], 10)])
        >>> table.reader()((1,), digits)
        7
    """

    def __init__(self, sizes: Sequence[int], values: int) -> None:
        self.table = RAMTable(sizes, values)

    def reader(self) -> Read:
        """The `read` function of the learned cells. An empty one raises `EmptyCellError`."""

        @cache
        def look_up(key: Key) -> int:
            return int(self.table.best(key)) if min(key) >= 0 else -1

        def read(key: Key, options: Options) -> int:
            if (value := look_up(key)) < 0:
                raise EmptyCellError(key, options)
            return value

        return read

    def learn(self, explains: Callable[[Case, Read], bool], cases: Iterable[Case]) -> None:
        """Fill the cells by beam search, so that `explains(case, read)` is true of the cases.

        The beam holds the cheapest sets of cells that explain each case in turn, so easy cases
        should come first. If none explains a case, all the cells whose keys share one first number
        are found again. If that fails too, the case is skipped.
        """
        beam: _Beam = [(0, {})]
        explained: list[Case] = []
        missed = steady = 0
        for case in cases:
            width = _SETTLED_BEAM if steady > _SETTLES_AFTER else _BEAM
            survivors = _extended(beam, explains, case, width, _TRIES)
            steady = steady + 1 if survivors and survivors[0][1] is beam[0][1] else 0
            if survivors := survivors or _relearned(beam[0], explains, [case, *explained[::-1]]):
                beam = survivors
                explained.append(case)
            elif (missed := missed + 1) > _GIVE_UP_AFTER + len(explained) // 10:
                break
        self.erase()
        for key, value in beam[0][1].items():
            self.table.add(key, value)


def _relearned(best: _Guess, explains: Callable[[Case, Read], bool], cases: list[Case]) -> _Beam:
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


class Candidates(NamedTuple):
    """A row for each candidate answer. A question is judged with its fold left out."""

    questions: Array  # int64[rows], rising: each row's question
    right: Array  # int64[rows]: a mask of the actions that give the right answer
    folds: Array  # int64[questions], rising
    actions: int


class BestAnswers(NamedTuple):
    """How confident the best answer to each question is so far, and whether it is right."""

    confidence: Array  # float64[questions]
    is_right: Array  # bool[questions]

    @classmethod
    def blank(cls, questions: int) -> "BestAnswers":
        return cls(np.zeros(questions), np.zeros(questions, np.bool_))

    @property
    def merit(self) -> float:
        """A Brier score, higher for the better: it rewards being right, and knowing when."""
        return float(self.confidence @ (2 * self.is_right - self.confidence))


def judge(rows: Candidates, addresses: Array, answers: BestAnswers) -> BestAnswers:
    """The best answers if one more neuron, with these addresses, may answer."""
    after = BestAnswers(answers.confidence.copy(), answers.is_right.copy())
    cells, count = _cells(rows, addresses)
    _judge(rows, cells, np.zeros((count, rows.actions + 1), np.int32), after)
    return after


def last_in_cell(rows: Candidates, addresses: Array) -> Array:
    """A mask of the rows that no later row of their question shares an address with."""
    return _cells(rows, addresses)[0] >= 0


def counted(rows: Candidates, addresses: Array) -> RAMTable:
    """The trained neuron that `judge` tried. Its last label tallies every row."""
    table, kept = RAMTable([2**64], rows.actions + 1), last_in_cell(rows, addresses)
    masks = rows.right[kept] | 1 << rows.actions
    row, action = np.nonzero(masks[:, None] >> np.arange(rows.actions + 1) & 1)
    table.add([addresses[kept][row]], action)
    return table


def best_actions(table: RAMTable, addresses: Array) -> tuple[Array, Array]:
    """Each row's best action, and how confident its cell is."""
    tallies = table.tallies([addresses])
    return tallies[:, :-1].argmax(1), tallies[:, :-1].max(1) / (tallies[:, -1] + _DOUBT)


def grow_wiring(
    merit_of: Callable[[list[Wire]], float],
    wires: Sequence[Wire],
    start: Sequence[Wire] = (),
    least_gain: float = 1.0,
) -> tuple[float, list[Wire]]:
    """Add or drop the wire that helps most, for as long as one does. Each costs `least_gain`."""
    wiring = list(start)
    merit = merit_of(wiring) - least_gain * len(wiring)
    for _ in range(_MOST_WIRES):
        moves = [[other for other in wiring if other != wire] for wire in wiring]
        moves += [[*wiring, wire] for wire in wires if wire not in wiring]
        merits = [merit_of(move) - least_gain * len(move) for move in moves]
        if max(merits, default=merit) <= merit:
            break
        merit, wiring = max(merits), moves[int(np.argmax(merits))]
    return merit, wiring


def _cells(rows: Candidates, addresses: Array) -> tuple[Array, int]:
    cells, asked_by = np.empty((2, len(addresses)), np.int64)
    return cells, _number_cells(addresses, rows.questions, new_map(len(cells)), asked_by, cells)


@kernel
def _number_cells(
    addresses: Array, questions: Array, numbers: Array, asked_by: Array, cells: Array
) -> int:
    """A row gets -1 if a later one of its question has the same address."""
    count = int64(0)
    for row in range(len(addresses) - 1, -1, -1):
        cell = map_setdefault(numbers, finish(mix(GOLDEN, addresses[row])), count)
        if cell == count:
            asked_by[count] = -1
            count += 1
        cells[row] = -1 if asked_by[cell] == questions[row] else cell
        asked_by[cell] = questions[row]
    return count


@inlined
def _tally(
    rows: Candidates, cells: Array, start: int, stop: int, change: int, tallies: Array
) -> None:
    for row in range(start, stop):
        mask = rows.right[row] | 1 << rows.actions if cells[row] >= 0 else 0
        while mask:
            tallies[cells[row], trailing_zeros(np.uint64(mask))] += change
            mask &= mask - 1


@kernel
def _judge(rows: Candidates, cells: Array, tallies: Array, answers: BestAnswers) -> None:
    _tally(rows, cells, 0, len(cells), 1, tallies)
    start = 0
    while start < len(cells):
        stop, fold = start, rows.folds[rows.questions[start]]
        while stop < len(cells) and rows.folds[rows.questions[stop]] == fold:
            stop += 1
        _tally(rows, cells, start, stop, -1, tallies)
        for row in range(start, stop):
            if cells[row] >= 0:
                origin, question = cells[row] * (rows.actions + 1), rows.questions[row]
                best = most = 0
                for action in range(rows.actions):
                    if read(tallies, origin + action) > most:
                        best, most = action, read(tallies, origin + action)
                confidence = most / (read(tallies, origin + rows.actions) + _DOUBT)
                if confidence >= answers.confidence[question]:
                    answers.confidence[question] = confidence
                    answers.is_right[question] = rows.right[row] >> best & 1
        _tally(rows, cells, start, stop, 1, tallies)
        start = stop
