"""The options of the commands that continue a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from tallylm._base.options import Range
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
class GenerateOptions(Sampling):
    """The options of `generate`.

    Attributes:
        prompt: The text to continue.
        length: How many tokens to add. A pretrained model may end its text sooner, and a learned
            program always gives its whole answer.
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
    seed: int | None = None
    recency: bool | None = None
    chat: bool | None = None
    system: str | None = None
    regulate: Regulate = False
    anchors: str | Sequence[str] = ()
    trace: FileName | list[Any] | None = None
