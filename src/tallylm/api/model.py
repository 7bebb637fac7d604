"""The model that users hold."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

from tallylm._base.arrays import Array
from tallylm._base.errors import ModelFileError, OptionError, require
from tallylm._io.files import Output, refuse_overwriting
from tallylm._io.store import FileWatch
from tallylm._runtime.parallel import Cluster, limit_threads, map_anywhere, on_cluster
from tallylm.analysis.explanation import Explanation
from tallylm.api.corpus import clear_stale_outputs, filtered, judge_of, refuse_rejects_among
from tallylm.api.explanation import explained
from tallylm.api.generation import GenerateOptions, generate
from tallylm.api.options import (
    FitOptions,
    ReadOptions,
    as_paths,
    fitting_with,
    reading_with,
    refuse_unknown,
)
from tallylm.api.storage import (
    Origin,
    detached,
    flatten,
    identity_of,
    names_arpa,
    read_model,
    read_pretrained,
    rebuild,
    write_model,
    write_wiring,
)
from tallylm.api.training_text import updated
from tallylm.corpus.filter import FilterReport
from tallylm.corpus.score import plan_scoring, write_scores
from tallylm.decoding.generation import state_after
from tallylm.evaluation.metrics import Evaluation, Scores, adaptation_of, evaluate, score_batch
from tallylm.interface import LanguageModel, State, Stored
from tallylm.text.documents import Documents
from tallylm.text.formats.outputs import Kind, kind_of_file
from tallylm.text.formats.readers import Inputs, list_sources, read_inputs
from tallylm.text.framing import check_window, last_window, prompt_tokens
from tallylm.text.tokenizers import Tokenizer

_RECOVERABLE = "Training text can be recovered from this model. Share it as you would the text."


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted or loaded model. It never changes, and threads may share it.

    Wherever a method takes `texts`, a string is a document and a `Path` is a file or folder.
    """

    core: LanguageModel
    origin: Origin
    path: Path | None = None
    checksum: str | None = None
    chosen: tuple[tuple[str, Any], ...] = ()  # from `with_options`
    watches: Sequence[FileWatch] = ()  # of mapped files
    bases: dict[Path, str] = field(default_factory=dict)  # the file that it is an update of

    @property
    def kind(self) -> str:
        return self.origin.kind

    @property
    def name(self) -> str:
        return (
            self.path.name if self.path else self.tokenizer.spec if self.kind == "hf" else self.kind
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self.core.tokenizer

    @property
    def vocabulary(self) -> Sequence[str]:
        return self.tokenizer.vocabulary

    def evaluate(
        self,
        texts: Inputs,
        *,
        window: int | None = None,
        stride: int | None = None,
        recency: bool | None = None,
        adapt: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Evaluation:
        """One result for all the text. Recency is on unless it is turned off.

        With `adapt`, a copy of the model learns from each token once it has scored it.
        """
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            core, batches = self._core(recency, True), read_inputs(texts, reading, "Evaluating")
            learner = adaptation_of(core, self.origin.tokens or 0) if adapt else None
            sketch = self.origin.sketch
            return evaluate(core, batches, reading.docs, window, stride, sketch, learner)

    def score(
        self,
        texts: Inputs,
        *,
        recency: bool | None = None,
        cluster: Cluster | None = None,
        **options: Unpack[ReadOptions],
    ) -> Scores:
        """A score for each string, and for each line or record of a file.

        Recency is off unless it is turned on, since it makes repeated junk look fluent.
        """
        with reading_with(options, "line", texts) as reading, on_cluster(cluster):
            score = partial(score_batch, self._scorer(recency))
            return Scores.join(map_anywhere(score, read_inputs(texts, reading, "Scoring")))

    def explain(
        self,
        texts: Inputs,
        output: Output | None = None,
        *,
        recency: bool | None = None,
        **options: Unpack[ReadOptions],
    ) -> Explanation:
        """Each token's surprise, its alternatives, and what decided it. `output` gets a page.

        The file of a regulators' trace gives that run's text, with what was dropped.
        """
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            return explained(self._core(recency, True), self.name, texts, reading, output)

    def score_files(
        self,
        files: Inputs,
        output: Output | None = None,
        *,
        prefix: str = "lm_",
        recency: bool | None = None,
        cluster: Cluster | None = None,
        **options: Unpack[ReadOptions],
    ) -> None:
        """Write each record with its scores, to a file, a folder or standard output.

        In a folder, what an earlier run of the same job finished is skipped.
        """
        paths = as_paths(files)
        with reading_with(options, "line", paths) as reading, on_cluster(cluster):
            refuse_overwriting([self.path] if self.path else [], [Path(output) if output else None])
            jobs = plan_scoring(list_sources(paths, reading), output, paths)
            refuse_rejects_among(jobs, options)
            scorer = self._scorer(recency)
            write_scores(scorer, scorer._identity, jobs, reading, prefix)
            clear_stale_outputs(jobs, output, paths)

    def filter(
        self,
        files: Inputs,
        output: Output,
        *,
        keep: float | None = None,
        max_bits_per_byte: float | None = None,
        min_bits_per_byte: float | None = None,
        dropped: Output | None = None,
        by: str | None = None,
        against: "Model | None" = None,
        reuse_scores: bool = False,
        prefix: str = "lm_",
        keep_repetitive: bool = False,
        recency: bool | None = None,
        cluster: Cluster | None = None,
        **options: Unpack[ReadOptions],
    ) -> FilterReport:
        """Copy the records with the fewest bits a byte, unchanged, and say how many went where.

        `keep` is a share of the records that have text, and `by` a field whose groups are each
        cut on their own. With `against`, the score is this model's less that one's.
        """
        rival = against._scorer(recency) if against else None
        judge = judge_of(
            self._scorer(recency),
            rival,
            prefix if reuse_scores else None,
            by,
            keep_repetitive,
            keep,
            min_bits_per_byte,
            max_bits_per_byte,
        )
        return filtered(judge, keep, files, output, dropped, cluster, options)

    def generate(
        self, prompt: str = "", *, recency: bool | None = None, **options: Unpack[GenerateOptions]
    ) -> str:
        """The text that follows the prompt.

        Recency is off unless it is turned on, since it feeds on its own samples.
        """
        return "".join(self.stream(prompt, recency=recency, **options))

    def stream(
        self, prompt: str = "", *, recency: bool | None = None, **options: Unpack[GenerateOptions]
    ) -> Iterator[str]:
        """`generate`, a piece at a time."""
        pieces = generate(self._core(recency, False), self.name, prompt, options)
        return self._checked(pieces) if self.watches else pieces

    def _checked(self, pieces: Iterator[str]) -> Iterator[str]:
        while True:
            with self._unchanged():
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def next_log_probs(
        self,
        prompt: str = "",
        *,
        window: int | None = None,
        stride: int | None = None,
        recency: bool | None = None,
    ) -> Array:
        """Natural logs over `vocabulary`: what `evaluate` would give the token after `prompt`."""
        check_window(window, stride)
        tokens = prompt_tokens(self.tokenizer, prompt)
        context = last_window(tokens, int(self.tokenizer.unit != "stream"), window, stride)
        with self._unchanged():
            return state_after(self._core(recency, True), context).next_log_probs()

    def log_probs(self, docs: Documents) -> Array:
        """The batch path, on token ids."""
        outside = len(docs.tokens) and not 0 <= docs.tokens.min() <= docs.tokens.max() < len(
            self.tokenizer
        )
        require(not outside, f"a token is outside the vocabulary of {len(self.tokenizer)}")
        with self._unchanged():
            return self.running.log_probs(docs)

    def start(self) -> State:
        """The step path, on token ids."""
        with self._unchanged():
            return self.running.start()

    def with_options(self, **options: Any) -> "Model":
        """The same model with other run-time settings: `recency`, `loops` or `device`."""
        known = {"recency", "device", *self.core.runtime_options()}
        refuse_unknown(options, known, f"this {self.kind} model has")
        chosen = tuple(
            pair for pair in (dict(self.chosen) | options).items() if pair[1] is not None
        )
        self.core.with_options(**dict(chosen))  # refuses a bad value now
        return replace(self, chosen=chosen)

    def info(self) -> dict[str, Any]:
        """What `tallylm info --json` prints."""
        sketch = self.origin.sketch
        facts = {
            "model": self.kind,
            "tokenizer": self.tokenizer.spec,
            "normalize": self.tokenizer.normalization,
            "vocabulary": len(self.tokenizer),
            "docs": self.origin.docs,
            "training_tokens": self.origin.tokens,
            "training_bytes": sketch and sketch.size,
            **self.core.describe(),
        }
        if self.path:
            facts["file_bytes"] = self.path.stat().st_size
        return facts | ({"privacy": _RECOVERABLE} if sketch or self.core.reveals_text else {})

    def save(self, path: Output) -> None:
        """Write a `.tally` file, or ARPA if the name ends in `.arpa`, compressed or not.

        Whatever happens, `path` holds a whole model or what it held before.
        """
        with self._unchanged():
            write_model(Path(path), self.core, self.origin, self.bases)

    def export(self, path: Output) -> None:
        """`save`, or write the model's wiring alone if the name ends in `.toml`."""
        if Path(path).suffix.lower() == ".toml":
            write_wiring(Path(path), self.kind, self.wiring())
        else:
            self.save(path)

    def wiring(self) -> Mapping[str, Any]:
        """What each neuron reads, as `fit` takes it."""
        if (settings := self.core.wiring_settings()) is None:
            raise OptionError(f"a {self.kind} model has no wiring")
        return settings

    def update(self, texts: Inputs, *, seed: int = 0, **options: Unpack[FitOptions]) -> "Model":
        """A new model that has also learned from this text. The old text is not needed."""
        with self._unchanged(), fitting_with(options, self.origin.docs, texts) as reading:
            core, origin = updated(self.core, self.origin, texts, reading, seed)
            core = detached(core, origin) if self.watches else core
        bases = {self.path.resolve(): self.checksum} if self.path and self.checksum else {}
        return Model(core, origin, chosen=self.chosen, bases=bases | self.bases)

    def _core(self, recency: bool | None, default: bool) -> LanguageModel:
        options = {"recency": default, **dict(self.chosen)}
        return self.core.with_options(**options | ({} if recency is None else {"recency": recency}))

    @cached_property
    def running(self) -> LanguageModel:
        """`core` under the chosen settings."""
        return self._core(None, True)

    def _scorer(self, recency: bool | None) -> "Model":
        """Unlike its core, a model goes to a cluster as its path."""
        given = {} if recency is None else {"recency": recency}
        return replace(
            self, chosen=tuple(({"recency": False, **dict(self.chosen)} | given).items())
        )

    def _identity(self) -> object:
        settings = sorted(pair for pair in self.chosen if pair[0] != "device")
        return identity_of(self.core, self.origin, self.checksum), settings

    def check_files(self) -> None:
        """Raise `ModelFileError` if a file that the model maps has been overwritten in place."""
        for watch in self.watches:
            watch.check()

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Let no result out that was read from a file while it was being overwritten."""
        self.check_files()
        yield
        self.check_files()

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded model pickles as its path, which each process opens for itself."""
        if self.path:
            is_arpa = self.kind == "kn" and self.origin.tokens is None
            tokens = self.tokenizer.spec if is_arpa else None
            return _reload, (self.path, tokens, self.checksum, self.chosen, type(self.core))
        return _unflatten, (flatten(self.core, self.origin), type(self.core), self.chosen)

    def __repr__(self) -> str:
        return f"<tallylm.Model {self.kind}, {len(self.tokenizer):,} {self.tokenizer.spec} tokens>"


def load(
    path: str | os.PathLike[str], *, tokens: str | None = None, threads: int | None = None
) -> Model:
    """Open a `.tally` file, which is checked whole and, if large, mapped, or read an ARPA file.

    `tokens` says how to cut text for an ARPA file, by default into words.
    `hf:NAME` is a Hugging Face model or folder.
    """
    if (name := os.fspath(path)).startswith("hf:"):
        require(tokens in (None, name), f"{name} has its own tokenizer; drop --tokens")
        return Model(*read_pretrained(name.removeprefix("hf:")))
    with limit_threads(threads):
        core, origin, checksum, watches = read_model(Path(path), tokens)
    return Model(core, origin, Path(path).absolute(), checksum, watches=watches)


def names_model(name: str) -> bool:
    """Whether a command's argument is a model, where it could also be text."""
    path = Path(name)
    is_named = name.startswith("hf:") or names_arpa(path) or path.suffix.lower() == ".tally"
    return is_named or kind_of_file(path) is Kind.MODEL


def load_among(path: str | os.PathLike[str], tokens: str | None) -> Model:
    """One of several models, where `tokens` is for those that have no tokenizer of their own."""
    return load(path, tokens=tokens if names_arpa(Path(path)) else None)


def _reload(
    path: Path, tokens: str | None, checksum: str, chosen: tuple[tuple[str, Any], ...], *kind: type
) -> Model:
    """`kind` is there so that unpickling imports a plug-in's module."""
    model = load(path, tokens=tokens)
    if model.checksum != checksum:
        raise ModelFileError(f"{path} has changed since the model was pickled")
    return replace(model, chosen=chosen)


def _unflatten(stored: Stored, kind: type, chosen: tuple[tuple[str, Any], ...]) -> Model:
    return Model(*rebuild(stored), chosen=chosen)
