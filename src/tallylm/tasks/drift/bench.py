"""Running methods on prompts, with every output kept so that a killed run resumes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from tallylm import progress
from tallylm.decoding.regulators.embedders import Embedder
from tallylm.interface import Converses, LanguageModel
from tallylm.tasks.drift.judging import Figures, Judge
from tallylm.tasks.drift.methods import Job, Method, Output
from tallylm.tasks.drift.prompts import Prompt

LENGTH = 128


class Bench:
    def __init__(
        self, model: LanguageModel, embedder: Embedder, judge: Judge, seed: int, path: Path | None
    ) -> None:
        self.model, self.embedder, self.judge = model, embedder, judge
        self._seed, self._path = seed, path
        self._map: Callable[[Sequence[Any]], Iterator[Output]] = lambda jobs: (
            job() for job in jobs
        )
        self.batched = False
        if isinstance(model, Converses):
            from tallylm.tasks.drift.batching import SharedModel

            if (shared := SharedModel(model)).agrees():  # type: ignore[arg-type]
                self.model, self._map, self.batched = shared, shared.map, True
            else:
                progress.notice("This network cannot be batched, so the task will be slow.")
        self._outputs: dict[tuple[str, str], Output] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError):  # a kill may have cut it short
                row = json.loads(line)
                key = row.pop("method"), row.pop("prompt")
                self._outputs[key] = Output(**row)

    def outputs(
        self, methods: Mapping[str, Method], prompts: Sequence[Prompt], length: int = LENGTH
    ) -> dict[str, list[Output]]:
        """A prompt has one seed under every method, and its methods run side by side."""
        jobs: dict[tuple[str, str], Callable[[], Output]] = {}
        for prompt in prompts:
            seed = xxhash.xxh32_intdigest(prompt.text.encode(), self._seed)
            job = Job(self.model, self.embedder, prompt.text, length, seed)
            jobs |= {(repr(own), prompt.text): partial(own, job) for own in methods.values()}
        jobs = {key: job for key, job in jobs.items() if key not in self._outputs}
        done = progress.track(self._map(list(jobs.values())), "Generating", len(jobs))
        for output, key in zip(done, jobs, strict=True):
            self._outputs[key] = output
            if self._path:
                with self._path.open("a") as file:
                    print(
                        json.dumps({"method": key[0], "prompt": key[1], **output._asdict()}),
                        file=file,
                    )
        return {
            name: [self._outputs[repr(own), prompt.text] for prompt in prompts]
            for name, own in methods.items()
        }

    def figures(
        self, methods: Mapping[str, Method], prompts: Sequence[Prompt]
    ) -> dict[str, Figures]:
        outputs = self.outputs(methods, prompts)
        return {name: self.judge.figures(prompts, own) for name, own in outputs.items()}
