"""The first score in a new environment, before and after `compile`, and the size of an image.

It runs the steps of the manual's recipe in a virtual environment, so it needs a package index.
"""

import re
import resource
import shlex
import shutil
import sys
from pathlib import Path

import tallylm
from benchmarks.tools import process, row, seconds, shakespeare, table

ROOT = Path(__file__).parents[1]


def run(options, folder):
    commands = models(folder)
    app = folder / "app"
    create, install, slim, _ = recipe(app)
    process(sys.executable, *create[1:])()
    process(*install)()
    table("The size of an environment", "Installed", "MB")
    row("`pip install .`", megabytes(app))
    process(*slim)()
    row("Without what scoring does not need", megabytes(app))

    cold = {
        name: cpu_seconds(command_of(app, *command, NUMBA_CACHE_DIR=str(folder / name)))
        for name, command in commands.items()
    }
    compiling = cpu_seconds(command_of(app, "compile", *(each[1] for each in commands.values())))
    row("With the kernels of the three models", megabytes(app))

    copy = shutil.copytree(app, folder / "copy", symlinks=True, copy_function=shutil.copy)
    table("Scoring five lines", "Model", "First run, CPU-seconds", "After `compile`, seconds")
    for name, command in commands.items():
        score = command_of(copy, *command, HOME=str(folder / "none"), PYTHONDONTWRITEBYTECODE="1")
        row(name, f"{cold[name]:.1f}", f"{seconds(3 * options.repeats, score)[0]:.2f}")
    print(f"\n`compile` took {compiling:.0f} CPU-seconds for all three.")


def command_of(app, *arguments, **variables):
    return process(app / "bin" / "python", "-m", "tallylm", *arguments, PYTHONPATH="", **variables)


def models(folder):
    """Fit and save three models, and return the command that runs each on a few lines."""
    train, test = shakespeare()
    lines = [line for line in train.splitlines() if line]
    (text := folder / "lines.txt").write_text("\n".join(test.splitlines()[:5]))
    tallylm.fit(train, "kn", output=folder / "kn.tally")
    names = [str(line.endswith(":")) for line in lines]
    tallylm.fit(lines, labels=names, output=folder / "classifier.tally")
    tallylm.fit(train, output=folder / "ram.tally")
    verbs = {"kn": "score", "classifier": "classify", "ram": "score"}
    return {name: [verb, folder / f"{name}.tally", text] for name, verb in verbs.items()}


def recipe(app):
    """The `RUN` lines of the manual's Dockerfile, for this clone and that folder."""
    lines = re.findall(r"^RUN (.*)", (ROOT / "docs" / "deploying.md").read_text(), re.MULTILINE)
    places = {"/app": str(app), "/clone": str(ROOT)}
    return [
        [re.sub("^/app|^/clone", lambda found: places[found[0]], word) for word in words]
        for words in map(shlex.split, lines)
    ]


def megabytes(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return round(sum(path.stat().st_size for path in files) / 1e6)


def cpu_seconds(function):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    function()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
