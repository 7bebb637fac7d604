"""What a user can get wrong. Each message is one line that names the cause."""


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
