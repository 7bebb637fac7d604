import numpy as np

from tallylm._kernels import hashing
from tallylm._kernels.hashing import map_get, map_setdefault, roll
from tallylm._kernels.jit import kernel
from tallylm.tables.counts import Taps, addresses_of, ngram, token_field
from tallylm.text.documents import Texts
from tallylm.text.sketch import Sketch
from tallylm.text.tokenizers.words import word_map


@kernel
def set_then_get(slots, keys, absent, found):
    for i in range(len(keys)):
        found[i] = map_setdefault(slots, keys[i], i + 1)
    return map_get(slots, keys[0]), map_get(slots, absent)


@kernel
def rolled(data, shift):
    state = np.uint64(0)
    for byte in data:
        state = roll(state, byte, np.uint64(shift))
    return state


def test_a_map_keeps_the_first_value_of_keys_that_share_a_slot():
    keys, found = np.array([5, 7, 5, 9, 7], np.uint64), np.zeros(5, np.int64)
    assert set_then_get(hashing.new_map(3), keys, np.uint64(11), found) == (1, 0)
    assert found.tolist() == [1, 2, 1, 4, 2]


def test_a_rolling_hash_depends_on_its_window_alone():
    a, b, c = (rolled(np.frombuffer(text, np.uint8), 16) for text in (b"xwxyz", b"wxyz", b"vxyz"))
    assert a == b != c


def test_the_hashes_that_model_files_store_do_not_change():
    tokens, history = np.array([3, 1, 4]), np.arange(3, dtype=np.int32)
    history.flags.writeable = False
    addresses = addresses_of(Taps.of([ngram(2)]), 0, token_field(tokens), history)
    sketch = Sketch.of(Texts.of(["short\n" + "ab" * 16 + "c"]), 39)
    words = word_map(Texts.of(["a-long-word"]), np.zeros(1))
    assert addresses.tolist() == [0, 0, 2424008057785409381]
    assert sketch.hashes.tolist() == [
        5920587377222472140,
        10013947279888498326,
        9457616875450248419,
    ]
    assert words.max() == 2763889284252174179
