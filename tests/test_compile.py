"""`compile`, and the manual's recipe for an image that only scores."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tallylm
from tallylm._kernels import cpu

from support import held_out_prose, prose, write

RECIPE = (Path(__file__).parents[1] / "docs" / "deploying.md").read_text("utf-8")
DROPPED = set(re.search(r"pip uninstall --yes (.*)", RECIPE)[1].split())
MODULES = {"fonttools": "fontTools", "pillow": "PIL"}


def run(site, *arguments, **variables):
    """A command, from the copy of the package in `site`, without what the recipe drops."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    return subprocess.run(
        [sys.executable, "-m", "tallylm", *arguments],
        env=inherited | {"PYTHONPATH": str(site)} | variables,
        capture_output=True,
        text=True,
    )


def test_a_compiled_image_scores_at_once_after_a_copy_and_with_another_home(here):
    built, copied = here / "built", here / "copied"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tallylm.__file__).parent, built / "tallylm", ignore=ignored)
    missing = [MODULES.get(name, name) for name in DROPPED]
    write(built / "sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({missing}))")
    model = tallylm.fit(prose()[:9000], "kn", output="m.tally")
    compiled = run(built, "compile", "m.tally", "--json")
    assert compiled.returncode == 0, compiled.stderr
    assert json.loads(compiled.stdout)["cpu"] == cpu.supported_levels()[0]

    shutil.copytree(built, copied, copy_function=shutil.copyfile)  # which gives files new times
    shutil.rmtree(built)
    before = {path: path.stat().st_mtime_ns for path in copied.glob("tallylm/**/*.*")}
    write("new.txt", held_out_prose())
    scored = run(copied, "score", "m.tally", "new.txt", HOME=str(here / "nowhere"))
    assert (scored.returncode, scored.stderr) == (0, "")
    totals = [json.loads(line)["lm_log_prob"] for line in scored.stdout.splitlines()]
    assert totals == pytest.approx(model.score(Path("new.txt")).log_prob, rel=1e-5)
    assert before == {path: path.stat().st_mtime_ns for path in copied.glob("tallylm/**/*.*")}

    refused = run(copied, "score", "m.tally", "new.txt", "-o", "scores.parquet")
    assert refused.stderr == "tallylm: this needs the module pyarrow, which is not installed\n"
    assert not list(here.glob("*scores*"))


def needed_by(name, found):
    """Add the installed package to `found`, with all that it requires."""
    if (name := canonicalize_name(name)) not in found:
        found.add(name)
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                needed_by(requirement.name, found)
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="the image is for Linux")
def test_the_packages_that_the_recipe_keeps_fit_in_400_megabytes():
    kept = needed_by("tallylm", set()) - DROPPED
    assert {"numba", "numpy"} < kept
    files = [file for name in kept for file in metadata.files(name) if file.size]
    bytecode = sum(file.size for file in files if file.suffix == ".py")  # about as large
    assert sum(file.size for file in files) + bytecode < 400e6


def test_mistakes_are_refused_before_any_work(cli, monkeypatch):
    assert "neither a model file nor one of ram" in cli.refuses("compile", "kn", "absent.tally")
    assert "runs on PyTorch" in cli.refuses("compile", "gpt")
    monkeypatch.setattr(cpu, "supported_levels", lambda: ["generic"])
    assert "cannot run the code for" in cli.refuses("compile", "--cpu", "x86-64-v3")
