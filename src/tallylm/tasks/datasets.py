"""Public data sets: found under `$TALLYLM_DATA` or in the user's cache, or else downloaded."""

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
from contextlib import suppress
from functools import cache, lru_cache
from http.client import HTTPException
from importlib import resources
from pathlib import Path

from platformdirs import user_cache_path

from tallylm._base import progress
from tallylm._base.errors import InputError
from tallylm._io.files import replacing

FILES: dict[str, list[str]] = json.loads(
    resources.files("tallylm.tasks").joinpath("datasets.json").read_bytes()
)
"""Each file's address and sha256. After a `#` comes its name inside an archive."""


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
    except (
        OSError,
        HTTPException,
        EOFError,
        KeyError,
        tarfile.TarError,
        zipfile.BadZipFile,
    ) as error:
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
