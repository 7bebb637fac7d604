"""Whether a search beats random search, and the default wiring on a new corpus."""

import math
import time

import numpy as np

import tallylm
from benchmarks.ramnet import noisy
from benchmarks.tools import row, shakespeare, table
from tallylm.search import search_layer

METHODS, SEEDS = ("random", "genetic", "tabu"), range(5)


def run(options, folder):
    against_random()
    for path in options.texts:
        against_default(path)


def against_random():
    text = shakespeare()[0]
    train, test = text[:80_000], text[900_000:950_000]

    def on_text(kind, evaluations, population):
        def trial(method, seed):
            budget = {"evaluations": evaluations, "population": population, "from_random": True}
            found = tallylm.search_wiring(
                train, kind, tokens="char", method=method, seed=seed, **budget
            )
            return found.model.evaluate(test).cross_entropy

        return trial

    trials = {
        "`ram`, nats; 240 genomes": on_text("ram", 240, 16),
        "`bit-clusters`, nats; 500 genomes": on_text("bit-clusters", 500, None),
        "a layer, share wrong; 1,000 genomes": on_bits,
    }
    table("From random wiring, on fresh text", "Problem", *METHODS, "Seeds won by genetic, tabu")
    for name, trial in trials.items():
        losses = np.array([[trial(method, seed) for seed in SEEDS] for method in METHODS])
        won = ", ".join(map(str, (losses[1:] < losses[0]).sum(axis=1)))
        row(name, *(f"{by_seed.mean():.3f}" for by_seed in losses), won)


def on_bits(method, seed):
    """Ten noisy patterns of 32 bits, among 96 bits of noise alone."""
    rng = np.random.default_rng(seed)
    x, labels = noisy(rng, rng.random((10, 32)) < 0.5, 4000, 0.15)
    x = np.column_stack([x, rng.integers(2, size=(4000, 96))])
    layer, _ = search_layer(
        x[:2000], labels[:2000], bits=10, method=method, evaluations=1000, seed=seed
    )
    return (layer.classify(x[2000:]) != labels[2000:]).mean()


def against_default(path):
    text = path.read_bytes()[:1_500_000].decode(errors="ignore")
    train, test = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    started = time.perf_counter()
    found = tallylm.search_wiring(train)
    taken, default = time.perf_counter() - started, tallylm.fit(train)
    longer = dict(default.wiring(), lessons=found.wiring["lessons"])
    models = {
        "default": default,
        "default, its gate trained as long": tallylm.fit(train, wiring=longer),
        f"searched: {found.outcome.evaluations:,} genomes, {taken:.0f} s in all": found.model,
    }
    table(
        f"{path.name}, on its last tenth",
        "Wiring",
        "Neurons",
        "Nats",
        "Perplexity, against default",
    )
    losses = [model.evaluate(test).cross_entropy for model in models.values()]
    for (name, model), loss in zip(models.items(), losses, strict=True):
        neurons = model.info()["neurons"] + model.info()["recency_neurons"]
        row(name, neurons, f"{loss:.4f}", f"{math.expm1(loss - losses[0]):+.1%}")
