import pytest

import tallylm
from tallylm.text.formats import sources

from support import prose


@pytest.fixture(scope="session")
def kn_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "kn.tally"
    tallylm.fit(prose()[:60_000], "kn", output=path)
    return path


@pytest.fixture
def kn(kn_file):
    return tallylm.load(kn_file)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, here):
    """So that every file is several batches."""
    monkeypatch.setattr(sources, "CHUNK_BYTES", 61)
