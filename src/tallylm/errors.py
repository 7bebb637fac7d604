"""What a user can get wrong. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class TallyError(Exception):
    """A mistake that the caller can correct."""


class OptionError(TallyError, ValueError):
    """An option is unknown, out of range or does not apply."""


class InputError(TallyError, ValueError):
    """Text cannot be read as asked."""


class ModelFileError(TallyError, ValueError):
    """A model file is missing, damaged or of another format."""


def require(condition: object, message: str) -> None:
    """Raise `OptionError` unless `condition` holds."""
    if not condition:
        raise OptionError(message)


@contextmanager
def needing_neural_extra(what: str) -> Iterator[None]:
    """Turn a failed import of the extra's packages into the command that installs them."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        raise OptionError(
            f"{what} needs {error.name}; in the project's folder, run: pip install '.[neural]'"
        ) from None
