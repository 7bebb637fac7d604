from collections import Counter

import numpy as np
import pytest

from tallylm import InputError
from tallylm.tables.counts import (
    Counts,
    KeyShape,
    Tap,
    Taps,
    addresses_of,
    count_keys,
    count_successors,
    leave_out,
    merge,
    token_field,
    types_within,
)
from tallylm.tables.packed import CHECK_BITS, SYMBOL_BITS, TOTAL_BITS, Tables, find_rows
from tallylm.tables.packing import pack
from tallylm.text.documents import Documents


def as_dict(counts):
    assert (counts.keys[1:] > counts.keys[:-1]).all()
    return dict(zip(counts.keys.tolist(), counts.tallies.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_any_sharding_merges_to_the_same_counts(seed):
    rng = np.random.default_rng(seed)
    keys = rng.zipf(1.3, 3000).astype(np.uint64)
    shards = np.split(keys.copy(), np.sort(rng.integers(0, 3000, seed)))
    assert as_dict(merge(map(count_keys, shards))) == Counter(keys.tolist())


def test_a_tally_never_wraps():
    full = Counts(np.array([7], np.uint64), np.array([2**32 - 1], np.uint32))
    with pytest.raises(InputError, match="too long"):
        merge([full, count_keys(np.array([7], np.uint64))])


def test_leaving_out_keeps_the_rest_of_the_rows_that_the_part_touches():
    keys = np.random.default_rng(0).integers(0, 4000, 3000).astype(np.uint64)
    rest = leave_out(count_keys(keys.copy()), count_keys(keys[:200].copy()), KeyShape(20, 3))
    touched = set((keys[:200] >> 3).tolist())
    assert as_dict(rest) == Counter(key for key in keys[200:].tolist() if key >> 3 in touched)


def test_addresses_are_equal_where_the_taps_read_the_same():
    docs = Documents.of(np.random.default_rng(0).integers(0, 4, (20, 30)))
    taps, history = Taps.of([[Tap(0, 1), Tap(0, 3, dropped=1)]]), docs.history()
    addresses = addresses_of(taps, 0, token_field(docs.tokens), history).tolist()
    tokens = docs.tokens.tolist()
    read = [(tokens[i - 1], tokens[i - 3] >> 1) if n >= 3 else None for i, n in enumerate(history)]
    assert len(set(zip(read, addresses, strict=True))) == len(set(read)) == len(set(addresses)) == 9
    assert addresses[read.index(None)] == 0


@pytest.mark.parametrize("symbols", [2, 65, 50_257, 2**24])
@pytest.mark.parametrize("address_bits", [32, 64])
@pytest.mark.parametrize("size", [0, 1, 5000])
def test_packed_rows_hold_what_was_counted(symbols, address_bits, size):
    rng = np.random.default_rng(size)
    pool = rng.integers(1, 2**64, 900, np.uint64)
    addresses = pool[rng.zipf(1.2, size) % 800]
    successors = rng.integers(0, symbols, size).astype(np.int32)
    shape = KeyShape.for_symbols(symbols, address_bits)
    counts = count_successors(addresses, np.arange(size), successors, shape)
    counts.tallies[:1] = 2**31
    tables = Tables.restore(Tables.join([pack(counts, shape)] * 2)._asdict(), 2)
    assert as_dict(tables.unpack(1)) == as_dict(counts)

    found = np.empty((len(pool), 2), np.int64)
    find_rows(tables, 1, pool, found, np.empty_like(found))
    stored = (counts.keys & np.uint64(2**shape.symbol_bits - 1)).tolist()
    for address, (start, stop) in zip(pool, found, strict=True):
        assert stored[start:stop] == sorted(set(successors[addresses == address].tolist()))


@pytest.mark.parametrize("address_bits", [18, 29, 40])
def test_a_narrow_table_keeps_whole_addresses_and_all_but_a_few_light_rows(address_bits):
    rng = np.random.default_rng(0)
    addresses = rng.integers(1, 2**64, 4000, np.uint64)[rng.zipf(1.1, 30_000) % 4000]
    symbols, shape = rng.integers(0, 200, 30_000).astype(np.int32), KeyShape(address_bits, 8)
    counts = count_successors(addresses, np.arange(30_000), symbols, shape)
    counted = as_dict(counts)
    tables = Tables.restore(pack(counts, shape, narrow=True)._asdict(), 1)
    kept = as_dict(tables.unpack(0))
    assert tables.layout[0, [CHECK_BITS, SYMBOL_BITS, TOTAL_BITS]].sum() == 32
    assert tables.shape(0) == shape
    assert kept.items() <= counted.items()
    assert sum(kept.values()) > 0.997 * 30_000
    expected = [
        counted[address >> 64 - address_bits << 8 | symbol]
        for address, symbol in zip(addresses.tolist(), symbols.tolist(), strict=True)
    ]
    assert np.mean(tables.tallies(0, addresses, symbols)[0] == expected) > 0.997


def test_types_are_the_variants_that_no_other_part_has():
    keys = np.random.default_rng(0).integers(0, 900, 600).astype(np.uint64)
    total, part = count_keys(keys.copy()), count_keys(keys[:200].copy())
    alone = Counter(key >> 3 for key in set(keys[:200].tolist()) - set(keys[200:].tolist()))
    assert +Counter(as_dict(types_within(total, part, 3))) == alone
    assert as_dict(types_within(total, total, 3)) == Counter(key >> 3 for key in set(keys.tolist()))
