"""What a user can get wrong. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {"neural": ("torch", "transformers"), "cluster": ("dask", "distributed")}


class TallyError(Exception):
    """A mistake that the caller can correct."""


class OptionError(TallyError, ValueError):
    """An option is unknown, out of range or does not apply."""


class InputError(TallyError, ValueError):
    """Text cannot be read as asked."""


class ModelFileError(TallyError, ValueError):
    """A model file is missing, damaged or of another format."""


class SpaceError(TallyError):
    """A job cannot fit in its memory, or on its disk."""


class ClusterError(TallyError):
    """A cluster cannot be reached, or cannot finish a job."""


class TallyWarning(UserWarning):
    """A job finished, but left something out or rests on doubtful input."""


def require(condition: object, message: str) -> None:
    """Raise `OptionError` unless `condition` holds."""
    if not condition:
        raise OptionError(message)


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a failed import of the extra's packages into the command that installs them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS[extra]:
            raise
        raise OptionError(
            f"{what} needs {error.name}; run: pip install {' '.join(_EXTRAS[extra])} "
            f"(or in the project's folder: pip install '.[{extra}]')"
        ) from None
