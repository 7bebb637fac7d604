"""The one interface of every model, the optional protocols beside it, and the kinds by name."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import (
    Any,
    BinaryIO,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    cast,
    runtime_checkable,
)

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError
from tallylm._base.plugins import Registry
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer

BUILT_IN_KINDS = {
    "ram": "tallylm.models.ram:RamModel",
    "kn": "tallylm.models.kneser_ney:KneserNeyModel",
    "beam": "tallylm.models.beam:BeamModel",
    "token-clusters": "tallylm.models.weightless:TokenClusters",
    "bit-clusters": "tallylm.models.weightless:BitClusters",
    "gpt": "tallylm.models.neural.transformer:GptModel",
    "looped": "tallylm.models.neural.transformer:LoopedModel",
}
# These are stored like any other kind, but are not fitted on text.
ASSEMBLED_KINDS = {
    "hf": "tallylm.models.neural.pretrained:PretrainedModel",
    "mix": "tallylm.models.mixture:Mixture",
}


class State(Protocol):
    """The step path: one document, read a token at a time."""

    def next_log_probs(self) -> Array:
        """Natural logs over the whole vocabulary."""

    def push(self, token: int) -> None: ...

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""


class LanguageModel(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...

    def log_probs(self, docs: Documents) -> Array:
        """The batch path: the natural log of each token's probability, as float64."""

    def start(self) -> State:
        """A state with no context."""


@dataclass(frozen=True)
class Stored:
    """A model as a file holds it: JSON values and arrays."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)


class ModelKind(LanguageModel, Protocol):
    """A model class that `fit` and `load` can build."""

    default_tokens: ClassVar[str]
    default_docs: ClassVar[str]

    @classmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int) -> Self:
        """Any further keyword-only parameters are the kind's own options."""

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        """Raise `ValueError` or `KeyError` for anything that `stored` did not produce."""

    def stored(self) -> Stored: ...


@runtime_checkable
class Adjustable(Protocol):
    """A model with run-time settings."""

    @property
    def options(self) -> Mapping[str, Any]: ...

    def with_options(self, **options: Any) -> Self:
        """The same model under other settings. Names that it does not have are ignored."""


@runtime_checkable
class Describable(Protocol):
    def describe(self) -> Mapping[str, Any]:
        """Facts for `info`."""


@runtime_checkable
class RanksTokens(Protocol):
    def log_probs_and_hits(self, docs: Documents) -> tuple[Array, Array]:
        """`log_probs`, and whether each token was the likeliest, without whole distributions."""


PEAK_FLOOR = 1 / 32


class Peaks(NamedTuple):
    """Scores, and how sure the model was before each token."""

    log_probs: Array
    highest: Array  # the likeliest token's probability, or `PEAK_FLOOR` if that is more
    leaders: Array | None = None  # if they come cheap: the few likeliest tokens, best first
    leader_probs: Array | None = None


@runtime_checkable
class FindsPeaks(Protocol):
    """A model that can tell a mixture how sure it is, without whole distributions."""

    def peaks(self, docs: Documents) -> Peaks: ...


class Leaders(NamedTuple):
    log_probs: Array
    tokens: Array  # [places, count], best first, and then -1
    probs: Array


@runtime_checkable
class Proposes(Protocol):
    def leaders(self, docs: Documents, count: int, floor: float) -> Leaders:
        """Scores, and the likeliest tokens in each place. Those below `floor` may be left out."""


class Evidence(NamedTuple):
    """Each array is `[tokens, names]`."""

    names: Sequence[str]
    unit: Literal["bits", "share"]
    say: Array
    own: Array | None = None  # how often it had counted this token in this context
    totals: Array | None = None  # and any token
    sentences: Sequence[str] = ()
    """What a page says in place of each name. It fills in `{token}`, `{times}`, `{total}`, and
    `{1-3}` for the text from three tokens back to one."""
    backs_off: bool = False  # the sources are n-gram orders, and the longest that has a say decides

    def of(self, chosen: Array) -> "Evidence":
        own, totals = (None if each is None else each[chosen] for each in (self.own, self.totals))
        return self._replace(say=self.say[chosen], own=own, totals=totals)


@runtime_checkable
class Explains(Protocol):
    def evidence(self, docs: Documents) -> Evidence:
        """What each neuron, order or member had to say of each token."""


class Inspection(NamedTuple):
    tokens: Array  # [positions, count], as in `Leaders`
    probs: Array
    evidence: Evidence | None


@runtime_checkable
class Inspects(Protocol):
    """A model that explains a long text in little time and memory."""

    def lean_log_probs(self, docs: Documents) -> Array:
        """`log_probs`, with memory put before speed."""

    def inspect(self, docs: Documents, positions: Array, count: int, floor: float) -> Inspection:
        """`leaders` and `evidence` at these rising positions, at the cost of these alone."""


@runtime_checkable
class Reframable(Protocol):
    def over(self, tokenizer: Tokenizer) -> LanguageModel:
        """This model for a tokenizer with the same tokens and another kind of document."""


@runtime_checkable
class Updatable(Protocol):
    def check_updatable(self) -> None:
        """Raise `OptionError` if this very model cannot take more text."""

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int) -> Self:
        """A model of the old text and this. `tokenizer` is the old one, perhaps grown."""


class Adaptation(RanksTokens, Protocol):
    """Scores text in the order that it comes, and learns from each token after its score."""

    @property
    def every(self) -> int:
        """How many tokens it reads, at first, before it learns from them."""


@runtime_checkable
class Adapts(Protocol):
    def adapting(self) -> Adaptation:
        """A copy that learns. The model itself stays as it is."""


@runtime_checkable
class Borrows(Protocol):
    """A model that does not store all its weights."""

    def borrowed(self) -> Iterable[Array]: ...


@runtime_checkable
class Wired(Protocol):
    def wiring_settings(self) -> Mapping[str, Any]:
        """What its `fit` takes as `wiring`."""


@runtime_checkable
class WritesArpa(Protocol):
    def write_arpa(self, file: BinaryIO) -> None: ...


@runtime_checkable
class Converses(Protocol):
    """A pretrained model: it can end its own text, and may have a chat template."""

    @property
    def stop_tokens(self) -> Collection[int]: ...

    @property
    def chats(self) -> bool: ...

    def chat_tokens(self, prompt: str, system: str | None) -> list[int]:
        """The context in which it answers a user's turn."""


@runtime_checkable
class Attends(Protocol):
    """A state whose middle attention layer can be read and steered."""

    def steer_heads(self, temperatures: Array | None = None, flatness: float = 0.0) -> None:
        """Record attention from now on, at these temperatures and with a share spread evenly."""

    def attention(self, first_key: bool = False) -> Array | None:
        """`[heads, keys]`: the mean since the last call of either method, if there is any."""


ALL_TOKENS = -1


@runtime_checkable
class Groups(Protocol):
    """A state that can leave unlikely tokens in groups, which makes sampling cheap."""

    def outcomes(self, group: int, floor: float) -> tuple[Array, Array]:
        """Split `group`, first `ALL_TOKENS`, until no group left has probability `floor`.

        Only at a floor of 0 must it go all the way.
        Return int64 ids, negative for groups, and their float64 probabilities within `group`.
        A group's may be a bound from above, if what is in it is given as a share of that bound.
        Both arrays may be reused by the next call.
        """


def adjusted(model: LanguageModel, **options: Any) -> LanguageModel:
    """`model` under those of the run-time settings that it has."""
    if isinstance(model, Adjustable):
        return cast(LanguageModel, model.with_options(**options))
    return model


def find_kind(name: str, may_import: bool = True) -> type[ModelKind]:
    """The class behind a built-in name, an entry point or `module:Class`.

    A name read from a file must not run code of its own choosing. So without `may_import`, the
    module must be one that is imported already or that `$TALLYLM_PLUGINS` lists.
    """
    module, colon, _ = name.partition(":")
    trusted = module in sys.modules or module in os.environ.get("TALLYLM_PLUGINS", "").split(",")
    if colon and not (may_import or trusted):
        raise OptionError(
            f"its kind {name!r} is a plug-in; if you trust it, import {module} first "
            f"or set TALLYLM_PLUGINS={module}"
        )
    assembled = name in ASSEMBLED_KINDS
    kinds = Registry(
        "model kind", "tallylm.models", ASSEMBLED_KINDS if assembled else BUILT_IN_KINDS
    )
    return cast(type[ModelKind], kinds.find(name, ["restore"] if assembled else ["fit", "restore"]))
