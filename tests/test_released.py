"""Files of every released format open, and give the scores that they gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm import ramnet
from tallylm._io import store
from tallylm._io.store import FORMAT_VERSION
from tallylm.interface import ASSEMBLED_KINDS, BUILT_IN_KINDS

RELEASED = Path(__file__).parent / "released"
PART_CALLS = json.loads((RELEASED / "1" / "ramnet.json").read_text())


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
    for name, (given, labels, probabilities) in stored["classifiers"].items():
        found = tallylm.load(RELEASED / str(version) / f"{name}.tally").classify(given)
        assert found.label.tolist() == labels
        assert found.probability == pytest.approx(probabilities, abs=1e-4)
    for name, (given, expected) in stored["ramnet"].items():
        part = ramnet.load(RELEASED / str(version) / f"ramnet-{name}.tally")
        assert list(map(list, part(given))) == expected
    for name, (given, expected) in stored["ramnet_programs"].items():
        model = ramnet.load(RELEASED / str(version) / f"ramnet-program-{name}.tally")
        assert list(map(list, model.answers(given))) == expected


@pytest.mark.parametrize("name", PART_CALLS)
def test_a_released_part_gives_the_output_that_it_gave(name):
    method, given, expected = PART_CALLS[name]
    part = ramnet.load(RELEASED / "1" / f"{name}.tally")
    assert np.array(getattr(part, method)(given)).tolist() == expected


def test_every_kind_of_model_is_in_a_file_of_the_newest_format():
    paths = (RELEASED / str(FORMAT_VERSION)).glob("*.tally")
    stored = {store.read(path).settings.get("kind") for path in paths}
    assert {*BUILT_IN_KINDS, *ASSEMBLED_KINDS, "classifier"} - stored == {"hf"}  # it holds a name


def test_every_kind_of_part_is_in_a_released_file():
    """A file names the class of each part, so renaming a class would lose it."""
    stored = "".join(json.dumps(store.read(path).settings) for path in RELEASED.glob("*/*.tally"))
    kinds = {name for name in ramnet.Part._kinds if ":" not in name and name[0] != "_"}
    only_inherited = {"Column", "Head", "Link", "Solver", "VotingAttention"}
    assert {name for name in kinds if f'"part": "{name}"' not in stored} == only_inherited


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
