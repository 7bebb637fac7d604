import pickle
import re
import unicodedata
from collections import Counter

import numpy as np
import pytest

import tallylm
from tallylm._io import store
from tallylm.models.classifier import examples, features, likeness, training_set
from tallylm.tables import perfect
from tallylm.text.documents import Texts

from support import labelled, prose, topical


@pytest.fixture(scope="module")
def topics():
    texts, labels = topical(1500, 12)
    return tallylm.fit(texts, labels=labels)


def accuracy(classifier, texts, labels):
    return np.mean(classifier.classify(texts).label == np.array(labels))


def counts_by_kind(text):
    """The sorted counts of a text's features, for each kind."""
    one = examples.Ragged(np.array([0, 1]), np.zeros(1, np.int32))
    views = examples.encode(examples.Examples(Texts.of([text]), one, np.zeros(1))).views
    found = {}
    for view in views:
        for kind, tally in zip(features.kinds_of(view.addresses), view.counts.tallies, strict=True):
            found.setdefault(int(kind), []).append(int(tally))
    return {kind: sorted(tallies) for kind, tallies in found.items()}


@pytest.mark.parametrize("text", [prose()[:3000], "Þú ÞÚ þú, a-b 12.5 東京都 x 東\tNaïve\nnaïve"])
def test_features_are_those_of_a_slow_reading(text):
    tokens = re.findall(r"[\u3000-\u9fff]|[^\x00-\x20\u3000-\u9fff]+", text)
    tokens = [token for token in tokens if len(token.encode()) < 60 and "_" not in token]
    words, ngrams = Counter(), Counter()
    for token in map(str.lower, set(tokens)):
        words.update(re.findall(r"\w+", token) if len(token) > 1 else [token])
        if len(token) > 1:
            padded = f" {token} "
            ngrams.update(padded[i : i + 3] for i in range(len(token)))
            ngrams.update([padded[:4], padded[-4:]][: 1 + (len(token) > 2)])
            ngrams.update(character for character in token if not character.isascii())
    found = counts_by_kind(" ".join(tokens))
    assert found[features.WORD] == sorted(words.values())
    assert found[features.NGRAM] == sorted(ngrams.values())


def test_a_perfect_hash_gives_each_key_a_slot_of_its_own():
    for count in (0, 1, 5, 20_000):
        keys = np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64)
        _, slots, size = perfect.place(keys)
        assert len(set(slots.tolist())) == count
        assert slots.max(initial=0) < size <= 1.2 * count + 16


def test_it_learns_and_is_calibrated(topics):
    texts, labels = topical(3000, 12, seed=1)
    result = topics.evaluate(texts, labels=labels)
    assert 0.7 < result.accuracy < 0.97  # so that there is doubt to be calibrated
    assert result.calibration_error < 0.05
    assert topics.info()["held_out_accuracy"] == pytest.approx(result.accuracy, abs=0.04)
    assert topics.probabilities(texts).sum(axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("nonsense", ["", " \n", "жзщ фывапр", "zzqx jjkv qqqq", "☃☃ 東京"])
def test_nonsense_gets_a_low_probability(topics, nonsense):
    assert topics.classify(nonsense).probability[0] < 0.15


def test_row_order_and_threads_make_no_difference(here, monkeypatch):
    monkeypatch.setattr(examples, "_BLOCK_BYTES", 9000)
    texts, labels = topical(600, 3)
    texts, labels = [*texts, texts[0], texts[0]], [*labels, "t1", "t2"]
    order = np.argsort(labels, kind="stable")[::-1]
    tallylm.fit(texts, labels=labels, threads=1, output="a.tally")
    tallylm.fit(np.array(texts)[order], labels=np.array(labels)[order], threads=3, output="b.tally")
    assert store.checksum_of(here / "a.tally") == store.checksum_of(here / "b.tally")


def test_a_result_depends_on_its_text_alone(topics):
    texts = [*topical(300, 12, seed=2)[0], "é" * 500 + " café", prose()[:20_000], "a\nb"]
    together = topics.probabilities(texts)
    assert np.array_equal(together[::-1], topics.probabilities(texts[::-1]))
    assert np.array_equal(together[-3:], [topics.probabilities(text)[0] for text in texts[-3:]])
    decomposed = unicodedata.normalize("NFD", texts[-3])
    assert np.array_equal(topics.probabilities([decomposed, "a b"]), together[[-3, -1]])


@pytest.mark.parametrize("labels", [2, 12])
def test_records_of_common_tokens_only_save_time(labels, monkeypatch):
    texts, names = topical(400, labels)
    fast = tallylm.fit(texts, labels=names)
    monkeypatch.setattr(training_set, "_MOST_RECORD_WORDS", 0)
    assert np.allclose(
        tallylm.fit(texts, labels=names).probabilities(texts), fast.probabilities(texts), atol=0.02
    )


def test_a_saved_or_pickled_classifier_is_the_same(topics, here):
    texts = topical(50, 12, seed=3)[0]
    topics.save("m.tally")
    loaded = tallylm.load("m.tally")
    for copy in (loaded, *(pickle.loads(pickle.dumps(each)) for each in (topics, loaded))):
        assert np.array_equal(copy.probabilities(texts), topics.probabilities(texts))


def test_near_copies_do_not_flatter_the_held_out_accuracy():
    texts, labels = topical(300, 2, share=0)
    copies = [text.upper() + " !" for text in texts]
    assert tallylm.fit(texts + copies, labels=labels * 2).info()["held_out_accuracy"] < 0.6


def test_repetition_is_not_length():
    texts = topical(400, 1)[0]
    classifier = tallylm.fit(texts, labels=[len(set(text.split())) > 6 for text in texts])
    assert not classifier.classify(" ".join(texts[0].split()[:1] * 50)).label[0]


def test_a_thousand_labels():
    texts, labels = topical(4000, 1000, share=0.6)
    classifier = tallylm.fit(texts, labels=labels)
    assert accuracy(classifier, *topical(500, 1000, seed=1, share=0.6)) > 0.8
    assert classifier.size < 40e6


def test_a_label_with_one_record_is_found():
    texts, labels = topical(500, 3)
    classifier = tallylm.fit([*texts, "the zebra and the quagga"], labels=[*labels, "rare"])
    assert classifier.classify("a zebra or a quagga").label[0] == "rare"


def test_several_labels_for_a_record():
    def records(seed):
        rng, names = np.random.default_rng(seed), np.array(["red", "green", "blue"])
        labels = [sorted(names[rng.random(3) < 0.4].tolist()) for _ in range(300)]
        return [f"w{rng.integers(50)} " + " and ".join(each) for each in labels], labels

    classifier = tallylm.fit(records(0)[0], labels=records(0)[1])
    texts, labels = records(1)
    assert list(map(sorted, classifier.classify(texts).labels)) == labels
    assert classifier.evaluate(texts, labels=labels).micro_f1 == 1
    assert classifier.probabilities("red and blue").round().tolist() == [[1, 0, 1]]


def test_style_is_read_only_where_it_helps(topics):
    texts = topical(400, 1)[0]
    loud = [text.upper() if number % 2 else text for number, text in enumerate(texts)]
    classifier = tallylm.fit(loud, labels=[0, 1] * 200)
    assert classifier.classify(["NEW WORDS HERE", "new words here"]).label.tolist() == [1, 0]
    assert (classifier.info()["reads_style"], topics.info()["reads_style"]) == (True, False)


def test_text_without_spaces():
    rng = np.random.default_rng(0)
    pairs = [["好看", "不差"], ["不好", "看差"]]  # the same characters, in other pairs
    texts = ["的".join(rng.permutation(pairs[n % 2])) + chr(0x4E00 + n) for n in range(200)]
    classifier = tallylm.fit(texts, labels=[0, 1] * 100)
    assert classifier.classify(["这个好看也不差", "这个不好也看差"]).label.tolist() == [0, 1]


def test_word_weights_add_up_to_the_log_odds(topics):
    shares = []
    for text in topical(20, 12, seed=4)[0]:
        found = topics.core.word_weights(text.encode(), 0, 1)
        assert [text[a:b] for a, b in zip(*found[:2], strict=True)] == text.split()
        logits = topics.core.logits(Texts.of([text]))[0]
        shares.append(logits[0] - logits[1] - found.weights.sum())
    biases = topics.core.parameters.biases
    assert np.median(shares) == pytest.approx(biases[0] - biases[1], abs=1e-3)


def test_select_finds_a_topic_and_scores_no_text_with_a_model_that_saw_it():
    texts, labels = topical(2000, 10, share=0.4)
    wanted = np.array(labels) == "t0"
    like = [text for text, label in zip(*topical(200, 10, 1, 0.4), strict=True) if label == "t0"]
    report = tallylm.select(texts, like=like, keep=wanted.mean(), keep_repetitive=True)
    assert wanted[report.mask].mean() > 0.85
    # A model that had seen a text would score it lower, or higher, than its like that it had not.
    sample = likeness.sample_of([Texts.of(texts)], 0)
    rate = likeness.fit_likeness([text.encode() for text in like], sample, 0.1, 0)
    new_texts, new_labels = topical(2000, 10, seed=2, share=0.4)
    seen, new = rate(Texts.of(texts)), rate(Texts.of(new_texts))
    gaps = [
        seen[wanted == w].mean() - new[(np.array(new_labels) == "t0") == w].mean() for w in (0, 1)
    ]
    assert np.abs(gaps).max() < 0.15


def test_a_sample_is_the_same_in_any_order(monkeypatch):
    monkeypatch.setattr(likeness, "SAMPLED_TEXTS", 20)
    texts = topical(500, 2)[0]
    sample = likeness.sample_of((Texts.of(texts[i : i + 7]) for i in range(0, 500, 7)), 0)
    assert len(sample) == 20
    assert sample == likeness.sample_of([Texts.of(texts[::-1])], 0)


@pytest.mark.parametrize(("name", "least"), [("tq-is", 0.97), ("sms", 0.985)])
def test_public_sets(name, least):
    records = labelled(name)
    classifier = tallylm.fit([r for n, r in enumerate(records) if n % 5], label="label")
    assert classifier.evaluate(records[::5]).accuracy >= least
