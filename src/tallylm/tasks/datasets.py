"""The files of public data sets.

They are looked for under `$TALLYLM_DATA`, then in the user's cache, and else downloaded and
checked. `locate` looks in a task's `--data` folder instead, if one is given.
"""

import atexit
import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from http.client import HTTPException
from importlib import resources
from pathlib import Path

from platformdirs import user_cache_path

from tallylm._base import progress
from tallylm._base.errors import InputError
from tallylm._io.files import replacing
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import Reading
from tallylm.text.formats.sources import without_compression

FILES: dict[str, list[str]] = json.loads(
    resources.files("tallylm.tasks").joinpath("datasets.json").read_bytes()
)
"""Each file's address and sha256. After a `#` comes its name inside an archive."""

_FAILURES = (OSError, HTTPException, EOFError, KeyError, tarfile.TarError, zipfile.BadZipFile)

Location = str | os.PathLike[str]


def find(name: str) -> Path | None:
    """The file, if it is on this machine."""
    folders: list[str | Path | None] = [os.environ.get("TALLYLM_DATA")]
    with suppress(RuntimeError):  # a user with no home
        folders.append(user_cache_path("tallylm"))
    paths = (Path(folder) / name for folder in folders if folder)
    # Unlike `Path.is_file`, this does not raise in a folder that may not be read.
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def fetch(name: str) -> Path:
    """The file, downloaded into the cache if need be."""
    if path := find(name):
        return path
    address, sha256 = FILES[name]
    try:
        data = _contents(address)
    except _FAILURES as error:
        raise InputError(
            f"cannot download {address} ({error}); put it at $TALLYLM_DATA/{name}"
        ) from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise InputError(f"{address} does not have the expected checksum")
    path = _download_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)
    return path


def locate(data: Location | None, name: str) -> Path | None:
    """A public file, or the one of its name in the folder `data` or in its usual subfolder."""
    if data is None:
        return fetch(name)
    *folders, file_name = name.split("/")
    if not Path(data).is_dir():
        raise InputError(f"--data names no folder: {data}")
    candidates = [Path(data), *(Path(data, folder) for folder in folders), Path(data, *folders)]
    if name in FILES:  # as its makers lay it out
        candidates.append(Path(data, FILES[name][0].split("/")[-2]))
    paths = (path for each in candidates if each.is_dir() for path in sorted(each.iterdir()))
    return next((p for p in paths if without_compression(p).name.lower() == file_name), None)


def locate_pairs(data: Location | None, names: dict[str, str]) -> dict[str, tuple[Path, Path]]:
    """For each pattern whose files are there: its `{}` filled with `train`, and with `test`."""
    pairs = {}
    for name, pattern in names.items():
        train, test = (locate(data, pattern.format(part)) for part in ("train", "test"))
        if train and test:
            pairs[name] = train, test
        elif found := train or test:
            lacking = Path(pattern.format("test" if train else "train")).name
            raise InputError(f"{found} has no {lacking} beside it")
    if not pairs:
        example = Path(next(iter(names.values())).format("train")).name
        raise InputError(f"{data} holds none of this task's files, such as {example}")
    return pairs


def lines_of(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, and its file and number for a message."""
    found = False
    for batch in read_inputs(path, Reading("line", format="text")):
        assert batch.lines is not None
        for number, line in zip(batch.lines.tolist(), batch.texts.strings(), strict=True):
            if line.strip():
                found = True
                yield line.strip(), f"{path}, line {number}"
    if not found:
        raise InputError(f"{path} holds no examples")


def _download_folder() -> Path:
    try:
        folder = user_cache_path("tallylm")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return _temporary_folder()
    return folder


@cache
def _temporary_folder() -> Path:
    progress.notice("The cache folder cannot be written, so downloads last for this run only.")
    folder = tempfile.mkdtemp(prefix="tallylm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _contents(address: str) -> bytes:
    address, _, member = address.partition("#")
    if not member:
        return _download(address)
    if address.endswith(".zip"):
        return zipfile.ZipFile(io.BytesIO(_download(address))).read(member)
    with tarfile.open(fileobj=io.BytesIO(_download(address))) as archive:
        return (archive.extractfile(member) or io.BytesIO()).read()


@lru_cache(1)  # an archive gives many files in a row
def _download(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=60) as response:
        data: bytes = response.read()
    return data
