"""Public data sets: found under `$TALLYLM_DATA` or in the user's cache, or else downloaded."""

import hashlib
import io
import json
import os
import tarfile
import urllib.request
import zipfile
from functools import lru_cache
from http.client import HTTPException
from importlib import resources
from pathlib import Path

from platformdirs import user_cache_path

from tallylm.errors import InputError
from tallylm.files import replacing

FILES: dict[str, list[str]] = json.loads(
    resources.files(__name__).joinpath("files.json").read_bytes()
)
"""Each file's address and sha256. After a `#` comes its name inside an archive."""


def find(name: str) -> Path | None:
    """The file, if it is on this machine."""
    folders = [os.environ.get("TALLYLM_DATA"), user_cache_path("tallylm")]
    paths = (Path(folder) / name for folder in folders if folder)
    return next((path for path in paths if path.is_file()), None)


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
    path = user_cache_path("tallylm") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)
    return path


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
