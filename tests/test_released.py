"""Files of every released format open, and give the scores that they gave."""

import json
from pathlib import Path

import pytest

import tallylm
from tallylm import ramnet
from tallylm.store import FORMAT_VERSION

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
