"""`Classifier`, which users hold, and how one is fitted."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array, offsets_of
from tallylm._base.errors import InputError, OptionError, require
from tallylm._base.options import method_takes
from tallylm._io.files import Output, refuse_overwriting
from tallylm._io.store import fingerprint
from tallylm._runtime.parallel import map_anywhere, map_shards, on_cluster
from tallylm.api.corpus import annotate_files, filtered
from tallylm.api.corpus_options import (
    ClassifyFilesOptions,
    ClassifyOptions,
    EvaluateLabelsOptions,
    ExplainLabelOptions,
    FilterByLabelOptions,
)
from tallylm.api.opened import Opened
from tallylm.api.options import FitOptions
from tallylm.api.reading import learning_with, paths_among, reading_with
from tallylm.api.storage import (
    CLASSIFIER,
    NO_ARPA,
    Labelling,
    check_model_destination,
    flatten_classifier,
    names_arpa,
    rebuild_classifier,
    write_classifier,
)
from tallylm.corpus.score import Annotator
from tallylm.evaluation import labels as evaluation
from tallylm.evaluation.labels import LabelEvaluation
from tallylm.evaluation.predictions import Predictions, predict
from tallylm.interface import Stored
from tallylm.models.classifier.base import Labeller
from tallylm.text.documents import Texts
from tallylm.text.filler import blank
from tallylm.text.formats.readers import Inputs, read_inputs
from tallylm.text.formats.records import Batch
from tallylm.text.framing import normalize
from tallylm.text.labels import (
    FILE,
    FOLDER,
    MARK,
    Label,
    Labelled,
    find_label,
    listed_labels,
    name_of,
    read_labelled,
    without_marks,
)

if TYPE_CHECKING:
    from tallylm.analysis.attribution import Attribution
    from tallylm.corpus.report import FilterReport
    from tallylm.models.classifier.examples import Ragged

_RECOVERABLE = (
    "Words of the training text can be found by trying them. Share it as you would those."
)
_FOR_LANGUAGE_MODELS = ("tokens", "vocab_from", "vocab_size", "normalize", "regulate")
_BATCH_BYTES = 3 << 18  # a smaller batch is classified in little more time than it takes to make
_NO_TEXTS = Batch(Texts.of([]), True)


@dataclass(frozen=True, eq=False, repr=False)
class Classifier(Opened):
    """A fitted or loaded text classifier. It never changes, and threads may share it.

    Get one from `fit` with labels, or from `load`, which also opens fastText's files. Wherever a
    method takes `texts`, a string is a document and a `Path` is a file or folder. The methods'
    examples use this classifier:

    Examples:
        >>> texts = ["the cat sat", "my cat purrs", "a dog barks", "shares fell", "the bank fell"]
        >>> classifier = tallylm.fit(texts, labels=["pets"] * 3 + ["money"] * 2)
        >>> classifier.labels
        ['money', 'pets']
    """

    core: Labeller
    origin: Labelling

    @property
    def kind(self) -> str:
        """`classifier`, or `fasttext`."""
        return self.origin.kind

    @property
    def name(self) -> str:
        """What tables and pages call it: its file's name, or else its kind."""
        return self.path.name if self.path else self.kind

    @property
    def labels(self) -> list[Any]:
        """Every label: strings, or numbers or booleans if all the training labels were."""
        return list(self._values.tolist())

    @property
    def size(self) -> int:
        """The bytes of its file, or about what saving it would take."""
        if self.path:
            return self.path.stat().st_size
        return sum(a.nbytes for a in flatten_classifier(self.core, self.origin).arrays.values())

    @cached_property
    def _values(self) -> Array:
        if self.origin.labels_are_text:
            return np.array(self.core.labels, object)
        return np.array(list(map(json.loads, self.core.labels)))

    @method_takes(ClassifyOptions)
    def classify(self, texts: Inputs, **keywords: Any) -> Predictions:
        """Label each string, and each record of a file. Pass many at once for speed.

        Examples:
            >>> found = classifier.classify(["a cat barks", "the shares"])
            >>> found.label.tolist(), bool(found.probability[0] > 0.5)
            (['pets', 'money'], True)
        """
        options = ClassifyOptions(texts=texts, **keywords)
        work = partial(self._predict, options.top, self._ids(options.among))
        with reading_with(options, self.origin.docs, texts) as reading, on_cluster(options.cluster):
            batches = read_inputs(texts, replace(reading, string_bytes=_BATCH_BYTES), "Classifying")
            parts = list(map_anywhere(work, batches))
        return parts[0] if len(parts) == 1 else Predictions.join(parts or [work(_NO_TEXTS)])

    @method_takes(ExplainLabelOptions)
    def explain(
        self, texts: Inputs, output: Output | None = None, **keywords: Any
    ) -> "Attribution":
        """Give each text's label, and how much each word spoke for it.

        Examples:
            >>> [text] = classifier.explain("this cat").documents
            >>> text.label, text.words[text.weights.argmax()]
            ('pets', 'cat')
        """
        from tallylm.analysis import attribution, pages

        options = ExplainLabelOptions(texts=texts, output=output, **keywords)
        label = None if options.label is None else find_label(self.core.labels, options.label)
        if output is not None:
            pages.check_page_destination(Path(output), paths_among(texts))
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            form = "nfc" if self.kind == CLASSIFIER else "none"
            batches = map(without_marks, read_inputs(texts, reading))
            parts = (normalize(_filled(batch), form) for batch in batches)
            found = attribution.attribute(self.core, self.name, parts, label)
        if output is not None:
            pages.write_page(Path(output), found.page())
        return found

    def probabilities(self, texts: Inputs) -> Array:
        """The probability of every label, as `[texts, labels]` in the order of `labels`.

        Examples:
            >>> classifier.probabilities(["a cat", "a bank", "a dog"]).shape
            (3, 2)
        """
        with self._unchanged(), reading_with(ClassifyOptions(texts), self.origin.docs, texts) as r:
            batches = map(without_marks, read_inputs(texts, r))
            parts = list(map_shards(lambda batch: self.core.probabilities(batch.texts), batches))
        return np.concatenate([np.zeros((0, len(self.core.labels)), np.float32), *parts])

    @method_takes(ClassifyFilesOptions)
    def classify_files(self, files: Inputs, output: Output | None = None, **keywords: Any) -> None:
        r"""Write each record with its label. In a folder, a rerun skips the finished files.

        Examples:
            >>> _ = Path("lines.txt").write_text("the cat sat\n")
            >>> classifier.classify_files("lines.txt", "labelled.jsonl")
            >>> json.loads(Path("labelled.jsonl").read_text())["lm_label"]
            'pets'
        """
        options = ClassifyFilesOptions(files=files, output=output, **keywords)
        refuse_overwriting([self.path] if self.path else [], [Path(output) if output else None])
        among, top = self._ids(options.among), options.top
        columns = partial(_columns, partial(self._predict, top, among), options.prefix)
        # Lists may be empty, so their types are shown by a text with its best label.
        typical = self._predict(
            top or self.core.multilabel or None, among, Batch(Texts.of("a"), True)
        )
        annotator = Annotator(columns, typical.columns(options.prefix), "Classifying")
        annotate_files(options, annotator, lambda: (self._identity(), top, among), self.origin.docs)

    @method_takes(FilterByLabelOptions)
    def filter(
        self, files: Inputs, output: Output | None = None, **keywords: Any
    ) -> "FilterReport":
        """Keep the records that most probably have a label, and say how many went where.

        With no `output`, it takes strings and tables too, and the report holds those that stay.

        Examples:
            >>> classifier.filter(["shares fell", "my cat sat"], label="pets", keep=0.5).rows
            ['my cat sat']
        """
        from tallylm.corpus.ratings import ByProbability

        options = FilterByLabelOptions(files=files, output=output, **keywords)
        if options.label is None:
            names = ", ".join(repr(name[:40]) for name in self.core.labels[:5])
            raise OptionError(f"name the label to keep with --label, such as {names}")
        wanted = self._ids(options.label)
        rating = ByProbability(partial(self._share, wanted), options.least_probability)
        return filtered(options, rating, lambda: (self._identity(), wanted), self.origin.docs)

    @method_takes(EvaluateLabelsOptions)
    def evaluate(self, texts: Inputs, **keywords: Any) -> LabelEvaluation:
        """Measure accuracy, and each label's precision and recall, on labelled texts.

        Examples:
            >>> rows = [{"text": "a dog", "label": "pets"}, {"text": "a bank", "label": "money"}]
            >>> classifier.evaluate(rows).accuracy
            1.0
        """
        options = EvaluateLabelsOptions(texts=texts, **keywords)
        positive = evaluation.positive_of(self.core, options.positive)
        with reading_with(options, "line", texts) as reading, on_cluster(options.cluster):
            field = options.label or self.origin.field
            # Records have a field of their own, though the training text had none.
            record_field = "label" if not options.label and field in (FILE, FOLDER, MARK) else None
            batches = read_labelled(
                texts, reading, field, options.labels, self._docs(options.docs), record_field
            )
            judged = map_anywhere(partial(self._judge, positive), batches)
            return evaluation.summarise(self.core, positive, judged)

    def info(self) -> dict[str, Any]:
        """The classifier's facts, as `tallylm info --json` prints them.

        Examples:
            >>> classifier.info()["labels"], classifier.info()["training_records"]
            (['money', 'pets'], 5)
        """
        facts = {"model": self.kind, **self.core.describe(), "docs": self.origin.docs}
        facts |= {"multilabel": self.core.multilabel, "labels": self.labels}
        if self.path:
            facts["file_bytes"] = self.size
        return facts | {"privacy": _RECOVERABLE}

    def save(self, path: Output) -> None:
        """Write a `.tally` file. Whatever happens, `path` holds a whole model or what it held.

        Examples:
            >>> classifier.save("topics.tally")
            >>> tallylm.load("topics.tally").labels
            ['money', 'pets']
        """
        write_classifier(Path(path), self.core, self.origin)

    def _docs(self, chosen: str | None) -> str | None:
        """What a document is in a label's folder: as chosen, or as it was in training."""
        return chosen or self.origin.folder_docs

    def _ids(self, labels: Label | Sequence[Label] | None) -> list[int]:
        listed = [] if labels is None else listed_labels(labels)
        return sorted({find_label(self.core.labels, label) for label in listed})

    def _predict(self, top: int | None, among: Sequence[int], batch: Batch) -> Predictions:
        with self._unchanged():
            return predict(self.core, self._values, top, among, batch)

    def _share(self, wanted: Sequence[int], batch: Batch) -> Array:
        core = self.core
        with self._unchanged():
            portions = map(core.probabilities, core.portions(without_marks(batch).texts))
            return np.concatenate([core.share_of(portion, wanted) for portion in portions])

    def _judge(self, positive: int | None, labelled: Labelled) -> evaluation.Judged:
        with self._unchanged():
            return evaluation.judge(self.core, positive, labelled)

    def _identity(self) -> str:
        if self.checksum:
            return self.checksum
        stored = flatten_classifier(self.core, self.origin)
        return fingerprint(stored.settings, *stored.arrays.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded classifier pickles as its path, which each process opens for itself."""
        if self.path:
            from tallylm.api.model import _reload

            return _reload, (self.path, None, self.checksum)
        return _unflatten, (flatten_classifier(self.core, self.origin),)

    def __repr__(self) -> str:
        return f"<tallylm.Classifier {self.kind}, {len(self.core.labels):,} labels>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a classifier has no {name!r}; it has classify and filter")


def _filled(batch: Batch) -> Texts:
    """Less a file's blank lines. Strings from Python all stay, so that results line up."""
    return batch.texts[~blank(batch.texts)] if batch.source else batch.texts


def _columns(work: Callable[[Batch], Predictions], prefix: str, batch: Batch) -> dict[str, Array]:
    return work(batch).columns(prefix)


def _unflatten(stored: Stored) -> Classifier:
    return Classifier(*rebuild_classifier(stored))


def fit_classifier(options: FitOptions) -> Classifier:
    from tallylm.models.classifier import fitting
    from tallylm.models.classifier.examples import ShuffledExamples

    texts, output = options.texts, None if options.output is None else Path(options.output)
    for_language = {name: getattr(options, name) for name in _FOR_LANGUAGE_MODELS}
    extra = [name for name, value in (for_language | {**(options.settings or {})}).items() if value]
    name = min(extra, default="").replace("_", "-")
    require(not extra, f"--{name} is not an option of a classifier, which tunes itself")
    if output:
        check_model_destination(output, paths_among(texts), options.rejects)
        require(not names_arpa(output), NO_ARPA)
    field, seen = options.label or "label", _SeenLabels()
    with learning_with(options, "line", texts, output) as reading:
        batches = read_labelled(texts, reading, field, options.labels, options.docs)
        examples = ShuffledExamples(map(seen.numbered, batches), options.seed)
        names, ids = seen.sorted(examples.size)
        core = fitting.fit(examples.blocks(ids), names, seen.several, options.seed)
        docs = "file" if seen.are_files else options.docs or "line"
        fitted = Classifier(core, Labelling(CLASSIFIER, docs, field, seen.are_text, options.docs))
        if output:
            fitted.save(output)
    return fitted


class _SeenLabels:
    """Numbers the labels as they appear."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._types: set[type] = set()
        self._records = 0
        self.several = self.are_files = False

    def numbered(self, labelled: Labelled) -> "tuple[Texts, Ragged]":
        from tallylm.models.classifier.examples import Ragged
        from tallylm.models.classifier.rows import MAX_LABELS

        (batch, labels), numbers = labelled, self._numbers
        self._types.update(type(label) for each in labels for label in each)
        names = [dict.fromkeys(map(name_of, each)) for each in labels]
        ids = [numbers.setdefault(name, len(numbers)) for each in names for name in each]
        if len(numbers) > MAX_LABELS:
            raise InputError(f"the labels pass the limit of {MAX_LABELS:,} different ones")
        sizes = list(map(len, names))
        self._records += len(sizes)
        self.several |= any(size != 1 for size in sizes)
        self.are_files |= bool(batch.source) and not batch.closed
        return normalize(batch.texts, "nfc"), Ragged(offsets_of(sizes), np.array(ids, np.int32))

    @property
    def are_text(self) -> bool:
        if self._types == {int}:
            return any(abs(int(name)) >= 2**63 for name in self._numbers)
        return not (self._types == {bool} or self._types <= {int, float})

    def sorted(self, text_bytes: int) -> tuple[list[str], Array]:
        """The names in order, and the new id for each number. Raise if they cannot be learned."""
        names = sorted(self._numbers, key=str if self.are_text else json.loads)
        if not text_bytes:
            raise InputError("there is no text to fit")
        if len(names) < 2:
            has = (
                f"every record has the label {names[0]!r:.60}" if names else "no record has a label"
            )
            raise InputError(f"{has}, and a classifier needs at least two labels")
        if len(names) >= self._records > 20 and not self.several:
            raise InputError("no two records have the same label; is --label the right field?")
        for alike in _alike(names):
            progress.warn(f"The labels {alike} are spelled almost alike, and are kept apart.")
            break
        ids = np.empty(len(names), np.int32)
        ids[[self._numbers[name] for name in names]] = np.arange(len(names))
        return names, ids


def _folded(name: str) -> str:
    return name.lower().removesuffix(".0")


def _alike(names: Iterable[str]) -> Iterator[str]:
    for folded, count in Counter(map(_folded, names)).items():
        if count > 1:
            yield " and ".join(repr(name[:40]) for name in names if _folded(name) == folded)
