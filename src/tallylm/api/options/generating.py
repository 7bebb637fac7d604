"""The options of the commands that continue a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from tallylm._base.errors import require
from tallylm._base.options import Options, Range
from tallylm.api.options.common import FileName, WindowOptions
from tallylm.decoding import Sampling
from tallylm.decoding.regulators.settings import Regulate
from tallylm.decoding.regulators.settings import Regulation as Regulation  # for its flags


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NextTokenOptions(WindowOptions):
    """The options of `Model.next_log_probs`.

    Attributes:
        prompt: The text so far.
    """

    prompt: str = field(default="", kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CursorOptions(Options):
    """The options of `Model.cursor`.

    Attributes:
        prompt: The text so far.
        recency: Let ram learn from the text so far, such as its names. Off by default.
    """

    prompt: str = field(default="", kw_only=False)
    recency: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WordCountOptions(Options):
    """The options of `Cursor.complete`.

    Attributes:
        k: How many words to offer, at most.
    """

    k: Annotated[int, Range(1, 1000)] = field(default=5, kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompleteOptions(WordCountOptions, CursorOptions):
    """The options of `complete`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GenerateOptions(Sampling):
    """The options of `generate`.

    Attributes:
        prompt: The text to continue.
        length: How many tokens to add. A pretrained model may end its text sooner, and a learned
            program always gives its whole answer.
        stop: End before the first place where the new text has this string.
        sentences: End after so many sentences, if that comes before the length.
        seed: The same seed gives the same text. By default, each run differs.
        recency: Let ram learn from the text as it writes. Off by default, since it feeds on its
            samples.
        chat: Take the prompt as a user's turn. On by default if the model has a chat template.
        system: A system prompt, such as `tallylm rules` prints.
        regulate: Watch for loops and drift, and rewind past them.
        anchors: A term that regulated text must hold to.
        trace: Record here what the regulators saw, for `tallylm trace`.
    """

    prompt: str = field(default="", kw_only=False)
    length: Annotated[int, Range(0)] = 200
    stop: str | Sequence[str] = ()
    sentences: Annotated[int | None, Range(1)] = None
    seed: int | None = None
    recency: bool | None = None
    chat: bool | None = None
    system: str | None = None
    regulate: Regulate = False
    anchors: str | Sequence[str] = ()
    trace: FileName | list[Any] | None = None

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def check(self) -> None:
        super().check()
        require(all(self.stops), "--stop takes a string that is not empty")
