"""The options of the commands that make a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tallylm._base.errors import require
from tallylm._base.options import Options, Range
from tallylm.api.options.common import (
    FileName,
    Labels,
    Normalize,
    ReadOptions,
    Seed,
    Threads,
    names_in,
)
from tallylm.api.options.loading import ImportOptions
from tallylm.decoding.regulators.settings import Regulate
from tallylm.models.options import (
    BeamOptions,
    ClustersOptions,
    KneserNeyOptions,
    RamOptions,
    RamTransformerOptions,
    TransformerOptions,
)

if TYPE_CHECKING:
    from tallylm.api.model import Model
    from tallylm.text.formats.readers import Inputs


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LearnOptions(ReadOptions):
    """What every call that learns from text shares.

    Attributes:
        seed: The same seed gives the same model.
        memory: The most memory to use, such as 4G. By default, 75% of the machine's.
        scratch: The folder for what does not fit in memory. By default, the model file's.
    """

    seed: Seed = 0
    memory: float | str | None = None
    scratch: FileName | None = None
    cluster: Any = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainOptions(LearnOptions):
    """What `fit` and `search` share. `settings` ends up with all the model kind's options.

    Attributes:
        model: The kind of model.
        output: Save the model here: X.tally, or X.arpa for kn.
        tokens: char, byte, char+byte, word, bpe:SIZE, hf:NAME or a SentencePiece FILE.model. By
            default, the kind's choice.
        vocab_from: Take the vocabulary from this text alone.
        vocab_size: Keep only so many of the commonest words or characters.
        normalize: The form of text that the model reads. By default nfc, but none for ARPA.
        settings: Any other option of the model kind, such as a network's width.
    """

    texts: "Inputs" = field(kw_only=False)
    model: str | type = field(default="ram", kw_only=False)
    output: FileName | None = None
    tokens: str | None = None
    vocab_from: "Inputs | None" = None
    vocab_size: Annotated[int | None, Range(1)] = None
    normalize: Normalize = None
    settings: Mapping[str, Any] | None = None

    def check(self) -> None:
        """The kind checks its options, and does so only for those that were given."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitOptions(
    TrainOptions,
    RamOptions,
    RamTransformerOptions,
    KneserNeyOptions,
    BeamOptions,
    ClustersOptions,
    TransformerOptions,
):
    """The options of `fit`.

    Attributes:
        model: ram, kn, beam, ram-transformer, token-clusters, bit-clusters, gpt, looped,
            classifier, or a plug-in's module:Class.
        label: Fit a classifier, on this field of the records. For plain text, `folder` or `file`
            takes each label from a name, and `__label__` reads fastText's lines.
        labels: Fit a classifier, on one label or a list of them for each text.
        answer: Learn a program that gives this field of the records from their text, or --field.
        seconds: For gpt and looped, train for so long. For ram-transformer, the most time for
            finding a program.
        regulate: For gpt and looped, add the regulators' terms to the loss.
    """

    passed_on = names_in(
        RamOptions,
        RamTransformerOptions,
        KneserNeyOptions,
        BeamOptions,
        ClustersOptions,
        TransformerOptions,
    )

    label: str | None = None
    labels: Labels = None
    answer: str | None = None
    regulate: Regulate = False


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SearchOptions(TrainOptions, RamOptions, ClustersOptions):
    """The options of `search`.

    Attributes:
        model: ram, ram-transformer, token-clusters or bit-clusters.
        output: Save the model in this .tally file.
        method: How to search.
        fitness: What to improve.
        seconds: The time for searching and fitting. By default 300, unless evaluations are counted.
        evaluations: Score so many wirings. Only such a run repeats exactly.
        population: The wirings in a round. By default 16 for tabu, and else 50.
        wiring: Start from this wiring file, or this model's wiring. By default, from the kind's.
        from_random: Start from a random wiring.
        save_wiring: Write the wiring that was found to this .toml file.
        plot: Draw the run in this .png file.
        checkpoint: Where a killed run resumes from. By default, beside the model file.
        device: For bit-clusters, a GPU to score on: auto, cuda, cuda:N or mps.
    """

    passed_on = names_in(RamOptions, ClustersOptions)

    method: Literal["tabu", "genetic", "random"] = "tabu"
    fitness: Literal["loss", "accuracy", "harmonic"] = "loss"
    seconds: float | None = None
    evaluations: int | None = None
    population: int | None = None
    from_random: bool = False
    save_wiring: FileName | None = None
    plot: FileName | None = None
    checkpoint: FileName | None = None
    device: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UpdateOptions(LearnOptions):
    """The options of `Model.update`."""

    texts: "Inputs" = field(kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UpdateFileOptions(LearnOptions):
    """The options of `update`.

    Attributes:
        model: The file of the model to add to.
        output: Save the new model here. It may be the old one's file.
        tokens: For an ARPA file, how to cut text. By default, into words.
    """

    model: FileName = field(kw_only=False)
    texts: "Inputs" = field(kw_only=False)
    output: FileName = field(kw_only=False)
    tokens: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MixOptions(ReadOptions, ImportOptions):
    """The options of `mix`.

    Attributes:
        models: From 2 to 64 models, or their files.
        tune: Text that no model was fitted on, to tune the weights with.
        output: Save the mixture here.
        merge: Make one back-off model of kn, ARPA or KenLM models. By default, only if their
            vocabularies differ or the output is ARPA.
        fixed: Tune one weight for each model. By default, weights follow how sure each is.
        weights: Use these weights, with no tuning.
        window: Tune on blocks of so many tokens that start with no context.
        tune_tokens: Tune on at most about so many tokens.
        seed: The same seed gives the same weights.
        device: Where networks run: auto, cpu, cuda, cuda:N or mps. By default, auto.
    """

    models: "Sequence[Model | FileName]" = field(kw_only=False)
    tune: "Inputs | None" = field(default=None, kw_only=False)
    output: FileName | None = None
    merge: bool = False
    fixed: bool = False
    weights: Sequence[float] | None = None
    window: int | None = None
    tune_tokens: Annotated[int, Range(1)] = 50_000
    seed: Seed = 0
    device: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ShrinkOptions(ImportOptions):
    """The options of `shrink`.

    Attributes:
        model: A kn model, an ARPA file or a KenLM trie.
        output: Save the small model here: X.tally, or X.arpa to prune alone.
        size: Prune until the file, before any compression, is no larger than this, such as 10M.
        bits: Round each probability and back-off to so many bits, from 2 to 16. With 32, they stay
            as they are. By default 8, and 32 for ARPA.
        threads: How many threads to use. By default, one for each core.
    """

    model: "Model | FileName" = field(kw_only=False)
    output: FileName | None = None
    size: float | str | None = None
    bits: int | None = None
    threads: Threads = None

    def check(self) -> None:
        require(self.bits in (None, *range(2, 17), 32), "--bits takes 2 to 16, or 32")


@dataclass(frozen=True)
class DemoOptions(Options):
    """The options of `demo`.

    Attributes:
        seed: The same seed gives the same models and sample.
    """

    seed: Seed = 0
