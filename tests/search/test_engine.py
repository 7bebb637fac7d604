from types import SimpleNamespace

import numpy as np
import pytest

from tallylm._base.errors import OptionError
from tallylm._io.store import Checkpoint
from tallylm._runtime.parallel import limit_threads
from tallylm.search import Score, Settings, Space, engine, run_search
from tallylm.search.engine import STOP, next_heat
from tallylm.search.genomes import TabuSearch, crossover, ranks

SPACE = Space([(1, 3)] * 6, (1, 5), (2, 4), np.ones(30))


class Target:
    """Cluster `i` wants its wires low if `i` is even, and high otherwise."""

    space, start = SPACE, SPACE.random(np.random.default_rng(99))

    def __init__(self, gap=lambda loss: 0, die_after=None):
        self.gap, self.die_after, self.scored = gap, die_after, 0

    def score(self, genomes):
        self.scored += len(genomes)
        if self.die_after and self.scored > self.die_after:
            raise KeyboardInterrupt
        losses = [
            np.mean(
                [abs(29 * (i % 2) - np.mean(wires)) for i, part in enumerate(g) for wires in part]
            )
            for g in genomes
        ]
        return [Score(loss, -loss, loss + self.gap(loss), -loss) for loss in map(float, losses)]


def test_changes_stay_inside_the_space():
    rng, genome = np.random.default_rng(0), Target.start
    for _ in range(300):
        genome = SPACE.mutated(crossover(genome, SPACE.random(rng), rng), 3, rng)
        assert all(1 <= len(cluster) <= 3 for cluster in genome)
        for wires in (wires for cluster in genome for wires in cluster):
            assert 1 <= len(wires) == len(set(wires)) <= 5


@pytest.mark.parametrize("method", ["genetic", "tabu"])
@pytest.mark.parametrize("seed", range(3))
def test_it_beats_random_search_at_an_equal_budget(method, seed):
    def best(name):
        outcome = run_search(Target(), Settings(name, evaluations=400, from_random=True, seed=seed))
        assert outcome.evaluations == 400
        return outcome.score.loss

    assert best(method) < best("random")


def test_tabu_takes_a_worse_move_and_will_not_undo_it():
    start, rng = Target.start, np.random.default_rng(0)
    tabu = TabuSearch(SPACE, "loss", 2, False, [(start, Score(1, 0, 1, 0))])
    first, second = tabu.propose(1, rng)
    tabu.take([(first, Score(3, 0, 3, 0)), (second, Score(2, 0, 2, 0))])
    assert tabu.kept[0][0] == second
    cluster, old, new = tabu.barred[0][0]
    for loss, expected in ((1.5, "other"), (0.5, "back")):
        copy = TabuSearch(
            SPACE, "loss", 2, False, list(tabu.kept), list(tabu.barred), record=tabu.record
        )
        other = copy.propose(1, rng)[1]
        copy._tried[1] = []
        copy._tried[0] = [tabu.barred[0][0]._make((cluster, new, old))]
        copy.take([(start, Score(loss, 0, 0, 0)), (other, Score(9, 0, 9, 0))])
        assert copy.kept[0][0] == {"other": other, "back": start}[expected]


def test_the_three_fitnesses():
    scores = [Score(1, 0.1, 0, 0), Score(2, 0.3, 0, 0), Score(3, 0.2, 0, 0)]
    assert ranks(scores, "loss").tolist() == [1, 2, 3]
    assert ranks(scores, "accuracy").tolist() == [3, 1, 2]
    assert ranks(scores, "harmonic") == pytest.approx([1.5, 4 / 3, 2.4])


def test_the_monitor():
    rises = [-0.005, 0.005, -0.005, 0.02, -0.005, -0.02, 0.04]
    heat = 1
    assert [heat := next_heat(heat, risen, 10) for risen in rises] == [1, 2, 2, 3, 3, 1, STOP]
    assert next_heat(1, 0.04, idle_rounds=2) == 3


def test_overfitting_stops_it_and_the_best_validated_genome_stays():
    outcome = run_search(Target(gap=lambda loss: -2 * loss), Settings(evaluations=500))
    assert (outcome.stopped_by, outcome.best) == ("overfitting", Target.start)
    assert outcome.evaluations < 200


@pytest.mark.parametrize("method", ["genetic", "tabu", "random"])
def test_a_killed_search_resumes_to_the_same_end(method, tmp_path):
    settings, keeper = Settings(method, evaluations=300), Checkpoint(tmp_path / "run", "key", 0)
    with pytest.raises(KeyboardInterrupt):
        run_search(Target(die_after=150), settings, keeper)
    resumed, whole = (
        run_search(problem := Target(), settings, keeper),
        run_search(Target(), settings),
    )
    assert (resumed.best, resumed.score, resumed.evaluations) == (whole.best, whole.score, 300)
    assert problem.scored < 210


def test_a_time_budget_ends_it(monkeypatch):
    problem = Target()
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: problem.scored))
    with limit_threads(1):
        run_search(problem, Settings(seconds=50))
    assert problem.scored == 50


@pytest.mark.parametrize(
    "bad",
    [{"method": "x"}, {"fitness": "x"}, {"seconds": 0}, {"evaluations": 0}, {"population": 1}],
)
def test_bad_settings(bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        Settings(**{"seconds": 1} | bad)
