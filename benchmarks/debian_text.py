"""A large, varied text from Debian packages: `python -m benchmarks.debian_text OUT DEB...`."""

import gzip
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

PACKAGE_BYTES = 150_000_000
_RESERVED = re.compile(rb"<(/?s|unk)>")  # lmplz refuses these


def contents(path):
    if path.name.endswith(".tar.xz"):
        with tarfile.open(path, "r|xz") as archive:
            yield from (archive.extractfile(entry).read() for entry in archive if entry.isfile())
    elif path.name == "src.zip":
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    elif path.suffix == ".dz":
        yield gzip.decompress(path.read_bytes()).decode(errors="ignore").encode()
    else:
        packed = path.suffix == ".gz" and "testdata" not in path.parts
        yield gzip.decompress(path.read_bytes()) if packed else path.read_bytes()


def texts_of(package):
    """Its text files, but no generated index on one line."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        files = (p for p in sorted(Path(folder).rglob("*")) if p.is_file() and not p.is_symlink())
        for data in (data for path in files for data in contents(path)):
            is_text = b"\0" not in data and data.decode(errors="ignore").encode() == data
            if is_text and data.count(b"\n") > len(data) / 500:
                yield _RESERVED.sub(rb"[\1]", data.replace(b"\r", b"")).rstrip(b"\n") + b"\n"


if __name__ == "__main__":
    with Path(sys.argv[1]).open("wb") as output:
        for package in sys.argv[2:]:
            start = output.tell()
            for text in texts_of(package):
                output.write(text)
                if output.tell() - start > PACKAGE_BYTES:
                    break
            print(f"{package}: {(output.tell() - start) / 1e6:.0f} MB")
