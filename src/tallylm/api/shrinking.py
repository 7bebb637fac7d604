"""`shrink`, which prunes a back-off model to a size and quantises it."""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO, cast

from tallylm._base import progress
from tallylm._base.errors import require
from tallylm._base.options import takes
from tallylm._io.files import Output, refuse_overwriting
from tallylm._io.urls import as_path
from tallylm._runtime.budget import Size, bytes_in, limit_memory, size_text
from tallylm._runtime.parallel import limit_threads
from tallylm.api.loading import language_model
from tallylm.api.model import Model
from tallylm.api.options.fitting import ShrinkOptions
from tallylm.api.options.loading import ImportOptions
from tallylm.api.storage import check_model_destination, names_arpa, registered_name, size_of
from tallylm.models.kneser_ney import KneserNeyModel
from tallylm.models.kneser_ney.backoff import BackoffModel
from tallylm.models.kneser_ney.orders import frequencies, orders_of, trie_of
from tallylm.models.kneser_ney.pruning import pruned, ranked
from tallylm.models.kneser_ney.quantising import quantised

_HEADER_BYTES = 1536  # at most, of a .tally file of this kind
_NEAR_ENOUGH, _FIRST_GUESS = 0.99, 16  # of the size; bytes for an n-gram


@takes(ShrinkOptions)
def shrink(model: Model | Output, **keywords: Any) -> Model:
    """A small `kn` model: quantised, and with `size` pruned by relative entropy.

    Examples:
        >>> small = tallylm.shrink(model, output="small.tally", size="4K")
        >>> small.info()["bits"], Path("small.tally").stat().st_size <= 4096
        (8, True)
    """
    options = ShrinkOptions(model=model, **keywords)
    output = None if options.output is None else as_path(options.output)
    to_arpa = output is not None and names_arpa(output)
    bits = options.bits or (32 if to_arpa else 8)
    size = None if options.size is None else bytes_in(cast(Size, options.size))
    require(bits == 32 or not to_arpa, "an ARPA file is text, which --bits would not make smaller")
    require(bits < 32 or size is not None, "give --size, since nothing is quantised")
    if output:
        check_model_destination(output)
    loaded = language_model(model, "shrink", **options.values_of(ImportOptions))
    refuse_overwriting([loaded.path] if loaded.path else [], [output])
    core = cast(BackoffModel, loaded.core)
    require(isinstance(core, BackoffModel), "shrink takes a kn model, an ARPA file or a KenLM trie")
    origin = replace(loaded.origin, kind=registered_name(KneserNeyModel), sketch=None)

    def file_size(small: KneserNeyModel) -> int:
        if not to_arpa:
            return size_of(small, origin) + _HEADER_BYTES
        small.write_arpa(cast(BinaryIO, counter := _ByteCounter()))
        return counter.size

    with limit_memory(None, None), limit_threads(options.threads):
        keeping, count = _shrinker(core, bits)
        chosen = (
            keeping(count) if size is None else _largest_within(size, keeping, count, file_size)
        )
        small = Model(chosen, origin)
        loaded.check_files()
    if output:
        small.save(output)
    return small


def _shrinker(core: BackoffModel, bits: int) -> tuple[Callable[[int], KneserNeyModel], int]:
    """A function that gives the model with so many n-grams above order 1, and how many it has."""
    orders = orders_of(core.closed_trie())
    shares = frequencies(orders, core.tallies(), core.tokenizer.end)
    ranks, total = cache(lambda: ranked(orders, shares)), sum(len(o.probs) for o in orders[1:])

    def keeping(count: int) -> KneserNeyModel:
        kept, kept_shares = orders, shares
        if count < total:
            masks = [each < count for each in ranks()]
            kept = pruned(orders, masks)
            kept_shares = [shares[0], *(s[mask] for s, mask in zip(shares[1:], masks, strict=True))]
        ngrams = trie_of(kept) if bits == 32 else quantised(kept, kept_shares, bits)
        return KneserNeyModel.imported(core.tokenizer, ngrams)

    return keeping, total


def _largest_within(
    size: int,
    keeping: Callable[[int], KneserNeyModel],
    most: int,
    file_size: Callable[[KneserNeyModel], int],
) -> KneserNeyModel:
    """By the secant method, since the size is nearly linear in the count."""
    least = low_size = file_size(best := keeping(0))
    require(
        least <= size,
        f"its vocabulary alone needs --size {size_text(least)}; fit it with a lower --vocab-size",
    )
    low, high, slope = 0, most + 1, float(_FIRST_GUESS)
    aim = size * (1 + _NEAR_ENOUGH) / 2
    for _ in progress.track(iter(int, 1), "Pruning", None):
        if high - low == 1 or (low and low_size >= _NEAR_ENOUGH * size):
            break
        count = min(low + math.ceil(max(aim - low_size, 1) / slope), high - 1)
        found = file_size(model := keeping(count))
        slope = max(found - low_size, 1) / (count - low)
        if found <= size:
            best, low, low_size = model, count, found
        else:
            high = count
    return best


class _ByteCounter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += len(data)
        return len(data)
