PYTHON ?= python3
SOURCES := $(shell find src -name '*.py')

.PHONY: demo test test-lowest lint bounds fuzz peers network-peers bench

demo: .venv/installed
	.venv/bin/tallylm demo

test: .venv-dev/installed
	.venv-dev/bin/pytest --numprocesses 2 --dist worksteal

# The tests again, with each `>=` of pyproject.toml read as `==`. Use the oldest Python too.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal

# The tests again, with every array access of the kernels checked.
bounds: .venv-dev/installed
	NUMBA_BOUNDSCHECK=1 .venv-dev/bin/pytest

# Damaged model, ARPA and wiring files. Set TALLYLM_FUZZ_SEED for other cases.
TALLYLM_FUZZ_CASES ?= 1000
fuzz: .venv-dev/installed
	NUMBA_BOUNDSCHECK=1 TALLYLM_FUZZ_CASES=$(TALLYLM_FUZZ_CASES) .venv-dev/bin/pytest tests/test_fuzz.py

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

# KenLM's module, which needs a compiler, and pyctcdecode, for the tests that compare with them.
# pyctcdecode pins an old NumPy that it does not need.
peers: .venv-dev/installed .venv-dev/kenlm-built
	.venv-dev/bin/pip install --quiet .venv-dev/wheels/kenlm-*.whl pygtrie
	.venv-dev/bin/pip install --quiet --no-deps pyctcdecode

# The peers of the benchmarks on networks. OpenMythos pins a PyTorch that it does not need, and
# wisardpkg does not name what it builds with.
network-peers: .venv-dev/installed
	.venv-dev/bin/pip install --quiet --no-deps open-mythos
	.venv-dev/bin/pip install --quiet pybind11 setuptools wheel
	.venv-dev/bin/pip install --quiet --no-build-isolation wisardpkg

bench: .venv-dev/installed
	.venv-dev/bin/python -m benchmarks

.venv/installed: pyproject.toml $(SOURCES)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet .
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '[a-z][][a-z0-9.-]*>=[0-9.]+' pyproject.toml \
	  | sed -E 's/(\[.*\])?>=/==/' > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/bounds.txt --editable '.[test]'
	touch $@

.venv-dev/pyvenv.cfg:
	$(PYTHON) -m venv .venv-dev

# A step of its own, so that it can compile while the rest installs.
.venv-dev/kenlm-built: | .venv-dev/pyvenv.cfg
	.venv-dev/bin/pip wheel --quiet --no-deps --wheel-dir .venv-dev/wheels kenlm
	touch $@

.venv-dev/installed: pyproject.toml | .venv-dev/pyvenv.cfg
	.venv-dev/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
