"""A user's own task: one file of prompts and answers to train on, and one to test."""

import os
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import xxhash

from tallylm.errors import InputError, require
from tallylm.tasks.interface import Example, Split
from tallylm.tasks.prompted.base import PromptTask
from tallylm.text.batches import BadRecord, Reading
from tallylm.text.readers import read_inputs
from tallylm.text.records import find_field
from tallylm.text.sources import format_of

MAX_SYMBOLS = 1024  # in one example
_VALIDATION_SHARE, _VALIDATION_MOST = 0.05, 400

Location = str | os.PathLike[str]


class Custom(PromptTask):
    """A transformer learns your own prompts and answers."""

    def __init__(
        self,
        *,
        data: Location | None = None,
        train: Location | None = None,
        test: Location | None = None,
        tokens: str = "char",
        **options: Any,
    ) -> None:
        """`data` is a folder with `train.jsonl` and `test.jsonl`; or name each file."""
        require(tokens in ("char", "word"), "--tokens takes char or word here")
        training, self.test = (
            _read(Path(path) if path else _named(data, name), tokens)
            for name, path in (("train", train), ("test", test))
        )
        # Validation takes whole prompts, so that none of its own is trained on.
        prompts = list(dict.fromkeys(example.prompt for example in training))
        count = min(int(len(prompts) * _VALIDATION_SHARE), _VALIDATION_MOST)
        held = set(Random(0).sample(prompts, count))
        self.train = [example for example in training if example.prompt not in held]
        self.held_out = list(dict.fromkeys(e for e in training if e.prompt in held))
        self.seen = set(prompts)
        every = [*training, *self.test]
        self.symbols = sorted({symbol for example in every for part in example for symbol in part})
        self.context = max(len(prompt) + len(answer) for prompt, answer in every) + 1
        self.training_size = sum(len(prompt) + len(answer) + 1 for prompt, answer in self.train)
        super().__init__(**options)

    def draw(self, chance: Random, level: float) -> Example:
        return chance.choice(self.train)

    def validation(self, chance: Random) -> list[Example]:
        return self.held_out or self.train[:_VALIDATION_MOST]

    def splits(self, chance: Random) -> dict[str, Split]:
        return {"test": Split(self.test)}

    def facts(self) -> dict[str, Any]:
        return {
            "training_examples": len(self.train),
            "test_examples": len(self.test),
            "test_prompts_seen_in_training": sum(e.prompt in self.seen for e in self.test),
            "data_checksum": xxhash.xxh3_64_hexdigest(ascii([self.train, self.held_out]).encode()),
        }


def _named(folder: Location | None, name: str) -> Path:
    require(folder, "give --train and --test, or --data FOLDER with train.jsonl and test.jsonl")
    found = [
        path
        for path in sorted(Path(str(folder)).iterdir())
        if path.name.lower().startswith(f"{name}.")
    ]
    require(len(found) == 1, f"{folder} must hold one file named like {name}.jsonl")
    return found[0]


def _refuse(record: BadRecord) -> None:
    raise InputError(f"{record.source.name}, line {record.line}: {record.reason}")


def _read(path: Path, tokens: str) -> list[Example]:
    def symbols(text: str) -> Sequence[str]:
        return text if tokens == "char" else tuple(text.split())

    form = "jsonl" if format_of(path) in (None, "text") else None
    reading = Reading("line", "prompt", format=form, other_fields=["answer"], on_bad_record=_refuse)
    examples = []
    for batch in read_inputs(path, reading):
        assert batch.records
        assert batch.lines is not None
        for prompt, record, line in zip(
            batch.texts.strings(), batch.records(), batch.lines, strict=True
        ):
            answer = find_field(record, "answer")
            if not isinstance(answer, str | int | float):
                raise InputError(f"{path}, line {line}: the answer must be text or a number")
            example = Example(symbols(prompt), symbols(str(answer).replace("\r\n", "\n")))
            if len(example.prompt) + len(example.answer) > MAX_SYMBOLS:
                raise InputError(f"{path}, line {line} passes the limit of {MAX_SYMBOLS:,} tokens")
            examples.append(example)
    if not examples:
        raise InputError(f"{path} holds no examples")
    return examples
