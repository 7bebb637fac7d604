"""The one interface of every model, the optional protocols beside it, and the kinds by name."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    BinaryIO,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    runtime_checkable,
)

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError
from tallylm._base.plugins import Registry
from tallylm.text.documents import Documents
from tallylm.text.tokenizers import Tokenizer
from tallylm.text.tokenizers.words import LEAST_BYTES_FOR_A_WORD

if TYPE_CHECKING:
    from tallylm.search.genomes import Genome, Score, Space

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


@dataclass(frozen=True)
class Stored:
    """A model as a file holds it: JSON values and arrays."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)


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


class Adaptation(RanksTokens, Protocol):
    """Scores text in the order that it comes, and learns from each token after its score."""

    @property
    def every(self) -> int:
        """How many tokens it reads, at first, before it learns from them."""


class WiringProblem(Protocol):
    """A `tallylm.search` problem whose genomes are a model's wirings."""

    space: "Space"
    start: "Genome"
    final_fit_cost: float
    """Fitting the best wiring takes about so many times as long as set-up and one score."""
    kept_options: Mapping[str, Any]
    """What that fit takes beside `wiring`."""

    def score(self, genomes: Sequence["Genome"]) -> list["Score"]:
        """A genome's score depends on nothing but the genome."""

    def settings_of(self, genome: "Genome") -> Mapping[str, Any]:
        """What `fit` takes as `wiring`."""


class BatchScorer(Protocol):
    """All that scoring text needs: a `LanguageModel`, or the `tallylm.Model` around one."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def log_probs(self, docs: Documents) -> Array: ...


class LanguageModel(ABC):
    """A model over token ids. It must give `log_probs` and `start`; the rest has defaults."""

    tokenizer: Tokenizer
    reveals_text: bool = False
    """Whether it stores n-grams of its training text, which `info` then warns of."""
    pretrained: ClassVar[bool] = False
    """Whether it writes fluent text, which the regulators judge by meaning and not by words."""
    stop_tokens: Collection[int] = ()
    """The tokens at which generation ends."""
    chats: bool = False
    """Whether it has `chat_tokens`."""
    writes_arpa: ClassVar[bool] = False
    """Whether it has `write_arpa`."""

    @abstractmethod
    def log_probs(self, docs: Documents) -> Array:
        """The batch path: the natural log of each token's probability, as float64."""

    @abstractmethod
    def start(self) -> State:
        """The step path: a state with no context."""

    def stored(self) -> Stored:
        """All that `restore` needs, apart from the tokenizer."""
        raise OptionError("this kind of model cannot be saved")

    @classmethod
    def restore(cls, stored: Stored, tokenizer: Tokenizer) -> Self:
        """Raise `ValueError` or `KeyError` for anything that `stored` did not produce."""
        raise OptionError("this kind of model cannot be loaded")

    def borrowed(self) -> Iterable[Array]:
        """The weights that `stored` only names. They count towards its size and identity."""
        return ()

    def describe(self) -> Mapping[str, Any]:
        """Facts for `info`, as JSON values."""
        return {}

    def runtime_options(self) -> Mapping[str, Any]:
        """The settings that `with_options` can change, with their values."""
        return {}

    def with_options(self, **options: Any) -> Self:
        """The same model under other run-time settings. Names that it lacks are ignored."""
        return self

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self | None:
        """This model for the same tokens and another kind of document, if it can read those."""
        return None

    def evidence(self, docs: Documents) -> Evidence | None:
        """What each neuron, order or member contributed to each token, for `explain`."""
        return None

    def check_updatable(self) -> None:
        """Raise `OptionError` unless `updated` would work. It is called before text is read."""
        raise OptionError("this kind of model cannot be updated; fit it again")

    def updated(self, docs: Documents, tokenizer: Tokenizer, *, seed: int) -> Self:
        """A new model of the old text and this. `tokenizer` is the old one, perhaps grown."""
        raise NotImplementedError

    def adapting(self) -> Adaptation | None:
        """A copy that learns as it scores. Without one, `eval --adapt` calls `updated`."""
        return None

    def wiring_settings(self) -> Mapping[str, Any] | None:
        """What its `fit` takes as `wiring`, if it has one."""
        return None

    def write_arpa(self, file: BinaryIO) -> None:
        raise NotImplementedError

    def chat_tokens(self, prompt: str, system: str | None) -> list[int]:
        """The context in which it answers a user's turn."""
        raise NotImplementedError


class ModelKind(LanguageModel):
    """A model class that `tallylm.fit` can build."""

    Options: ClassVar[type[Any] | None] = None
    """A frozen dataclass of `fit`'s options. With `None`, keywords are passed on unchecked."""
    default_tokens: ClassVar[str] = "char"
    default_docs: ClassVar[str] = "file"
    bytes_for_a_word: ClassVar[int] = LEAST_BYTES_FOR_A_WORD
    """The memory that fitting needs for each word of the vocabulary."""
    repeats_across_threads: ClassVar[bool] = True
    """Whether the same seed gives the same model on any number of threads."""
    takes_checkpoint: ClassVar[bool] = False
    """Whether `fit` takes `checkpoint`, the path of a file from which a cut run resumes."""
    takes_extra_loss: ClassVar[bool] = False
    """Whether `fit` takes `extra_loss`, through which `--regulate` acts on a network."""
    searchable: ClassVar[bool] = False
    """Whether it has `wiring_problem`."""

    @classmethod
    @abstractmethod
    def fit(cls, docs: Documents, tokenizer: Tokenizer, *, seed: int) -> Self:
        """Any further keywords are the kind's options."""

    @classmethod
    def check_options(cls, **options: Any) -> None:
        """Raise `OptionError` for a bad value. It is called before text is read."""
        if cls.Options:
            cls.Options(**options)

    @classmethod
    def wiring_problem(
        cls,
        docs: Documents,
        tokenizer: Tokenizer,
        *,
        seed: int,
        from_random: bool,
        device: str | None,
        **options: Any,
    ) -> WiringProblem:
        """What `search` optimises. `options` are `fit`'s, and give the wiring to start from."""
        raise NotImplementedError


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


def with_defaults(kind: type) -> type[ModelKind]:
    """Give a class that does not inherit from `ModelKind` the defaults that it lacks."""
    for name, default in (vars(LanguageModel) | vars(ModelKind)).items():
        if not (issubclass(kind, LanguageModel) or name.startswith("_") or hasattr(kind, name)):
            setattr(kind, name, default)
    return kind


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
    return with_defaults(kinds.find(name, ["restore"] if assembled else ["fit", "restore"]))
