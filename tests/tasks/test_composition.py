"""The tasks on which loops matter, and what lets a network go past its trained lengths."""

from random import Random

import pytest
import torch

import tallylm
from tallylm.models.neural.network import LoopTrace, Transformer
from tallylm.tasks import prompted_study
from tallylm.tasks.addition import Addition
from tallylm.tasks.base import Example
from tallylm.tasks.brackets import Brackets, first_error
from tallylm.tasks.composition import TABLES, Hops, Lookup, hopped, looked_up
from tallylm.tasks.prompted import ListedTask
from tallylm.testing import check_model

from support import TINY

SMALL = {"width": 16, "heads": 2, "hidden": 16, "batch_tokens": 64}


def test_lookup_applies_its_tables_from_left_to_right():
    assert looked_up("3acf") == TABLES["f"][TABLES["c"][TABLES["a"]["3"]]]
    assert all(sorted(table.values()) == sorted(table) for table in TABLES.values())
    task, rng = Lookup(), Random(0)
    assert {len(task.draw(rng, 1.0).prompt) - 1 for _ in range(500)} == {1, 2, 3, 4, 5}


def test_a_hop_goes_to_what_followed_the_letter_before():
    assert [hopped("bdabca", hops) for hops in (1, 2, 3)] == ["b", "d", None]
    example = Hops().example(Random(0), 3)
    assert example.prompt.startswith(">>>")
    assert Hops().tied(example) == (Example(example.prompt[3:], hopped(example.prompt[3:], 3)), 3)


def test_each_batch_of_hops_runs_as_many_loops_as_it_has_hops():
    task, rng = Hops(), Random(0)
    examples = [task.draw(rng, 1.0) for _ in range(100)]
    groups = list(task.study.rows.groups(examples, 300))
    assert sum(map(len, groups)) == 100
    for group in groups:
        assert {task.study.rows(group).loops} == {each.prompt.count(">") for each in group}


@pytest.mark.parametrize(("control", "lead"), [(None, ""), ("unshared", "--")])
def test_hops_trains_on_each_prefix_and_tests_on_the_whole_alone(control, lead):
    rows, group = Hops(control=control).study.rows, [Example(">>bdabca", "d")]
    trained, tested = rows(group, Random(0)), rows(group)
    spelled = {-1: "-", 2: "$"} | {token: symbol for symbol, token in rows.coder.ids.items()}
    assert "".join(map(spelled.get, trained.targets[0])) == lead + "-----dd$"
    assert "".join(map(spelled.get, tested.targets[0])) == "d$"


def test_digits_of_one_place_value_share_a_position():
    _, positions = Addition().placed(Example("57+68", "521"), "coupled", None)
    assert positions == [2, 1, 0, 2, 1, 0, 1, 2, 3]


def test_brackets_are_renumbered_in_training_alone():
    task, rng, starts = Brackets(), Random(0), set()
    for example in (task.draw(rng, 1.0) for _ in range(300)):
        assert task.placed(example, "digits", None) == (example, None)
        (text, answer), positions = task.placed(example, "digits", rng)
        starts.add(start := positions[0] if positions else 0)
        assert answer == (
            error if (error := first_error(text)) == "--" else f"{int(error) + start:02}"
        )
    assert max(starts) > 80


def test_a_token_settles_whatever_follows_it_and_whatever_is_beside_it():
    shape = Lookup(**SMALL).study.shape
    network = Transformer.seeded(shape, 19, 0).requires_grad_(False)
    network.head.weight.normal_(generator=torch.Generator().manual_seed(0))
    tokens = torch.randint(3, 19, (4, 30), generator=torch.Generator().manual_seed(0))
    whole = network(tokens, loops=200, trace=(trace := LoopTrace(settles=True)))
    assert 1 < trace.spent.min() <= trace.spent.max() < 200
    assert (trace.spent.diff() >= 0).all()
    alone = network(tokens[:1, :11], loops=200, trace=LoopTrace(settles=True))
    assert torch.allclose(alone, whole[:1, :11], atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "looped"])
def test_coupled_positions_keep_the_contract(kind):
    check_model(
        tallylm.fit("the cat sat on the mat " * 20, kind, positions="coupled", **TINY), bulk=500
    )


@pytest.mark.parametrize(
    ("name", "control", "columns", "steps"),
    [
        ("lookup", None, ["128 loops", "settled"], 2),
        ("hops", None, ["16 loops", "tied"], 2),
        ("hops", "unshared", ["4 loops"], 2),
        ("lookup", "one-loop", ["64 loops", "128 loops"], 4),
    ],
)
def test_columns_and_controls(name, control, columns, steps):
    result = tallylm.task(name, control=control, seeds=1, examples=1, steps=2, **SMALL)
    assert list(next(iter(result.table.values())))[-2:] == columns
    assert result.detail["steps"] == steps
    assert bool(result.detail["halts_after"]) == ("settled" in columns)


def test_one_loop_is_scored_at_one_loop(monkeypatch):
    def measure(network, rows, examples, counts):
        return {"accuracy": [1 / count for count in counts], "baseline": 0.0}

    monkeypatch.setattr(prompted_study, "measure", measure)
    result = tallylm.task("addition", control="one-loop", seeds=1, examples=1, steps=1, **SMALL)
    assert (result.score, result.detail["control"]) == (1.0, "one-loop")
    assert result.detail["most_lost_to_more_loops"] == 1 - 1 / 32
    assert "positions that the task gives" in result.structure


def test_one_loop_gets_its_further_steps_on_a_small_set_too():
    examples = [Example("ab", "ba")]
    tasks = (ListedTask(examples, examples, control=control) for control in (None, "one-loop"))
    assert [task.study.recipe.steps for task in tasks] == [600, 1200]


def test_an_unknown_control_is_told_of_all_the_others():
    with pytest.raises(tallylm.OptionError, match="renamed, one-loop, unshared"):
        Lookup(control="one")


def test_a_gpu_gets_the_same_targets_in_fewer_shapes():
    study = Brackets(batch=6).study
    (ragged,) = study.batches(0)(0, 0.0)
    study.device = torch.device("cuda")
    (padded,) = study.batches(0)(0, 0.0)
    assert (len(ragged.inputs), len(padded.inputs), padded.inputs.shape[1] % 8) == (6, 8, 0)
    assert [*padded.targets[padded.targets >= 0]] == [*ragged.targets[ragged.targets >= 0]]
    assert ragged.padded(1).inputs.shape[1] == ragged.inputs.shape[1]
