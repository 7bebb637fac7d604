"""`tallylm.fasttext` answers as fastText's module does."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fasttext_files import awkward_texts, language_model, model_file

import tallylm
import tallylm.fasttext as fasttext
from tallylm._io import store
from tallylm.models.classifier.base import Labeller

from support import write

pytestmark = pytest.mark.usefixtures("here")

TEXTS = ["the cat sat", "", "größer мир 日本語 unseen", "a __label__l1 mat", "on the mat " * 2000]


def both(path):
    return fasttext.load_model(path), pytest.importorskip("fasttext").load_model(str(path))


def assert_same(ours, theirs):
    """In types and shapes too. fastText's probabilities may exceed 1."""
    assert type(ours) is type(theirs)
    if isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, np.minimum(theirs, 1), rtol=0, atol=2e-6)
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == pytest.approx(theirs, abs=2e-6)


@pytest.mark.parametrize("variant", ["softmax", "hs", "pruned"])
@pytest.mark.parametrize(("k", "threshold"), [(1, 0), (3, 0.0), (-1, 0.0), (99, 0.1), (1, 0.6)])
def test_predictions_are_fasttexts(variant, k, threshold):
    ours, theirs = both(model_file(".", variant))
    for text in [*TEXTS, TEXTS]:
        assert_same(ours.predict(text, k, threshold), theirs.predict(text, k, threshold))


def test_each_label_over_the_threshold_under_one_versus_all():
    ours, theirs = both(model_file(".", "ova", labels=40))
    for text in TEXTS:
        found, expected = (
            dict(zip(*m.predict(text, -1, 0.5), strict=True)) for m in (ours, theirs)
        )
        assert found == pytest.approx(expected, abs=1.1e-5)


def test_the_binding_adds_the_end_of_a_line_only_after_a_newline():
    ours, theirs = both(model_file(".", "hs"))
    for text in ("the cat", "the cat\n"):
        assert_same(
            ours.f.predict(text, 2, 0.0, "strict"), theirs.f.predict(text, 2, 0.0, "strict")
        )


@pytest.mark.parametrize("variant", ["ns", "pruned"])
def test_words_labels_and_vectors_are_fasttexts(variant):
    ours, theirs = both(model_file(".", variant))
    for ask in (
        lambda model: (model.labels, model.get_dimension(), model.is_quantized()),
        lambda model: model.get_labels(include_freq=True),
        lambda model: model.get_words(True, "replace"),
        lambda model: [model.get_word_id(word) for word in ("cat", "dog", "__label__l1")],
        lambda model: [model.get_label_id(label) for label in ("__label__l1", "__label__x")],
    ):
        np.testing.assert_equal(ask(ours), ask(theirs))
    for ask in (
        lambda model: [model.get_sentence_vector(text) for text in TEXTS],
        lambda model: [model[word] for word in ("cat", "unseen", "</s>")],
    ):
        np.testing.assert_allclose(ask(ours), ask(theirs), atol=1e-5)
    assert ("cat" in ours, "dog" in ours, "__label__l1" in ours) == (True, False, False)


@pytest.mark.parametrize(("k", "threshold"), [(1, 0.0), (2, 0.2), (-1, 0.0)])
def test_precision_and_recall_are_fasttexts(k, threshold):
    ours, theirs = both(model_file(".", "softmax", maxn=3))
    lines = [
        b"__label__l%d " % (i % 4) + text + b" __label__l2" * (i % 3 == 0) + b"\n"
        for i, text in enumerate(awkward_texts()[8:60])
        if b"\0" not in text
    ]
    write("test.txt", b"".join(lines) + b"no label\n\n__label__new cat\n")
    assert ours.test("test.txt", k, threshold) == theirs.test("test.txt", k, threshold)
    found, expected = (model.test_label("test.txt", k, threshold) for model in (ours, theirs))
    assert found.keys() == expected.keys()
    for label in found:
        np.testing.assert_equal(found[label], expected[label])


def test_a_newline_is_a_space_and_bytes_are_text():
    model = fasttext.load_model(model_file(".", "ns"))
    assert_same(model.predict("the\ncat\n", 2), model.predict(b"the cat", 2))
    assert_same(model.predict(("the\ncat", b"a")), model.predict(["the cat", "a"]))
    assert model.predict([]) == ([], [])


def test_a_label_that_is_not_utf8():
    model = fasttext.load_model(model_file(".", names=[b"__label__caf\xe9"]))
    assert model.predict("a", on_unicode_error="replace")[0] == ("__label__caf\ufffd",)
    assert model.predict(["a"], on_unicode_error="ignore")[0] == [["__label__caf"]]
    with pytest.raises(UnicodeDecodeError):
        model.predict("a")


def test_threads_share_a_model():
    model, texts = fasttext.load_model(model_file(".", "hs")), awkward_texts() * 3
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda text: model.predict(text, 3), texts))
    np.testing.assert_equal(found, [model.predict(text, 3) for text in texts])


def test_a_model_is_pickled_and_saved(here):
    path = model_file(".", "pruned")
    model, original = fasttext.FastText._FastText(model_path=str(path)), path.read_bytes()
    assert_same(pickle.loads(pickle.dumps(model)).predict(TEXTS), model.predict(TEXTS))
    path.unlink()
    model.save_model("copy.ftz")
    assert (here / "copy.ftz").read_bytes() == original


def test_a_mapped_file_that_is_cut_gives_an_error(monkeypatch):
    monkeypatch.setattr(store, "LARGEST_COPY", 0)
    model = fasttext.load_model(path := model_file(".", "ova"))
    with path.open("ab") as file:
        file.write(b"more")
    for text in ("the cat", ["the cat"]):
        with pytest.raises(tallylm.ModelFileError, match="overwritten"):
            model.predict(text)


class ByLength(Labeller):
    labels, multilabel = ("short", "long"), False
    word_weights = describe = None

    def probabilities(self, texts):
        return np.where(texts.sizes[:, None] < 5, np.float32([0.75, 0.25]), np.float32([0.4, 0.6]))


def test_a_classifier_that_is_not_fasttexts(monkeypatch):
    monkeypatch.setattr(fasttext, "load", lambda _: SimpleNamespace(core=ByLength(), watches=()))
    model, short, long = fasttext.load_model("any.tally"), "__label__short", "__label__long"
    assert model.labels == [short, long]
    assert_same(model.predict("a long one", -1), ((long, short), np.array([0.6, 0.4])))
    assert_same(
        model.predict(["a", "a long one"], 2, 0.7),
        ([[short], []], [np.float32([0.75]), np.float32([])]),
    )
    write("test.txt", "__label__short a\n__label__short a long one\n")
    assert model.test("test.txt") == (2, 0.5, 0.5)
    with pytest.raises(ValueError, match="needs a model that fastText trained"):
        model.get_words()


def test_mistakes_are_value_errors_as_in_fasttext():
    model = fasttext.load_model(model_file("."))
    tallylm.fit(["a b"], "kn", output="lm.tally")
    for mistake, cause in [
        (lambda: model.predict("a", k=0), "k needs to be 1 or higher"),
        (lambda: model.predict(["a"], k=-2), "k needs to be 1 or higher"),
        (lambda: model.predict("\ud800"), "surrogate"),
        (lambda: model.predict(["\ud800"]), "surrogate"),
        (lambda: model.test("missing.txt"), "missing.txt"),
        (lambda: fasttext.load_model("missing.bin"), "missing.bin"),
        (lambda: fasttext.load_model("lm.tally"), "not a classifier"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mistake()
    for wrong in (None, [None], 3):
        with pytest.raises(TypeError, match="a string, or a list"):
            model.predict(wrong)


def test_datatrove_identifies_languages_with_it():
    lid = pytest.importorskip("datatrove.utils.lid")
    from datatrove.data import Document

    results = []
    for model in both(language_model()):
        identifier = lid.FT176LID()
        identifier._model = model
        results.append(identifier.predict(Document("Das ist ein Haus.\nEs ist alt.", "1")))
    ((language, _), ours), (_, theirs) = results
    assert language == "de"
    assert ours == pytest.approx(theirs, abs=1e-4)
