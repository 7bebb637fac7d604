"""Files of every released format open, and give the scores that they gave."""

import json
from pathlib import Path

import pytest

import tallylm
from tallylm import ramnet
from tallylm._io import store
from tallylm._io.store import FORMAT_VERSION

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_files(version):
    stored = json.loads((RELEASED / str(version) / "expected.json").read_text())
    texts = stored["texts"]
    for name, expected in stored["bits_per_byte"].items():
        model = tallylm.load(RELEASED / str(version) / f"{name}.tally")
        scores = model.score(texts, recency=True).bits_per_byte
        assert scores == pytest.approx(expected["scores"], abs=1e-4)
        if "updated" in expected:
            scores = model.update(texts).score(texts).bits_per_byte
            assert scores == pytest.approx(expected["updated"], abs=1e-4)
    for name, (given, expected) in stored["ramnet"].items():
        part = ramnet.load(RELEASED / str(version) / f"ramnet-{name}.tally")
        assert list(map(list, part(given))) == expected


def names_in(value, path=""):
    """The path of every key in some JSON."""
    if isinstance(value, dict):
        return {
            n for key, x in value.items() for n in {f"{path}/{key}", *names_in(x, f"{path}/{key}")}
        }
    return {name for x in value for name in names_in(x, path)} if isinstance(value, list) else set()


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.tally")), ids=lambda path: path.stem)
def test_a_released_file_is_saved_under_the_names_that_it_had(path, tmp_path):
    """Many come from fields and attributes, so renaming one would change the format unseen."""
    load = ramnet.load if path.stem.startswith("ramnet") else tallylm.load
    load(path).save(tmp_path / "again.tally")
    before, after = store.read(path), store.read(tmp_path / "again.tally")
    assert before.arrays.keys() == after.arrays.keys()
    assert names_in(before.settings) <= names_in(after.settings)
