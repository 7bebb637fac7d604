import hashlib
import os
from pathlib import Path

import pytest

# Numba notices edits to a kernel's own file only, so each state of the kernels gets its own cache.
ROOT = Path(__file__).parents[1]
sources = [path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py"))]
kernels = b"".join(text for text in sources if b"kernels.jit" in text or b"numba" in text)
state = hashlib.sha256(kernels + os.environ.get("NUMBA_BOUNDSCHECK", "").encode()).hexdigest()
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".cache" / "kernels" / state[:16])

import tallylm  # noqa: E402
from tallylm import cli as command_line  # noqa: E402

from support import prose  # noqa: E402


@pytest.fixture(scope="session")
def ram():
    return tallylm.fit(prose()[:60_000])


@pytest.fixture(scope="session")
def beam():
    return tallylm.fit(prose()[:60_000], "beam")


@pytest.fixture(scope="session")
def ram_file(ram, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "ram.tally"
    ram.save(path)
    return path


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(capsysbinary, here):
    """Run a command that must succeed, and return its output. `cli.err` holds the notices."""

    class Runner:
        def __call__(self, *arguments, status=0):
            actual = command_line.run([str(argument) for argument in arguments])
            out, self.err = (stream.decode() for stream in capsysbinary.readouterr())
            assert actual == status, self.err
            return out

        def refuses(self, *arguments):
            """The one line that a user's mistake gets."""
            self(*arguments, status=2)
            assert len(self.err.splitlines()) == 1
            return self.err

    return Runner()
