"""`Classifier`, which users hold."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tallylm._base.arrays import Array
from tallylm._base.errors import OptionError
from tallylm._base.options import method_takes
from tallylm._io.files import Output, refuse_overwriting
from tallylm._io.store import fingerprint
from tallylm._io.urls import as_path, size_of_file
from tallylm._runtime.parallel import map_anywhere, map_shards, on_cluster
from tallylm.api.corpus import annotate_files, filtered
from tallylm.api.opened import Opened
from tallylm.api.options.corpus import (
    ClassifyFilesOptions,
    ClassifyOptions,
    EvaluateLabelsOptions,
    ExplainLabelOptions,
    FilterByLabelOptions,
)
from tallylm.api.reading import paths_among, reading_with, short_call
from tallylm.api.storage import (
    CLASSIFIER,
    Labelling,
    flatten_classifier,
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
    read_labelled,
    without_marks,
)

if TYPE_CHECKING:
    from tallylm.analysis.attribution import Attribution
    from tallylm.corpus.report import FilterReport

_RECOVERABLE = (
    "Words of the training text can be found by trying them. Share it as you would those."
)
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
            return size_of_file(self.path)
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
        if not keywords and (batch := short_call(texts, keywords, self.origin.docs)):
            return self._predict(None, (), batch)
        options = ClassifyOptions(texts=texts, **keywords)
        work = partial(self._predict, options.top, self._ids(options.among))
        if batch := short_call(texts, keywords, self.origin.docs):
            return work(batch)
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
            pages.check_page_destination(as_path(output), paths_among(texts))
        with self._unchanged(), reading_with(options, self.origin.docs, texts) as reading:
            form = "nfc" if self.kind == CLASSIFIER else "none"
            batches = map(without_marks, read_inputs(texts, reading))
            parts = (normalize(_filled(batch), form) for batch in batches)
            found = attribution.attribute(self.core, self.name, parts, label)
        if output is not None:
            pages.write_page(as_path(output), found.page())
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
        refuse_overwriting([self.path] if self.path else [], [as_path(output) if output else None])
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
            docs = options.docs or self.origin.folder_docs
            # Records have a field of their own, though the training text had none.
            record_field = "label" if not options.label and field in (FILE, FOLDER, MARK) else None
            batches = read_labelled(texts, reading, field, options.labels, docs, record_field)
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
        write_classifier(as_path(path), self.core, self.origin)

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
            from tallylm.api.pickling import reloaded

            return reloaded, (self.path, self.checksum, {})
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
