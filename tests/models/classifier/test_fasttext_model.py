"""fastText's files: the same results as fastText, and a clear refusal of what is not one."""

import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fasttext_files import VARIANTS, awkward_texts, language_model, model_bytes, model_file

from tallylm import ModelFileError
from tallylm._io import store
from tallylm.models.classifier.base import NO_LABEL
from tallylm.models.classifier.fasttext import matrix
from tallylm.models.classifier.fasttext.header import is_fasttext_file
from tallylm.models.classifier.fasttext.model import FastTextModel
from tallylm.text.documents import Texts

from support import write

pytestmark = pytest.mark.usefixtures("here")

TEXTS = awkward_texts()
BATCH = Texts.of_bytes(TEXTS)
TRAINING = """
import fasttext
options = dict(dim=7, epoch=20, lr=0.5, wordNgrams=2, minn=2, maxn=3, bucket=500, thread=1)
model = fasttext.train_supervised("train.txt", loss="hs", verbose=0, **options)
model.save_model("trained.bin")
model.quantize(cutoff=400, qnorm=True, qout=True)
model.save_model("trained.ftz")
"""


def opened(variant="softmax", **changes):
    return FastTextModel.open(model_file(".", variant, **changes))


def assert_matches_fasttext(path, texts):
    peer, model = pytest.importorskip("fasttext").load_model(str(path)), FastTextModel.open(path)
    ids = {label: i for i, label in enumerate(peer.labels)}
    assert [f"__label__{label}" for label in model.labels] == list(ids)
    batch = Texts.of_bytes(texts)
    found, best = model.probabilities(batch), model.top_labels(batch, 1)
    expected = np.zeros_like(found)
    for row, text in enumerate(texts):
        for probability, label in peer.f.predict(text + b"\n", -1, 0.0, "strict"):
            expected[row, ids[label]] = min(probability, 1)
        assert ids[peer.f.predict(text + b"\n", 1, 0.0, "strict")[0][1]] == best.ids[row, 0]
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_results_are_fasttexts(variant):
    assert_matches_fasttext(model_file(".", variant), TEXTS)


def test_files_that_fasttext_trained(here):
    pytest.importorskip("fasttext")
    lines = [f"__label__{i % 260} größer w{i % 260} v{i % 7}" for i in range(600)]
    write("train.txt", "\n".join(lines))
    # On one thread fastText leaves most of its matrix as it found the memory.
    environment = os.environ | {"MALLOC_PERTURB_": "255"}
    subprocess.run([sys.executable, "-c", TRAINING], env=environment, check=True)
    for name in ("trained.bin", "trained.ftz"):
        assert_matches_fasttext(here / name, [line.encode() for line in lines[:50]] + TEXTS[:9])


def test_the_published_language_identifier():
    sentences = ["Das ist ein Haus.", "今日はいい天気ですね。", "Это наш дом", "ini rumah saya"]
    model = FastTextModel.open(language_model())
    ids = model.top_labels(Texts.of(sentences), 1).ids[:3, 0]
    assert [model.labels[i] for i in ids] == ["de", "ja", "ru"]
    assert_matches_fasttext(language_model(), [*map(str.encode, sentences), *TEXTS])


def test_a_case_worked_by_hand():
    matrices = [[3, 0], [0, 0], [0, 6]], [[1, 0], [0, 1]]
    model = opened(dim=2, labels=2, words=[b"yes", b"</s>", b"no"], matrices=matrices)
    found = model.probabilities(Texts.of(["yes", "yes\nunknown no", ""]))
    np.testing.assert_allclose(found[:, 0], 1 / (1 + np.exp([-3 / 2, 3 / 3, 0])), rtol=1e-5)
    starts, stops, weights = model.word_weights(b"yes unknown  no", 0, NO_LABEL)
    assert (starts.tolist(), stops.tolist()) == ([0, 4, 13], [3, 11, 15])
    np.testing.assert_allclose(weights, [1, 0, -2], atol=1e-6)


def test_a_text_with_no_known_feature_has_a_result():
    found = opened(words=[b"cat"], labels=4).probabilities(Texts.of(["", "dog"]))
    np.testing.assert_allclose(found, 0.25)


@pytest.mark.parametrize("variant", ["hs", "softmax", "ova", "many-leaves", "many-labels"])
def test_the_best_labels_are_the_most_probable(variant):
    model = opened(variant)
    everything = model.probabilities(BATCH)
    assert model.multilabel == (variant == "ova")
    assert everything.min() >= 0
    assert everything.max() <= 1
    for k in (1, 3, len(model.labels)):
        ids, best = model.top_labels(BATCH, k)
        assert (best == np.take_along_axis(everything, ids, axis=1)).all()
        assert (np.diff(np.sort(ids)) > 0).all()
        np.testing.assert_allclose(best, -np.sort(-everything)[:, :k], rtol=2e-4)


@pytest.mark.parametrize("variant", ["pruned", "ns"])
def test_a_result_depends_on_its_text_alone(variant):
    model = opened(variant)
    expected = model.probabilities(BATCH)
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(lambda text: model.probabilities(Texts.of_bytes([text]))[0], TEXTS[::-1])
    assert (np.array(list(alone))[::-1] == expected).all()
    many = np.tile(np.arange(60), 80)
    assert (model.probabilities(BATCH[many]) == expected[many]).all()
    assert model.top_labels(BATCH[:0], 2).ids.shape == (0, 2)


@pytest.mark.parametrize("variant", ["quantized", "uneven-parts", "wide-parts", "pruned"])
def test_a_large_quantized_matrix_is_decoded_as_needed(variant, monkeypatch):
    expected = opened(variant).probabilities(BATCH)
    monkeypatch.setattr(matrix, "LARGEST_DECODED", 0)
    assert (opened(variant).probabilities(BATCH) == expected).all()


def test_a_large_file_is_mapped_and_watched(monkeypatch):
    copied = opened("ns")
    monkeypatch.setattr(store, "LARGEST_COPY", 0)
    mapped = FastTextModel.open(copied.path)
    assert (mapped.probabilities(BATCH) == copied.probabilities(BATCH)).all()
    assert copied.watches == ()
    (watch,) = mapped.watches
    watch.check()
    with copied.path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(ModelFileError, match="overwritten"):
        watch.check()


def test_a_pickle_names_the_file():
    model = opened("hs")
    pickled = pickle.dumps(model)
    assert (pickle.loads(pickled).probabilities(BATCH) == model.probabilities(BATCH)).all()
    opened("hs", dim=4)
    with pytest.raises(ModelFileError, match="has changed"):
        pickle.loads(pickled)


def log_odds(model, text, label, other):
    (found,) = model.probabilities(Texts.of([text])).astype(np.float64)
    rest = found[other] if other != NO_LABEL else np.delete(found, label).sum()
    return np.log(found[label] / rest)


def test_word_weights_add_up_to_the_log_odds():
    model = opened(words=[b"the", b"cat"], minn=2, maxn=3)
    text = "the größer __label__l1 cat </s> the"
    weights = model.word_weights(text.encode(), 1, 3).weights
    assert (weights != 0).tolist() == [True, True, False, True, False, False]
    assert weights.sum() == pytest.approx(log_odds(model, text, 1, 3), abs=1e-4)


def test_a_word_pair_is_shared_between_its_words():
    matrices = [[0], [0], [3]], [[1], [0]]  # all pairs share one bucket
    model = opened(dim=1, labels=2, words=[b"a", b"b"], word_ngrams=2, buckets=1, matrices=matrices)
    # There are three words and three pairs. The last pair holds `</s>`, which is no word.
    weights = model.word_weights(b"a b a", 0, 1).weights
    np.testing.assert_allclose(weights, np.array([1.5, 3, 1.5]) / 6, atol=1e-6)


@pytest.mark.parametrize("loss", ["hs", "softmax"])
@pytest.mark.parametrize("other", [NO_LABEL, 4])
def test_a_words_weight_is_the_slope_of_the_log_odds(loss, other):
    rng = np.random.default_rng(1)
    inputs, outputs = rng.normal(size=(2, 6)), rng.normal(size=(7, 6))

    def scaled(factor):
        matrices = inputs * [[factor], [1]], outputs
        return opened(loss=loss, dim=6, labels=7, words=[b"a", b"b"], matrices=matrices)

    above, below = (log_odds(scaled(factor), "a b", 2, other) for factor in (1.01, 0.99))
    weight = scaled(1).word_weights(b"a b", 2, other).weights[0]
    assert weight == pytest.approx((above - below) / 0.02, abs=2e-3)


def test_labels_and_facts():
    model = opened("pruned", names=[b"__label__en", b"#other", b"__label__caf\xe9"])
    assert model.labels == ["en", "#other", "caf\\xe9"]
    facts = {"loss": "hs", "character_ngrams": [1, 4], "word_ngrams": 2, "quantized": True}
    assert facts.items() <= model.describe().items()


def with_field(data, offset, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, offset % len(data), value)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a fastText model"),
        (model_bytes(model=2), r"word vectors \(skipgram\), not a classifier"),
        (model_bytes(model=1), r"word vectors \(cbow\)"),
        (model_bytes(version=13), "format version 13"),
        (model_bytes()[:50], "ends within its header"),
        (model_bytes()[:300], "ends within its dictionary"),
        (model_bytes()[:700], "ends within its input matrix"),
        (model_bytes()[:-1], "ends within its output matrix"),
        (model_bytes(maxn=3, buckets=0), "number of buckets"),
        (model_bytes(maxn=2**30), "n-gram length"),
        (model_bytes(maxn=3, kept=5), "pruned but not quantised"),
        (with_field(model_bytes(), 8, "<i", 2**30), "input matrix has the wrong shape"),
        (with_field(model_bytes(), -4, "<f", np.nan), "output matrix holds a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(ModelFileError, match=cause):
        FastTextModel.open(write("bad.bin", data))


@pytest.mark.parametrize("number", [np.nan, np.inf, 3e38])
def test_a_bad_row_is_refused_when_a_text_reaches_it(number):
    model = opened(dim=1, labels=1, words=[b"good", b"bad"], matrices=([[1], [number]], [[1]]))
    with pytest.raises(ModelFileError, match="input matrix holds a number"):
        model.probabilities(Texts.of(["good", "bad"]))
    with pytest.raises(ModelFileError, match="input matrix holds a number"):
        model.predict_one(b"bad", 1, 0.0)
    assert model.probabilities(Texts.of(["good"])).tolist() == [[1]]


def test_a_file_is_recognised_without_numba():
    assert is_fasttext_file(model_bytes()[:8])
    assert not is_fasttext_file(b"__label__a text")
    script = "import sys, tallylm.models.classifier.fasttext; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
