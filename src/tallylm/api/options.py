"""Each command's options: the one source of its flags, its Python keywords and their help.

`--help` imports this module, so it must import no NumPy, Numba or PyTorch. Types from modules that
do are named in quotes, and are checked where the value is used. The classes have no `eq`
or `repr`, which would double the time of this import.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tallylm._base.errors import require
from tallylm._base.options import Options, Range, Setting, options_of
from tallylm.decoding import Sampling
from tallylm.decoding.regulators.settings import Regulate
from tallylm.decoding.regulators.settings import Regulation as Regulation  # for its flags
from tallylm.models.options import (
    BeamOptions,
    ClustersOptions,
    KneserNeyOptions,
    NetworkOptions,
    RamOptions,
    RamTransformerOptions,
    TransformerOptions,
)

if TYPE_CHECKING:
    from collections.abc import Iterable

    from tallylm.api.comparison import Entrant
    from tallylm.api.model import Model
    from tallylm.text.formats.readers import Inputs

FileName = str | os.PathLike[str]
Seed = Annotated[int, Range(0)]
Label = str | int | float | bool
Labels = Annotated[Any, Setting()]
Threads = Annotated[int | None, Range(1)]


def _names_in(*classes: type[Options]) -> set[str]:
    return {name for cls in classes for name in options_of(cls)} - {"settings"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ReadOptions(Options):
    """What every call that reads text shares.

    Attributes:
        texts: A string is a document, and a `Path` is a file or folder. Give one, any iterable of
            them, or a table.
        files: The name of a file or folder, or several.
        docs: What a document is in plain text. By default, as suits the model and the command.
        field: The text column of a record, with dots for nesting.
        encoding: The encoding of the input.
        include: Read only those files of a folder that match a glob.
        follow_links: Follow links that leave a folder.
        format: text, jsonl, csv, tsv, rawtsv, parquet or arrow. By default, as the suffix says.
        rejects: Set bad records aside in this file. By default, the first one is an error.
        threads: How many threads to use. By default, one for each core.
        cluster: Run on the workers of this Dask scheduler.
    """

    docs: Literal["file", "line", "paragraph"] | None = None
    field: str = "text"
    encoding: str = "utf-8"
    include: str | Sequence[str] | None = None
    follow_links: bool = False
    format: str | None = None
    rejects: FileName | None = None
    threads: Threads = None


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
        tokens: char, byte, char+byte, word, bpe:SIZE or hf:NAME. By default, the kind's choice.
        vocab_from: Take the vocabulary from this text alone.
        vocab_size: Keep only so many of the commonest words or characters.
        normalize: The Unicode form that the model reads. By default nfc, but none for ARPA.
        settings: Any other option of the model kind, such as a network's width.
    """

    texts: "Inputs" = field(kw_only=False)
    model: str | type = field(default="ram", kw_only=False)
    output: FileName | None = None
    tokens: str | None = None
    vocab_from: "Inputs | None" = None
    vocab_size: Annotated[int | None, Range(1)] = None
    normalize: Literal["nfc", "none"] | None = None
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
        seconds: For gpt and looped, train for so long. For ram-transformer, the most time for
            finding a program.
        regulate: For gpt and looped, add the regulators' terms to the loss.
    """

    passed_on = _names_in(
        RamOptions,
        RamTransformerOptions,
        KneserNeyOptions,
        BeamOptions,
        ClustersOptions,
        TransformerOptions,
    )

    label: str | None = None
    labels: Labels = None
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
        device: For bit-clusters, use PyTorch on cuda, mps or cpu.
    """

    passed_on = _names_in(RamOptions, ClustersOptions)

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
class MixOptions(ReadOptions):
    """The options of `mix`.

    Attributes:
        models: From 2 to 64 models, or their files.
        tune: Text that no model was fitted on, to tune the weights with.
        output: Save the mixture here.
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
    fixed: bool = False
    weights: Sequence[float] | None = None
    window: int | None = None
    tune_tokens: Annotated[int, Range(1)] = 50_000
    seed: Seed = 0
    device: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LoadOptions(Options):
    """The options of `load`.

    Attributes:
        path: A .tally, ARPA or fastText file, or hf:NAME for a Hugging Face model or folder.
        tokens: For an ARPA file, how to cut text. By default, into words.
        threads: How many threads to use. By default, one for each core.
    """

    path: FileName = field(kw_only=False)
    tokens: str | None = None
    threads: Threads = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RunOptions(Options):
    """The options of `Model.with_options`.

    Attributes:
        recency: Let ram learn from the document as it reads. By default, each call decides.
        loops: For looped, how many loops to run. By default, as it was trained.
        device: Where a network runs: auto, cpu, cuda, cuda:N or mps. By default, auto.
        settings: Any other run-time setting that a plug-in has.
    """

    recency: bool | None = None
    loops: int | None = None
    device: str | None = None
    settings: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _WindowOptions(Options):
    """How much context a token is given.

    Attributes:
        window: Cut the text into blocks of so many tokens that start with no context.
        stride: Start a block every so many tokens. By default, blocks do not overlap.
        recency: Let ram learn from the document as it reads. On by default.
    """

    window: int | None = None
    stride: int | None = None
    recency: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NextTokenOptions(_WindowOptions):
    """The options of `Model.next_log_probs`.

    Attributes:
        prompt: The text so far.
    """

    prompt: str = field(default="", kw_only=False)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LabelOptions(ReadOptions):
    """What every call that tests on labelled text shares.

    Attributes:
        label: The field with the true labels, or `folder`, `file` or `__label__`. By default, as a
            classifier was trained.
        labels: The true label of each text, or a list of them.
        positive: Measure the area under the curve and the best cut-off for this label.
    """

    label: str | None = None
    labels: Labels = None
    positive: Label | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EvaluateOptions(_WindowOptions, LabelOptions):
    """The options of `eval`.

    Attributes:
        adapt: Let a copy of the model learn from each token once it has scored it.
        against: With labels, rank by the difference from this second model's score.
    """

    texts: "Inputs" = field(kw_only=False)
    adapt: bool = False
    against: "Model | None" = None

    def check(self) -> None:
        if self.label is None and self.labels is None:
            require(self.against is None, "--against needs labelled records; give --label")
            require(self.positive is None, "--positive needs labelled records; give --label")
        else:
            is_whole = not (self.adapt or self.window or self.stride)
            require(is_whole, "with --label, records are scored whole, with no --window or --adapt")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ScoreOptions(ReadOptions):
    """The options of `Model.score`.

    Attributes:
        recency: Let ram learn from the document as it reads. Off by default, since it makes
            repeated junk look fluent.
        against: Also give the difference from this second model's bits a byte.
    """

    texts: "Inputs" = field(kw_only=False)
    against: "Model | None" = None
    recency: bool | None = None
    cluster: Any = None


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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExplainOptions(ReadOptions):
    """The options of `explain`.

    Attributes:
        output: Write a page to this .html file.
        recency: Let ram learn from the document as it reads. On by default.
    """

    texts: "Inputs" = field(kw_only=False)
    output: FileName | None = field(default=None, kw_only=False)
    recency: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CompareOptions(LabelOptions):
    """The options of `compare`.

    Attributes:
        models: Models, their files, or kinds to fit such as `kn,order=3`. A dictionary names them.
        on: The test text, with labels if the models are classifiers.
        train: Fit kinds such as kn,order=3 on this text.
        output: Write a page to this .html file.
        window: Cut the text into blocks of so many bytes that start with no context.
        recency: Let ram learn from the document as it reads. On by default.
        tokens: How to cut text, for the kinds that are fitted and for ARPA files.
        device: Where networks run: auto, cpu, cuda, cuda:N or mps. By default, auto.
        seed: For the kinds that are fitted.
    """

    models: "Iterable[Entrant] | Mapping[str, Entrant]" = field(kw_only=False)
    on: "Inputs" = field(kw_only=False)
    train: "Inputs | None" = None
    output: FileName | None = None
    window: int | None = None
    recency: bool | None = None
    tokens: str | None = None
    device: str | None = None
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TaskSettings(NetworkOptions):
    """The options that some built-in tasks have. None leaves a value to the task.

    Attributes:
        data: The folder that holds the task's files.
        examples: The test examples in each generated split. By default, the task's choice.
        training_examples: For chomsky, and for ram-transformer on brackets, addition and joint, how
            many examples to train on. By default, 10,000.
        only: For chomsky and babi, which of their tasks to run, as in parity,reverse or 1,2.
        control: A control run: erased, shuffled or renamed.
        variant: For brackets: first-error (the default), balanced or three-errors.
        train: For custom, a file of records with a prompt and an answer.
        test: For custom, such a file to test on.
        tokens: For custom, how to cut text: char (the default) or word.
        model: ram-transformer, gpt, looped, or specialist for a solver that is built for the task.
            By default, the task's choice. For drift, a model file or hf:NAME; GPT-2 by default.
        seconds: The time for one fit of gpt or looped, or the most for one of ram-transformer.
        settings: Any other option of the task, such as a network's width.
    """

    data: FileName | None = None
    examples: int | None = None
    training_examples: int | None = None
    only: str | None = None
    control: str | None = None
    variant: str | None = None
    train: FileName | None = None
    test: FileName | None = None
    tokens: str | None = None
    model: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TaskOptions(TaskSettings):
    """The options of `task`. `settings` ends up with all those of the task's class.

    Attributes:
        name: A task's name, or its class.
        output: A folder for result.json and any plots, from which a killed run resumes. The
            command's default is NAME-results.
        seeds: How many runs. By default, the task's choice.
        seed: The first run's seed.
        threads: How many threads to use. By default, one for each core.
        cluster: Run on the workers of this Dask scheduler.
    """

    passed_on = _names_in(TaskSettings)

    name: str | type = field(kw_only=False)
    output: FileName | None = None
    seeds: Annotated[int | None, Range(1, 1000)] = None
    seed: Seed = 0
    threads: Threads = None
    cluster: Any = None


@dataclass(frozen=True)
class DemoOptions(Options):
    """The options of `demo`.

    Attributes:
        seed: The same seed gives the same models and sample.
    """

    seed: Seed = 0
