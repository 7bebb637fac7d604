"""Unless it prunes, a fit gives the same model whatever memory the machine has."""

from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm._runtime import budget, scratch
from tallylm.models import common

from support import held_out_prose, prose


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ram", {}),
        ("ram", {"tokens": "word"}),
        ("ram-transformer", {}),
        ("token-clusters", {}),
    ],
)
def test_the_file_is_the_same_in_little_memory(kind, options, here, monkeypatch):
    text, files = prose()[:30_000] + prose()[5000:9000], []
    for memory in ("4G", "256M"):
        model = tallylm.fit(text, kind, memory=memory, output="m.tally", **options)
        files.append([Path("m.tally").read_bytes()])
        if kind == "ram":
            model.update(held_out_prose()[:3000] + "é中", memory=memory).save("m.tally")
            files[-1].append(Path("m.tally").read_bytes())
        monkeypatch.setattr(budget, "_HELD", 0)
        monkeypatch.setattr(budget, "_WORKING", 0.002)
        monkeypatch.setattr(scratch, "_CHUNK", 1500)
    assert files[0] == files[1]


def test_the_same_copies_are_found_in_any_number_of_passes(monkeypatch):
    rng = np.random.default_rng(0)
    phrases = rng.integers(50, size=(1500, 40))
    tokens = np.concatenate(
        [phrases[n, : rng.integers(30, 41)] for n in rng.integers(1500, size=6000)]
    )
    copies = common.later_copies(tokens, np.ones(50), -1)
    monkeypatch.setattr(common, "working_bytes", lambda: 100_000)
    assert 0 < copies.mean() < 1
    assert np.array_equal(common.later_copies(tokens, np.ones(50), -1), copies)


def test_the_ends_of_blocks_are_held_out():
    assert np.flatnonzero(common.held_out_mask(16, 2, 0.25)).tolist() == [6, 7, 14, 15]
