"""A model that writes given sentences, and an embedder that knows their topics."""

import numpy as np

import tallylm
from tallylm.api.generation import generate
from tallylm.api.options.generating import GenerateOptions
from tallylm.decoding.regulators.embedders import words_of
from tallylm.interface import LanguageModel

REQUEST = "Why is a tomato both a fruit and a vegetable ?"
GOOD = [
    "A tomato grows from the ovary of a flower so it is a fruit .",
    "Cooks use the tomato as a vegetable because of its taste .",
    "So botany and the kitchen both have a claim on the tomato .",
]
TOPICS = [
    "tomato fruit vegetable ovary flower cooks taste botany kitchen",
    "shares prices market traders stock",
    "weather rain cloud",
]


def embed(texts):
    counts = [
        [sum(word in topic.split() for word in words_of(t)) for topic in TOPICS] for t in texts
    ]
    vectors = np.array(counts) + 1e-6
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Scripted(LanguageModel):
    """`script` lists the sentences that may come at each step, the likeliest first."""

    def __init__(self, script, heads=None):
        self.script = [[sentence.split() for sentence in choices] for choices in script]
        words = [REQUEST, *(sentence for choices in script for sentence in choices)]
        self.tokenizer = tallylm.fit(" ".join(words), "beam", tokens="word").tokenizer
        self.heads, self.temperatures = heads, []

    def log_probs(self, docs):
        raise NotImplementedError

    def start(self):
        return (HeadedState if self.heads else State)(self)

    def run(self, length=None, regulate=True, anchors=(), **settings):
        length, trace = length or sum(len(choices[0]) for choices in self.script), []
        limits = {"embedder": embed, "delta_risk": 0.6, "mu_wdt": 0.65}
        options = (
            {"regulate": limits | settings, "trace": trace, "anchors": anchors} if regulate else {}
        )
        options |= {"length": length, "temperature": 0, "allow_loops": True, "seed": 0}
        return "".join(
            generate(self, "scripted", GenerateOptions(REQUEST, **options))
        ).strip(), trace


class State:
    def __init__(self, model):
        self.model, self.words = model, []

    def push(self, token):
        self.words.append(self.model.tokenizer.vocabulary[token])

    def rewind(self, count):
        del self.words[len(self.words) - count :]

    def next_log_probs(self):
        names, script = self.model.tokenizer.vocabulary, self.model.script
        *done, begun = " ".join(self.words[self.words.index("?") + 1 :]).split(".")
        begun, logs = begun.split(), np.full(len(names), -3000.0)
        for rank, words in reversed(list(enumerate(script[min(len(done), len(script) - 1)]))):
            if words[: len(begun)] == begun:
                logs[names.index(words[len(begun)])] = -2.0 * rank
        if logs.max() == -3000:
            logs[names.index(".")] = 0
        return logs - logs.max()


class HeadedState(State):
    def steer_heads(self, temperatures=None, flatness=0.0):
        self.model.temperatures.append(temperatures)

    def attention(self, first_key=False):
        return self.model.heads(self.words.count("."))
