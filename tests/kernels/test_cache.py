import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import pytest
from numba.core.dispatcher import Dispatcher

import tallylm
from tallylm._kernels import cache, cpu

KERNEL = """
from tallylm._kernels.jit import kernel
from tallylm.probe_helper import step

@kernel
def run(x):
    return step(x)
"""
HELPER = """
from tallylm._kernels.jit import inlined
from tallylm.probe_constant import STEP

@inlined
def step(x):
    return x + STEP
"""
CALL = "from tallylm.probe import run; print(run(10), len(run.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with a kernel that reaches two other files."""
    copy = tmp_path / "tallylm"
    shutil.copytree(Path(tallylm.__file__).parent, copy, ignore=lambda *_: ["__pycache__"])
    (copy / "probe.py").write_text(KERNEL)
    (copy / "probe_helper.py").write_text(HELPER)
    (copy / "probe_constant.py").write_text("STEP = 1\n")
    return copy


def call(package, before="", **environment):
    """The kernel's result, and whether it came from the cache."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = inherited | {"PYTHONPATH": str(package.parent)} | environment
    command = [sys.executable, "-B", "-c", f"{before}\n{CALL}"]
    return tuple(map(int, subprocess.check_output(command, env=environment, text=True).split()))


def test_a_change_in_another_file_recompiles_the_kernel(package):
    assert call(package) == (11, False)
    (package / "testing.py").write_text("")
    assert call(package) == (11, True)
    (package / "probe_constant.py").write_text("STEP = 3\n")
    assert call(package) == (13, False)
    [file] = package.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-9])
    assert call(package) == (13, False)


def test_a_user_with_no_home_and_no_folder_to_write_runs_kernels(package, here, monkeypatch):
    (package / "__pycache__").touch()  # a file in its place stops even root
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert call(package, "import os; os.path.expanduser = os.fspath") == (11, False)
    assert not list(here.rglob("*.kernel"))


@pytest.mark.skipif("x86-64-v3" not in cpu.supported_levels(), reason="this CPU has no AVX2")
def test_code_for_a_level_runs_only_where_the_cpu_has_it(package):
    assert call(package, **cpu.level_variables("x86-64-v3")) == (11, False)
    assert call(package) == (11, True)
    assert call(package, NUMBA_ENABLE_AVX="0") == (11, False)


def test_named_tuples_that_numba_calls_alike_are_kept_apart():
    first = NamedTuple("Pair", [("low", int), ("high", int)])  # noqa: UP014
    second = NamedTuple("Pair", [("high", int), ("low", int)])  # noqa: UP014
    signatures = [(numba.typeof((0.5, pair(1, 2))),) for pair in (first, second)]
    assert len(set(map(cache._spelled, signatures))) == 2


def test_every_kernel_of_the_package_has_a_cache():
    names = [each.name for each in pkgutil.walk_packages(tallylm.__path__, "tallylm.")]
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    values = [value for module in modules for value in vars(module).values()]
    compiled = [value for value in values if isinstance(value, Dispatcher)]
    kernels = [each for each in compiled if not each.targetoptions.get("no_cpython_wrapper")]
    assert len(kernels) > 50
    assert [each for each in kernels if not isinstance(each._cache, cache.KernelCache)] == []
