"""Finding and reading the files of public tasks."""

from collections.abc import Iterator
from pathlib import Path

from tallylm import datasets
from tallylm.errors import InputError
from tallylm.tasks.weightless.base import Location
from tallylm.text.batches import Reading
from tallylm.text.readers import read_inputs
from tallylm.text.sources import without_compression


def locate(data: Location | None, name: str) -> Path | None:
    """A public file, or the one of its name in the folder `data` or in its usual place below."""
    if data is None:
        return datasets.fetch(name)
    *folders, own = name.split("/")
    if not Path(data).is_dir():
        raise InputError(f"--data names no folder: {data}")
    places = [Path(data), *(Path(data, folder) for folder in folders), Path(data, *folders)]
    if name in datasets.FILES:  # as its makers lay it out
        places.append(Path(data, datasets.FILES[name][0].split("/")[-2]))
    paths = (path for place in places if place.is_dir() for path in sorted(place.iterdir()))
    return next((path for path in paths if without_compression(path).name.lower() == own), None)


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
    """Each line that is not blank, and its place for a message."""
    found = False
    for batch in read_inputs(path, Reading("line", format="text")):
        assert batch.lines is not None
        for number, line in zip(batch.lines.tolist(), batch.texts.strings(), strict=True):
            if line.strip():
                found = True
                yield line.strip(), f"{path}, line {number}"
    if not found:
        raise InputError(f"{path} holds no examples")
