"""Training the gate by Adam, each fold against tables that never saw it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import Array
from tallylm._runtime.parallel import map_shards
from tallylm.models.ram.bench import Bench, Network
from tallylm.models.ram.gate import Gate, Learner
from tallylm.models.ram.paths import Walk, floored_log, walk_paths
from tallylm.models.ram.tape import Tape
from tallylm.tables.packed import Tables

_RATE = 0.001
# Copies of the gate learn side by side and are averaged after each round. Their number is fixed,
# so that the model does not depend on the number of threads.
_REPLICAS = 2
_TOKENS_PER_ROUND = 6_000
_FEWEST_ROUNDS = 8


class Course(NamedTuple):
    """One fold, ready to learn from."""

    tables: Tables
    tape: Tape
    training: Array
    test: Array


class _Replica(NamedTuple):
    gate: Gate
    learner: Learner
    courses: Sequence[tuple[Course, Bench]]


def train_gate(network: Network, courses: Sequence[Course]) -> None:
    """Change the weights of `network.gate` in place."""
    gate = network.gate
    replicas = [
        _Replica(
            gate.copy(),
            Learner.for_gate(gate),
            [(course, Bench.for_network(network)) for course in courses[first::_REPLICAS]],
        )
        for first in range(min(_REPLICAS, len(courses)))
    ]
    tokens = sum(int(np.diff(course.training[:, :2]).sum()) for course in courses)
    rounds = max(_FEWEST_ROUNDS, tokens // _TOKENS_PER_ROUND)
    ignored = np.zeros(max(len(course.tape.tokens) for course in courses))

    def learn(done: int, replica: _Replica) -> Array:
        replica.gate.weights[:] = gate.weights
        rate = _RATE * min(1, 1.5 * (1 - done / rounds))
        for (tables, tape, runs, _), bench in replica.courses:
            part = runs[len(runs) * done // rounds : len(runs) * (done + 1) // rounds]
            own = network._replace(tables=tables, gate=replica.gate)
            walk = Walk.learning(replica.learner, rate)
            walk_paths(own, tape, part, bench, ignored, walk)
        return replica.gate.weights

    for done in progress.track(range(rounds), "Training the gate", rounds):
        gate.weights[:] = np.mean(list(map_shards(partial(learn, done), replicas)), axis=0)


def held_out_nats(network: Network, courses: Sequence[Course]) -> tuple[float, int]:
    """The loss on tokens that neither the tables nor the gate learned from, and their number."""

    def log_probs(course: Course) -> Array:
        probs, own = np.ones(len(course.tape.tokens)), network._replace(tables=course.tables)
        walk_paths(own, course.tape, course.test, Bench.for_network(own), probs, Walk.plain())
        return floored_log(probs)

    tokens = sum(int(np.diff(course.test[:, :2]).sum()) for course in courses)
    nats = -sum(float(logs.sum()) for logs in map_shards(log_probs, courses))
    return nats, tokens
