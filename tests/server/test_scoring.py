"""The routes for score, classify and complete give what Python gives."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tallylm
from tallylm.server.workers import Batcher, Workers

from support import sentences, topical


def column(reply, name):
    return [row[name] for row in reply["data"]]


@pytest.mark.parametrize(
    "options",
    [{}, {"end": False}, {"context": "w1 "}, {"context": ["w2 ", "", "w3\nw1 "], "end": False}],
)
def test_scores_are_pythons(kn, client, options):
    texts = ["w1 w2 w3", "w4 zebra", "w2\nw1 w1"]
    reply, scores = client.ask("/v1/score", texts=texts, **options), kn.score(texts, **options)
    for name, values in scores.columns().items():
        assert column(reply, name) == values.tolist()


def test_one_text_no_text_and_a_blank_one(client):
    assert column(client.ask("/v1/score", texts="w1 w2"), "tokens") == [3]
    assert client.ask("/v1/score", texts=[])["data"] == []
    assert column(client.ask("/v1/score", texts=" "), "bits_per_byte") == [None]


def test_clients_at_once_each_get_their_own_scores(kn, client):
    texts = sentences(3000, seed=1)
    asked = [
        {
            "texts": texts[start : start + (2000 if start == 5 else start % 3 + 1)],
            "end": start % 2 > 0,
        }
        | ({"context": f"w{start} "} if start % 4 == 0 else {})
        for start in range(48)
    ]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda fields: client.ask("/v1/score", **fields), asked))
    for fields, reply in zip(asked, replies, strict=True):
        assert column(reply, "log_prob") == kn.score(**fields).log_prob.tolist()


def test_requests_that_wait_are_joined_but_share_no_failure():
    calls, started, free = [], threading.Event(), threading.Event()

    def shout(settings, items):
        started.set()
        free.wait()
        calls.append("".join(text for (text,) in items))
        if "!" in calls[-1]:
            raise ValueError("no")
        return [settings + text for (text,) in items]

    async def ask_all():
        batcher = Batcher(shout, Workers())
        first = asyncio.create_task(batcher.results("1", [("a",)]))
        await asyncio.to_thread(started.wait)
        asked = ["1b", "2c", "1x", "1d", "2!"]
        later = [asyncio.create_task(batcher.results(key, [(text,)])) for key, text in asked]
        await asyncio.sleep(0)
        later.pop(2).cancel()
        free.set()
        return await asyncio.gather(first, *later, return_exceptions=True)

    *results, failure = asyncio.run(ask_all())
    assert results == [["1a"], ["1b"], ["2c"], ["1d"]]
    assert isinstance(failure, ValueError)
    assert calls == ["a", "bd", "c!", "c", "!"]


def test_complete_gives_pythons_words(kn, client):
    words = [word._asdict() for word in kn.complete("w1 w", k=3)]
    assert len(words) == 3
    assert client.ask("/v1/complete", prompt="w1 w", k=3)["data"] == words


def test_a_classifier_classifies_and_does_nothing_else(serve):
    texts, labels = topical(90, 3)
    classifier = tallylm.fit(texts, labels=labels)
    client = serve(classifier, alias="topics")
    for options in [{}, {"top": 2}, {"among": ["t0", "t2"]}]:
        reply = client.ask("/v1/classify", texts=texts[:9], **options)
        for name, values in classifier.classify(texts[:9], **options).columns().items():
            assert column(reply, name) == values.tolist()
    assert "'t9'" in client.refusal("/v1/classify", texts="a", among="t9")["message"]
    assert "/v1/classify" in client.refusal("/v1/completions", 404)["message"]
    assert column(client.get("/v1/models").json(), "id") == ["topics"]
