"""The options of the commands that go through a corpus."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from tallylm._base.errors import require
from tallylm._base.options import Range
from tallylm.api.options.common import FileName, Label, LabelOptions, ReadOptions, Seed

if TYPE_CHECKING:
    from tallylm.api.model import Model
    from tallylm.text.formats.readers import Inputs


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AnnotateOptions(ReadOptions):
    """What `score` and `classify` share.

    Attributes:
        output: A folder, or a file whose suffix names its format. By default, standard output.
        prefix: What the names of the new fields start with.
    """

    files: "Inputs" = field(kw_only=False)
    output: FileName | None = field(default=None, kw_only=False)
    prefix: str = "lm_"
    cluster: Any = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScoreFilesOptions(AnnotateOptions):
    """The options of `score`.

    Attributes:
        against: Also add the difference from this second model's bits a byte.
        recency: Let ram learn from the document as it reads. Off by default.
    """

    against: "Model | None" = None
    recency: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AnswerOptions(ReadOptions):
    """The options of `Model.answer`."""

    texts: "Inputs" = field(kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AnswerFilesOptions(AnnotateOptions):
    """The options of `answer`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _ChoiceOptions(ReadOptions):
    """Which labels a classifier gives.

    Attributes:
        top: Also list so many of the likeliest labels.
        among: Choose among these labels alone, whose probabilities then sum to 1.
    """

    top: Annotated[int | None, Range(1)] = None
    among: str | Sequence[str] | Sequence[Label] | None = None
    cluster: Any = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ClassifyOptions(_ChoiceOptions):
    """The options of `Classifier.classify`."""

    texts: "Inputs" = field(kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ClassifyFilesOptions(_ChoiceOptions, AnnotateOptions):
    """The options of `classify`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EvaluateLabelsOptions(LabelOptions):
    """The options of `eval` on a classifier."""

    texts: "Inputs" = field(kw_only=False)
    cluster: Any = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExplainLabelOptions(ReadOptions):
    """The options of `explain` on a classifier.

    Attributes:
        output: Write a page to this .html file.
        label: For a classifier, show what speaks for this label. By default, for the likeliest.
    """

    texts: "Inputs" = field(kw_only=False)
    output: FileName | None = field(default=None, kw_only=False)
    label: Label | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class KeepOptions(ReadOptions):
    """What every call that keeps some records shares.

    Attributes:
        files: Files or folders. With no `output`, a string is a document, and tables are read too.
        output: A file, a folder, or - for standard output.
        keep: Keep this share of the records that have text, the best first.
        min_length: Drop records of fewer characters.
        dropped: Save the rest here.
        reasons: Write each dropped record to this .jsonl file, with the reason and its score.
        by: Cut the records with each value of this field separately.
        prefix: What the names of the fields with reasons or earlier scores start with.
        keep_repetitive: Do not drop degenerate repetition.
    """

    files: "Inputs" = field(kw_only=False)
    output: FileName | None = field(default=None, kw_only=False)
    keep: float | None = None
    min_length: Annotated[int | None, Range(0)] = None
    dropped: FileName | None = None
    reasons: FileName | None = None
    by: str | None = None
    prefix: str = AnnotateOptions.prefix
    keep_repetitive: bool = False
    cluster: Any = None

    def check(self) -> None:
        require(0 <= (self.keep or 0) <= 1, "--keep takes a fraction from 0 to 1")
        for name in ("dropped", "reasons"):
            require(self.output is not None or not getattr(self, name), f"--{name} needs -o too")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FilterByLabelOptions(KeepOptions):
    """The options of `filter` on a classifier.

    Attributes:
        label: For a classifier, rank by the probability of this label, or of any of several.
        min_probability: Drop what has the label with a lower probability. Without --keep, 0.5.
    """

    label: Label | Sequence[str] | Sequence[Label] | None = None
    min_probability: Annotated[float | None, Range(0, 1)] = None

    @property
    def least_probability(self) -> float | None:
        return 0.5 if self.keep is None and self.min_probability is None else self.min_probability


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BitsOptions(KeepOptions):
    """The limits on a language model's scores.

    Attributes:
        max_bits_per_byte: Drop what scores above this.
        min_bits_per_byte: Drop what scores below this.
        max_perplexity: Drop what has a higher perplexity.
    """

    max_bits_per_byte: float | None = None
    min_bits_per_byte: float | None = None
    max_perplexity: Annotated[float | None, Range(0)] = None

    def check(self) -> None:
        super().check()
        require(
            self.keep is not None or self.min_length is not None or self.has_limits,
            "give --keep, --max-bits-per-byte, --min-bits-per-byte or --max-perplexity",
        )
        is_single = None in (self.keep, self.max_bits_per_byte)
        require(is_single, "give --keep or --max-bits-per-byte, not both")
        lowest, highest = self.bounds
        require(lowest <= highest, "--min-bits-per-byte must be a number below --max-bits-per-byte")

    @property
    def has_limits(self) -> bool:
        return (self.max_bits_per_byte, self.min_bits_per_byte, self.max_perplexity) != (None,) * 3

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest score that may stay."""
        least, most = self.min_bits_per_byte, self.max_bits_per_byte
        return -math.inf if least is None else least, math.inf if most is None else most


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FilterScoredOptions(BitsOptions, FilterByLabelOptions):
    """The options of `filter_scored`."""

    def check(self) -> None:
        if self.label is None:
            require(self.min_probability is None, "--min-probability needs --label")
            super().check()
        else:
            require(not self.has_limits, "--label ranks by probability; give --min-probability")
            KeepOptions.check(self)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FilterOptions(BitsOptions):
    """The options of `filter`.

    Attributes:
        against: Rank by the difference from this second model's score.
        reuse_scores: Use the scores or labels that the records already hold.
        recency: Let ram learn from the document as it reads. Off by default.
    """

    against: "Model | None" = None
    reuse_scores: bool = False
    recency: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SelectOptions(KeepOptions):
    """The options of `select`.

    Attributes:
        like: Examples of the records to find.
        keep: Keep this share of the records that have text, those most like the examples.
        seed: The same seed selects the same records.
    """

    like: "Inputs"
    seed: Seed = 0

    def check(self) -> None:
        super().check()
        require(self.keep is not None, "give --keep, the share of the records to select")
