"""The examples in docstrings run, and the public names have them."""

import doctest
import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import tallylm

SOURCE = Path(tallylm.__file__).parent
MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.fixture(scope="module")
def names():
    """What every example may use. The two models are those of their classes' docstrings."""
    model = tallylm.fit(["the cat sat", "the dog sat", "the cat ran"], "kn", order=2)
    texts = ["the cat sat", "my cat purrs", "a dog barks", "shares fell", "the bank fell"]
    classifier = tallylm.fit(texts, labels=["pets"] * 3 + ["money"] * 2)
    modules = {"tallylm": tallylm, "Path": Path, "json": json, "np": np}
    return modules | {"model": model, "classifier": classifier}


@pytest.mark.parametrize("module", MODULES)
def test_examples_give_their_results(module, names, tmp_path_factory, monkeypatch):
    report = []
    for test in doctest.DocTestFinder().find(importlib.import_module(module), extraglobs=names):
        if test.examples:
            monkeypatch.chdir(tmp_path_factory.mktemp("example"))
            doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not report, "".join(report)


def test_public_names_are_documented():
    members = [*vars(tallylm.Model).items(), *vars(tallylm.Classifier).items()]
    methods = [each for name, each in members if not name.startswith("_")]
    functions = [getattr(tallylm, name) for name in tallylm.__all__] + methods
    for each in functions:
        is_error = isinstance(each, type) and issubclass(each, Exception)
        if (inspect.isfunction(each) or isinstance(each, type)) and not is_error:
            assert ">>> " in each.__doc__, each
