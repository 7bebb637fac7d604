"""The options of benchmark tasks."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from tallylm._base.options import Range
from tallylm.api.options.common import FileName, Seed, Threads, names_in
from tallylm.models.options import (
    NetworkOptions,
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TaskSettings(NetworkOptions):
    """The options that some built-in tasks have. None leaves a value to the task.

    Attributes:
        data: The folder that holds the task's files.
        examples: The test examples in each generated split. By default, the task's choice.
        training_examples: For chomsky, and for ram-transformer on brackets, addition and joint, how
            many examples to train on. By default, 10,000.
        only: For chomsky and babi, which of their tasks to run, as in parity,reverse or 1,2.
        control: A control run: erased, shuffled or renamed. For looped, one-loop or unshared, with
            at least as much compute.
        variant: For brackets: first-error (the default), balanced or three-errors.
        train: For custom, a file of records with a prompt and an answer.
        test: For custom, such a file to test on.
        field: For custom, the field with the prompt. By default, prompt.
        answer: For custom, the field with the answer. By default, answer.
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
    field: str | None = None
    answer: str | None = None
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

    passed_on = names_in(TaskSettings)

    name: str | type = field(kw_only=False)
    output: FileName | None = None
    seeds: Annotated[int | None, Range(1, 1000)] = None
    seed: Seed = 0
    threads: Threads = None
    cluster: Any = None
