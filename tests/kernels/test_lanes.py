import numba
import numpy as np

from tallylm._kernels.lanes import WIDTH, exp, lane_sum, load, rough_log, store


def test_rough_log_is_close_and_exact_at_one():
    @numba.njit
    def logs(values):
        out = np.empty_like(values)
        for i in range(0, len(values), WIDTH):
            store(out, i, rough_log(load(values, i)))
        return out

    values = np.append(np.geomspace(1e-9, 1e9, 4095), 1).astype(np.float32)
    assert np.abs(logs(values) - np.log(values)).max() < 1e-3
    assert logs(values)[-1] == 0


def test_exp_and_the_sum_of_lanes():
    @numba.njit
    def exponentiate(values):
        total = lane_sum(load(values, 0))
        for i in range(0, len(values), WIDTH):
            store(values, i, exp(load(values, i)))
        return total

    values = np.linspace(-16, 16, 4096, dtype=np.float32)
    powers = values.copy()
    assert abs(exponentiate(powers) - values[:WIDTH].sum()) < 1e-3
    assert np.abs(powers / np.exp(values) - 1).max() < 2e-6
