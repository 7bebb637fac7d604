"""Runs the supervised models that fastText saves, as `.bin` or `.ftz`.

`reader` parses a file. `features` and `subwords` turn a text into rows of the input matrix,
`matrix` sums those, and `output` turns their mean into probabilities.
"""

from typing import TYPE_CHECKING, Any

from tallylm.models.classifier.fasttext.header import is_fasttext_file

if TYPE_CHECKING:
    from tallylm.models.classifier.fasttext.model import FastTextModel

__all__ = ["FastTextModel", "is_fasttext_file"]


def __getattr__(name: str) -> Any:
    if name != "FastTextModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tallylm.models.classifier.fasttext.model import FastTextModel  # loads Numba

    return FastTextModel
