"""Match models: the token that came next in a passage of the training text like the context."""

from tallylm._base.arrays import Array
from tallylm._kernels.integer_lanes import splat_integer
from tallylm._kernels.jit import inlined
from tallylm._kernels.lanes import store
from tallylm._kernels.memory import read
from tallylm.models.ram.mixer import Mixer, tally_rows
from tallylm.models.ram.text_index import LENGTH, PREDICTED
from tallylm.models.ram.workspace import Workspace, bounds_of, column_of, position_of, sides


@inlined
def tally_matches(
    matches: Array, leaves: Array, first: int, mixer: Mixer, work: Workspace, groups: int
) -> None:
    """The first tally is the length of the match, and the second is 1, on the predicted side."""
    size, tile = matches.shape[2], work.tile
    for match in range(len(matches)):
        rows = tally_rows(mixer, first + match)
        for group in range(groups):
            at, column = 3 * match * size + position_of(work, group), column_of(work, group)
            token, length = read(matches, at + PREDICTED * size), read(matches, at + LENGTH * size)
            below = splat_integer(read(leaves, max(token, 0))) < bounds_of(work, group)
            left, right = sides(work, group, below & (token >= 0))
            store(tile, rows[0] + column, left * length)
            store(tile, rows[1] + column, right * length)
            store(tile, rows[2] + column, left)
            store(tile, rows[3] + column, right)
