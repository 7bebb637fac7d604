"""The routes for `score`, `classify` and `complete`, which have the Python calls' names."""

from collections.abc import Mapping
from typing import Any

from tallylm._base.arrays import Array
from tallylm._base.options import given
from tallylm.api.classifier import Classifier
from tallylm.api.model import Model
from tallylm.server.endpoint import Json, check_size
from tallylm.server.errors import check
from tallylm.server.schemas import ClassifyRequest, CompleteRequest, ScoreRequest
from tallylm.server.workers import Batcher, Item, Workers


class ScoringRoutes:
    def __init__(self, model: Model, max_bytes: int) -> None:
        self._model, self._max_bytes, self._workers = model, max_bytes, Workers()
        self._batcher = Batcher(self._score, self._workers)
        model.score(["A text"])  # loads the kernels, which the first request would wait for

    async def score(self, request: ScoreRequest) -> Json:
        texts, contexts = request.texts, request.context
        if contexts is None:
            items: list[Item] = [(text,) for text in texts]
        else:
            problem = "give one context, or one for each text"
            check(len(contexts) in (1, len(texts)), problem, "context")
            contexts = contexts * len(texts) if len(contexts) == 1 else contexts
            items = list(zip(texts, contexts, strict=True))
            size = sum(map(len, texts)) + sum(map(len, contexts))
            check_size(size, self._max_bytes, "the request, with a context before each text,")
        return {"data": await self._batcher.results((contexts is not None, request.end), items)}

    async def complete(self, request: CompleteRequest) -> Json:
        keywords = given({"k": request.k})
        words = await self._workers.call(lambda: self._model.complete(request.prompt, **keywords))
        return {"data": [word._asdict() for word in words]}

    def _score(self, settings: tuple[bool, bool], items: list[Item]) -> list[Json]:
        has_contexts, end = settings
        texts = [item[0] for item in items]
        contexts = [item[1] for item in items] if has_contexts else None
        return _rows(self._model.score(texts, context=contexts, end=end).columns())


class ClassifyingRoutes:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._batcher = Batcher(self._classify, Workers())
        classifier.classify(["A text"])  # loads the kernels

    async def classify(self, request: ClassifyRequest) -> Json:
        # With their types, since 1 and true are equal in Python but name different labels.
        among = tuple((type(label), label) for label in request.among or ())
        items = [(text,) for text in request.texts]
        return {"data": await self._batcher.results((request.top, among), items)}

    def _classify(self, settings: tuple[Any, Any], items: list[Item]) -> list[Json]:
        top, among = settings
        texts, labels = [text for (text,) in items], [label for _, label in among]
        return _rows(self._classifier.classify(texts, top=top, among=labels or None).columns())


def _rows(columns: Mapping[str, Array]) -> list[Json]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
