"""The task `custom`: a user's files of prompts and answers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import xxhash

from tallylm._base.errors import InputError, require
from tallylm._base.options import given, refuse_unknown
from tallylm._io.urls import AnyPath, as_path
from tallylm.api.program import model_of_program
from tallylm.tasks.base import Example, TaskResult
from tallylm.tasks.datasets import Location
from tallylm.tasks.learners import NETWORKS
from tallylm.tasks.prompted import ListedTask
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import BadRecord, Reading, RecordError, find_field
from tallylm.text.formats.sources import format_of

MAX_SYMBOLS = 1024  # in one example


class Custom(ListedTask):
    """Your own prompts and answers."""

    def __init__(
        self,
        *,
        data: Location | None = None,
        train: Location | None = None,
        test: Location | None = None,
        tokens: str = "char",
        field: str = "prompt",
        answer: str = "answer",
        **options: Any,
    ) -> None:
        """`data` is a folder with `train.jsonl` and `test.jsonl`; or name each file."""
        require(tokens in ("char", "word"), "--tokens takes char or word here")
        require(field.lower() != answer.lower(), f"--answer names the prompt itself, {field!r}")
        refuse_unknown(given(options).keys() & {"training_examples"}, "task custom")
        training, tested = (
            _read(as_path(path) if path else _named(data, name), tokens, field, answer)
            for name, path in (("train", train), ("test", test))
        )
        self.tokens: Literal["char", "word"] = "char" if tokens == "char" else "word"
        self._files: dict[int, Path] = {}  # by seed
        super().__init__(training, tested, **options)

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        self._files = {seeds[0]: folder / "model.tally"} if folder and not self.control else {}
        return super().run(seeds, folder)

    def keep(self, model: Any, seed: int) -> None:
        if seed in self._files:
            model_of_program(model, self.training, self.tokens).save(self._files[seed])

    def facts(self) -> dict[str, Any]:
        seen = {example.prompt for example in self.training}
        return {
            "training_examples": len(self.train if self.model in NETWORKS else self.training),
            "test_examples": len(self.test),
            "test_prompts_seen_in_training": sum(e.prompt in seen for e in self.test),
            "data_checksum": xxhash.xxh3_64_hexdigest(ascii([self.train, self.held_out]).encode()),
        }


def _named(folder: Location | None, name: str) -> Path:
    require(folder, "give --train and --test, or --data FOLDER with train.jsonl and test.jsonl")
    paths = Path(str(folder)).iterdir()
    found = [path for path in paths if path.name.lower().startswith(f"{name}.")]
    require(len(found) == 1, f"{folder} must hold one file named like {name}.jsonl")
    return found[0]


def _refuse(record: BadRecord) -> None:
    raise InputError(f"{record.source.name}, line {record.line}: {record.reason}")


def _read(path: AnyPath, tokens: str, field: str, answer_field: str) -> list[Example]:
    """Unlike `fit --answer`, this skips no record and keeps a prompt's final newline."""

    def symbols(value: str | float) -> Sequence[str]:
        text = value.replace("\r\n", "\n") if isinstance(value, str) else json.dumps(value)
        return text if tokens == "char" else tuple(text.split())

    form = "jsonl" if format_of(path) in (None, "text") else None
    reading = Reading(
        "line", field, format=form, other_fields=[answer_field], on_bad_record=_refuse
    )
    examples = []
    for batch in read_inputs(path, reading):
        assert batch.records
        assert batch.lines is not None
        prompts = batch.texts.strings()
        for prompt, record, line in zip(prompts, batch.records(), batch.lines, strict=True):
            try:
                answer = find_field(record, answer_field)
            except RecordError as error:
                raise InputError(f"{path}, line {line}: {error}; name it with --answer") from None
            if not isinstance(answer, str | int | float):
                raise InputError(f"{path}, line {line}: the answer must be text or a number")
            whole = find_field(record, field)  # as a text, it has lost any final newline
            example = Example(symbols(whole if isinstance(whole, str) else prompt), symbols(answer))
            if len(example.prompt) + len(example.answer) > MAX_SYMBOLS:
                raise InputError(f"{path}, line {line} passes the limit of {MAX_SYMBOLS:,} tokens")
            examples.append(example)
    if not examples:
        raise InputError(f"{path} holds no examples")
    return examples
