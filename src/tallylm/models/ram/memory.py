"""What fitting `ram` needs of memory and disk, and what it gives up to stay within them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from tallylm._base import progress
from tallylm._runtime import budget, scratch
from tallylm._runtime.budget import MEGABYTE
from tallylm.models.ram.counting import Text
from tallylm.models.ram.text_index import MAX_TOKENS, NO_INDEX, TextIndex
from tallylm.models.ram.wiring import Wiring
from tallylm.tables.packed import Tables
from tallylm.tables.packing import prune_to, pruned
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

_TABLES_SHARE = 0.5  # scoring reads them at random, so they must fit in memory
_INDEX_SHARE = 0.35  # the most of that which the text index takes
# Bytes that cannot be spilled.
BYTES_FOR_A_WORD = 1500
_FOR_A_TOKEN, _FOR_A_LINE, _FOR_A_LESSON = 4, 60, 100
_MOST_LESSON_TOKENS = 600_000
_VECTORS_OF_A_WORD, _MOST_VECTORS, _TO_LEARN_VECTORS = 20_000, 1300 * MEGABYTE, 40
_ON_DISK = 110  # bytes a token, beside the tables


def require_resources(docs: Documents, tokenizer: Tokenizer, forest: bool) -> None:
    """The steps that hold much follow each other, so the largest decides."""
    tokens, what = len(docs.tokens), f"ram on {len(docs.tokens):,} tokens"
    lines = len(docs) + int(scratch.histogram(docs.tokens, len(tokenizer))[tokenizer.end])
    steps = [
        _FOR_A_TOKEN * tokens + _FOR_A_LINE * lines,
        BYTES_FOR_A_WORD * len(tokenizer) * (1 + 2 * forest),
        _FOR_A_LESSON * min(tokens, _MOST_LESSON_TOKENS),
    ]
    vectors = forest and not tokenizer.by_letters
    lasting = min(_MOST_VECTORS, _VECTORS_OF_A_WORD * len(tokenizer)) + _TO_LEARN_VECTORS * tokens
    budget.require_memory(max(steps) + vectors * lasting, what)
    budget.require_disk(_ON_DISK * tokens, what)


def index_within_budget(text: Text, wiring: Wiring, earlier: TextIndex = NO_INDEX) -> TextIndex:
    """The index of the `earlier` text and this, or of as much of their end as may be held."""
    if not wiring.matches:
        return NO_INDEX
    counted = (text.docs.tokens[chunk] for chunk in scratch.chunks(text.counted))
    tokens = scratch.concatenate(chain([earlier.tokens()], counted), np.int32)
    limits, most = budget.active(), MAX_TOKENS
    if limits:
        each = 2 + sum(4 / stride for _, stride in wiring.matches)
        most = min(most, int(limits.total * _INDEX_SHARE / each))
    if len(tokens) > most:
        progress.warn(
            f"Long matches are sought in only the last {most:,} of {len(tokens):,} tokens."
            + " A larger --memory keeps more." * (most < MAX_TOKENS)
        )
    return TextIndex.build(tokens[-most:], wiring.matches, len(text.tokenizer))


def within_budget(
    wiring: Wiring, columns: Sequence[list[Tables]], members: int, taken: int = 0
) -> tuple[list[Tables], dict[str, int]]:
    """Join each column of tables. The last is the model's each, and the folds' lose what it loses.

    Also give the least count of an address that each pruned neuron still knows. `taken` is the
    size of the text index.
    """
    limits = budget.active()
    size = int((limits.total * _TABLES_SHARE - taken) / members) if limits else 1 << 62
    before = sum(table.nbytes for table in columns[-1])
    least = prune_to(columns[-1], size)
    for column in columns[:-1]:
        column[:] = map(pruned, column, least)
    cut = {name: count for name, count in zip(wiring.counted, least, strict=True) if count > 1}
    if cut:
        needed = (before * members + taken) / _TABLES_SHARE
        progress.warn(
            f"Pruned the tables from {budget.size_text(before)} to {budget.size_text(size)}: "
            f"{len(cut)} of {len(least)} neurons dropped their rarest addresses. "
            f"--memory {budget.size_text(needed)} keeps them all."
        )
    return list(map(Tables.join, columns)), cut


def least_counts(prunings: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The hardest pruning of each neuron."""
    return dict(
        sorted((pair for each in prunings for pair in each.items()), key=lambda pair: pair[1])
    )
