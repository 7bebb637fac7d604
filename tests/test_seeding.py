"""The suite repeats, even where a test gives no seed."""

import random


def test_a_call_with_no_seed_takes_the_one_of_the_suite(beam):
    expected = random.Random(0)
    assert beam.generate("The") == beam.generate("The", seed=expected.getrandbits(64))
    trace = []
    beam.generate("The", length=20, regulate=True, trace=trace)
    assert trace[0]["seed"] == expected.getrandbits(32)
