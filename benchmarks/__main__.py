"""Print the figures of docs/benchmarks.md as Markdown tables."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import against_kenlm, filtering, quality, speed
from benchmarks.tools import describe_machine

SUITES = {"quality": quality, "speed": speed, "kenlm": against_kenlm, "filtering": filtering}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=", ".join(SUITES) + "; default all"
    )
    parser.add_argument(
        "--texts", nargs="+", type=Path, default=[], help="more texts to set against xz"
    )
    parser.add_argument(
        "--dictionaries",
        type=Path,
        default=Path("/usr/share/dictd"),
        help="the folder with gcide.dict.dz and wn.dict.dz",
    )
    parser.add_argument("--repeats", type=int, default=3, help="a time is the median of so many")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    print(describe_machine())
    for name in options.suites or SUITES:
        with tempfile.TemporaryDirectory() as folder:
            SUITES[name].run(options, Path(folder))


main()
