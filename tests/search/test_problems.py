import json
from pathlib import Path

import numpy as np
import pytest

import tallylm
from tallylm._runtime.parallel import limit_threads
from tallylm.models.weightless import BitClusters
from tallylm.models.weightless.search import BitClustersProblem
from tallylm.ramnet import RAMLayer, population
from tallylm.ramnet.clusters import LOG_TALLIES
from tallylm.ramnet.population import CompiledTallier, PopulationData
from tallylm.ramnet.population_torch import TorchTallier
from tallylm.search import search_layer
from tallylm.search.genomes import crossover

from support import encode, held_out_prose, prose, write


@pytest.mark.parametrize("tallier", [CompiledTallier, lambda rows: TorchTallier(rows, "auto")])
def test_sums_are_those_of_a_trained_layer(tallier):
    rng = np.random.default_rng(0)
    x, labels = (rng.random((5000, 70)) < 0.04).astype(np.uint8), rng.integers(3, size=(3, 2500))
    neurons = [tuple(rng.permutation(70)[:n].tolist()) for n in (0, 1, 8, 9, 20, 21, 25, 49, 64)]
    sums = tallier(PopulationData(x[:2500], labels, x[2500:], 3, LOG_TALLIES)).sums(
        jobs := [(1, neurons), (0, neurons[:5]), (2, neurons[:1]), (0, neurons[2:3])]
    )
    for found, (task, wiring) in zip(sums, jobs, strict=True):
        layer = RAMLayer(70, wiring, "counting", labels=3)
        layer.write(x[:2500], labels[task])
        assert np.array_equal(found, LOG_TALLIES[layer.tallies(x[2500:])].sum(axis=1))


def test_inheriting_and_the_device_change_no_score(beam, monkeypatch):
    docs, rng = encode(beam, prose()[:4000]), np.random.default_rng(0)
    wiring = BitClusters.wiring_for(docs, beam.tokenizer, 0, BitClusters.Options(neurons=6))

    def problem(device=None):
        return BitClustersProblem(docs, beam.tokenizer, wiring, None, device)

    warm = problem()
    parents = [warm.start, warm.space.random(rng)]
    children = [warm.space.mutated(crossover(*parents, rng), 4, rng) for _ in range(4)]
    warm.score(parents)
    assert warm.score(children) == [problem().score([child])[0] for child in children]
    monkeypatch.setattr(population, "CompiledTallier", lambda rows: TorchTallier(rows, "cpu"))
    assert warm.score(children) == problem("auto").score(children)


def test_a_layer_finds_the_inputs_that_matter():
    x = np.random.default_rng(0).integers(2, size=(1200, 24))
    labels = x[:, 3] + 2 * x[:, 17]
    layer, outcome = search_layer(x[:800], labels[:800], neurons=4, bits=3, evaluations=400)
    assert outcome.score.validation_loss < outcome.start.validation_loss / 2
    assert (layer.classify(x[800:]) == labels[800:]).mean() > 0.95


def test_ram_finds_a_tap_that_its_start_lacks():
    """Each letter is mostly the one five back."""
    rng, letters = np.random.default_rng(0), list("abcde")
    for _ in range(7000):
        letters.append(letters[-5] if rng.random() < 0.7 else rng.choice(list("abcdefgh")))
    train, test = "".join(letters[:6000]), "".join(letters[6000:])
    start = {"counted": ["", "1"], "hidden": [8]}
    found = tallylm.search_wiring(train, tokens="char", wiring=start, evaluations=120)
    plain = tallylm.fit(train, tokens="char", wiring=start)
    assert found.model.evaluate(test).cross_entropy < 0.88 * plain.evaluate(test).cross_entropy


@pytest.mark.parametrize("kind", ["ram", "ram-transformer", "token-clusters", "bit-clusters"])
def test_the_command_gives_a_model_that_fit_repeats_from_its_wiring(cli, kind):
    text, shared = write("a.txt", prose()[:4000]), ["--model", kind, "--seed", 2]
    outputs = "--save-wiring", "w.toml", "--plot", "run.png", "--json"
    facts = json.loads(cli("search", text, "-o", "m.tally", "--evaluations", 12, *shared, *outputs))
    assert facts["evaluations"] == 12
    assert facts["best"]["validation_loss"] <= facts["start"]["validation_loss"]
    assert sorted(path.name for path in Path().iterdir()) == [
        "a.txt",
        "m.tally",
        "run.png",
        "w.toml",
    ]
    cli("fit", text, "-o", "again.tally", "--wiring", "w.toml", *shared)
    with limit_threads(1):
        repeated = tallylm.search_wiring(text, kind, evaluations=12, seed=2).model
    models = tallylm.load("m.tally"), tallylm.load("again.tally"), repeated
    assert len({model.evaluate(held_out_prose()[:500]).cross_entropy for model in models}) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "too little text"),
        ("-o .", "it is a folder"),
        ("--model kn", "--model takes"),
        ("--plot a.txt", "is an input"),
        ("--plot run.jpg", "must end in .png"),
        ("--checkpoint m.tally", "written twice"),
        ("--model bit-clusters --effort max", "not an option"),
    ],
)
def test_mistakes(cli, arguments, cause):
    assert cause in cli.refuses(
        "search", write("a.txt", "a b"), "-o", "m.tally", *arguments.split()
    )
    assert [path.name for path in Path().iterdir()] == ["a.txt"]
