import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.dispatcher import Dispatcher

import tallylm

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


def call(package, **environment):
    """The kernel's result, and whether it came from the cache."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = inherited | {"PYTHONPATH": str(package.parent)} | environment
    output = subprocess.check_output([sys.executable, "-B", "-c", CALL], env=environment, text=True)
    return tuple(map(int, output.split()))


def test_a_change_in_another_file_recompiles_the_kernel(package):
    assert call(package) == (11, False)
    (package / "testing.py").write_text("")
    assert call(package) == (11, True)
    (package / "probe_helper.py").write_text(HELPER.replace("+", "-"))
    assert call(package) == (9, False)
    (package / "probe_constant.py").write_text("STEP = 3\n")
    assert call(package) == (7, False)
    assert len(list(package.glob("__pycache__/tallylm.probe.*.nbi"))) == 1


def test_kernels_run_where_no_folder_can_be_written(package):
    for folder in (package, package / "_kernels"):
        (folder / "__pycache__").touch()  # a file in its place stops even root
    nowhere = str(package / "probe.py")
    assert call(package, HOME=nowhere, XDG_CACHE_HOME=nowhere) == (11, False)


def test_a_user_with_no_home_gets_no_folder_named_tilde(package, here, monkeypatch):
    (package / "__pycache__").touch()
    (package.parent / "sitecustomize.py").write_text(
        "import os\nos.access = lambda *_: False\nos.path.expanduser = os.fspath\n"
    )
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert call(package) == (11, False)
    assert not (here / "~").exists()


def test_every_kernel_of_the_package_has_a_cache():
    names = [each.name for each in pkgutil.walk_packages(tallylm.__path__, "tallylm.")]
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    values = [value for module in modules for value in vars(module).values()]
    compiled = [value for value in values if isinstance(value, Dispatcher)]
    kernels = [each for each in compiled if not each.targetoptions.get("no_cpython_wrapper")]
    assert len(kernels) > 50
    assert [each for each in kernels if not each.stats.cache_path] == []
