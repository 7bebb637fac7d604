"""Scoring 50 genomes of 3,200 neurons, against plain Python."""

import math
import time

import numpy as np

import tallylm
from benchmarks.tools import GPT2, gpu_name, row, table, tokens_of, wikitext
from tallylm._runtime.parallel import limit_threads
from tallylm.models.options import ClustersOptions
from tallylm.models.weightless import BitClusters
from tallylm.models.weightless.search import BitClustersProblem
from tallylm.search.genomes import crossover
from tallylm.text.documents import Documents

GENOMES, NEURONS, BITS, WRITTEN, SAMPLED = 50, 200, 20, 100_000, 32


def run(options, folder):
    text = wikitext("train").read_text("utf-8")[:600_000]
    model = tallylm.fit(text[:100], "beam", tokens=GPT2)
    docs = Documents.of([tokens_of(model, text)[: WRITTEN + 10_000]])
    sizes = ClustersOptions(neurons=NEURONS, bits=BITS)
    wiring = BitClusters.wiring_for(docs, model.tokenizer, 0, sizes)
    rng = np.random.default_rng(0)

    def problem_on(device):
        problem = BitClustersProblem(docs, model.tokenizer, wiring, rng, device)
        problem.score([tuple(cluster[:1] for cluster in problem.start)])  # leaves out compiling
        return problem

    problem = problem_on(None)
    widths = np.full((16, NEURONS), BITS)
    parents = [wiring.drawn(widths, rng).clusters for _ in range(GENOMES)]
    pairs = rng.integers(GENOMES, size=(GENOMES, 2))
    children = [
        problem.space.mutated(crossover(parents[a], parents[b], rng), 1, rng) for a, b in pairs
    ]
    neurons = [wires for cluster in parents[0] for wires in cluster]
    plain = plain_seconds(problem, neurons[:: len(neurons) // SAMPLED]) * len(neurons) / SAMPLED
    table("Bit clusters on GPT-2 tokens", "Genomes", "Genomes a second", "Against plain Python")
    row("plain Python, from a sample of the neurons", f"{1 / plain:.4f}", "")
    ways = {"compiled, on two threads": (None, 2)}
    if gpu := gpu_name():
        ways[f"on {gpu}"] = "cuda", None
    for way, (device, threads) in ways.items():
        scorer = problem_on(device)
        for name, genomes in (("unrelated ones", parents), ("their children", children)):
            started = time.perf_counter()
            with limit_threads(threads):
                scorer.score(genomes)
            each = (time.perf_counter() - started) / len(genomes)
            row(f"{name}, {way}", f"{1 / each:.2f}", f"{plain / each:,.0f}×")


def plain_seconds(problem, neurons):
    """Dictionaries and lists, with the inputs made ready beforehand."""
    written, held = problem.written.tolist(), problem.held.tolist()
    targets, sums = (problem.targets & 1).tolist(), [0.0] * len(held)

    def address(bits, wires):
        value = 0
        for wire in wires:
            value = 2 * value + bits[wire]
        return value

    started = time.perf_counter()
    for wires in neurons:
        cells = {}
        for bits, target in zip(written, targets, strict=True):
            cells.setdefault(address(bits, wires), [0, 0])[target] += 1
        for position, bits in enumerate(held):
            zeros, ones = cells.get(address(bits, wires), (0, 0))
            sums[position] += math.log((ones + 0.5) / (zeros + 0.5))
    return time.perf_counter() - started
