import hashlib
import io
import shutil
from pathlib import Path

import pytest

import tallylm
from tallylm.tasks import datasets

from support import write


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_a_file_is_taken_from_its_archive_and_checked(form, here, monkeypatch):
    write("set/inner/a.txt", "data")
    name = shutil.make_archive("set", form, "set")
    archive = Path(name).read_bytes()
    member = "./" * (form == "gztar") + "inner/a.txt"
    files = {
        "good/a.txt": [f"{name}#{member}", hashlib.sha256(b"data").hexdigest()],
        "changed/a.txt": [f"{name}#{member}", "0"],
        "missing/a.txt": [f"{name}#b.txt", "0"],
    }
    monkeypatch.setattr(datasets, "FILES", files)
    monkeypatch.setattr(datasets, "user_cache_path", lambda name: here / "cache")
    monkeypatch.setattr(datasets.urllib.request, "urlopen", lambda *_, **__: io.BytesIO(archive))
    assert datasets.fetch("good/a.txt").read_text() == "data"
    for name, cause in (("changed", "checksum"), ("missing", "cannot download")):
        with pytest.raises(tallylm.InputError, match=cause):
            datasets.fetch(f"{name}/a.txt")
    assert [path.name for path in (here / "cache").iterdir()] == ["good"]


@pytest.mark.parametrize("home", ["missing", "unwritable"])
def test_a_download_needs_no_home(home, here, monkeypatch):
    def cache_folder(name):
        if home == "missing":
            raise RuntimeError("could not determine the home directory")
        return write("a-file", "") / name

    monkeypatch.setattr(datasets, "FILES", {"a.txt": [home, hashlib.sha256(b"data").hexdigest()]})
    monkeypatch.setattr(datasets, "user_cache_path", cache_folder)
    monkeypatch.setattr(datasets.urllib.request, "urlopen", lambda *_, **__: io.BytesIO(b"data"))
    assert datasets.fetch("a.txt").read_text() == "data"
