"""Public data sets: found under `$TALLYLM_DATA` or in the user's cache, or else downloaded."""

import hashlib
import os
import urllib.request
from pathlib import Path

from platformdirs import user_cache_path

from tallylm.errors import InputError
from tallylm.files import replacing

_WIKITEXT = "https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data"
FILES = {
    "tinyshakespeare/input.txt": (
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "wikitext-2/wiki.train.tokens": (
        f"{_WIKITEXT}/wikitext-2/train.txt",
        "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
    ),
    "wikitext-2/wiki.valid.tokens": (
        f"{_WIKITEXT}/wikitext-2/valid.txt",
        "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    ),
    "wikitext-2/wiki.test.tokens": (
        f"{_WIKITEXT}/wikitext-2/test.txt",
        "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
    ),
}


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
        with urllib.request.urlopen(address, timeout=60) as response:
            data = response.read()
    except OSError as error:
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
