"""`ram` beside another version of it: `ram_versions --baseline OTHER/src --texts FILE...`.

Each version runs in a process of its own, on one core, and they take turns. A model is fitted on
the first nine tenths of a text, and tested on up to 100,000 characters of the rest.
"""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

_TESTED, _GENERATED = 100_000, 3_000
_KN = {"model": "kn", "order": 7, "tokens": "char+byte", "docs": "file"}


class Version:
    def __init__(self, source):
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | {"PYTHONPATH": str(source), "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, *request):
        """The CPU seconds that a method of `_Worker` took, and its result."""
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def in_turns(versions, repeats, *request):
    """For each version, its best time and its result."""
    rounds = [[version.ask(*request) for version in versions] for _ in range(repeats)]
    return [min(answers) for answers in zip(*rounds, strict=True)]


def run(options, folder):
    from benchmarks.tools import row, table

    if not (options.baseline and options.texts):
        print("\nram_versions needs --baseline and --texts")
        return
    both = [Version(Path(__file__).parents[1] / "src"), Version(options.baseline)]
    columns = "Fit", "File", "`score`", "Its loss", "`eval`", "Its loss", "Generation"
    table("Times as fast as the baseline, and changes in size and loss", "Text", "MB", *columns)
    for text in options.texts:
        in_turns(both, 1, "read", text)
        fits = in_turns(both, 1, "fit", {})
        sizes = in_turns(both, 1, "size", folder / "model.tally")
        scores, evaluations, generations = (
            in_turns(both, turns * options.repeats, job)
            for job, turns in (("score", 4), ("evaluate", 1), ("generate", 4))
        )
        row(
            text.name,
            f"{text.stat().st_size / 1e6:.1f}",
            speed_up(fits),
            f"{sizes[0][1] / sizes[1][1]:.2f}",
            speed_up(scores),
            loss_change(scores),
            speed_up(evaluations),
            loss_change(evaluations),
            speed_up(generations),
        )
    both.pop().close()
    both.append(Version(Path(__file__).parents[1] / "src"))
    table("`fast` beside `kn` of order 7, scoring lines", "Text", "Time", "Bits")
    for text in options.texts:
        in_turns(both, 1, "read", text)
        both[0].ask("fit", {"effort": "fast"})
        both[1].ask("fit", _KN)
        fast, kn = scores = in_turns(both, 8 * options.repeats, "score")
        row(text.name, f"{fast[0] / kn[0]:.1f}×", loss_change(scores))
    for version in both:
        version.close()


def speed_up(answers):
    return f"{answers[1][0] / answers[0][0]:.1f}×"


def loss_change(answers):
    return f"{answers[0][1] / answers[1][1] - 1:+.1%}"


class _Worker:
    """It uses only the public API, which every version has."""

    def read(self, path):
        text = Path(path).read_text("utf-8")
        cut = text.index("\n", len(text) * 9 // 10) + 1
        self.train, self.test = text[:5000], text[-500:]
        self.fit({})  # leaves out compiling
        self.evaluate()
        self.train, self.test = text[:cut], text[cut : cut + _TESTED]
        self.lines = [line for line in self.test.split("\n") if line.strip()]
        return 0

    def fit(self, options):
        import tallylm

        self.model = tallylm.fit(self.train, seed=0, **options)
        return 0

    def size(self, path):
        self.model.save(path)
        return Path(path).stat().st_size

    def score(self):
        nats = -self.model.score(self.lines).log_prob.sum()
        return nats / math.log(2) / len(self.test.encode())

    def evaluate(self):
        return self.model.evaluate(self.test).bits_per_byte

    def generate(self):
        return len(self.model.generate(length=_GENERATED, seed=0))


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    worker = _Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        started = time.process_time()
        result = getattr(worker, name)(*arguments)
        print(json.dumps([time.process_time() - started, result]), flush=True)
