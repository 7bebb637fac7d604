"""Print the figures of docs/benchmarks.md as Markdown tables."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.tools import describe_machine

DEFAULT = ["quality", "speed", "against_kenlm", "filtering"]
NEURAL = ["compute", "sizes", "gpt", "looped", "follow_ups", "pretrained", "mixing"]
RAM = ["ram_stages", "ram_versions"]
SEARCH = ["efforts", "neurons", "frontier", "searching", "population", "ram_transformer_text"]
WEIGHTLESS = ["reasoning", "chomsky", "ramnet", "string_programs"]
OTHERS = ["against_fasttext", "classifying", "drift", "scale", "serving", "threads", "everything"]
IN_A_PROGRAM = ["short_calls", "remote", "starting"]
PIPELINES = ["kenlm_models", "buckets", "wet"]
SUITES = [*DEFAULT, *IN_A_PROGRAM, *PIPELINES, *RAM, *NEURAL, *WEIGHTLESS, *SEARCH, *OTHERS]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=", ".join(SUITES) + "; default the first four"
    )
    parser.add_argument(
        "--texts", nargs="+", type=Path, default=[], help="for ram_versions, and to set against xz"
    )
    parser.add_argument(
        "--dictionaries",
        type=Path,
        default=Path("/usr/share/dictd"),
        help="the folder with gcide.dict.dz and wn.dict.dz",
    )
    parser.add_argument("--corpus", type=Path, help="a text of 700 MB or more, to draw on")
    parser.add_argument(
        "--baseline", type=Path, help="for ram_versions, the src of another version"
    )
    parser.add_argument("--server", help="for remote, the address of a running llama-server")
    parser.add_argument("--repeats", type=int, default=3, help="a time is the median of so many")
    parser.add_argument("--keep", type=Path, help="a folder to keep the tasks' plots in")
    parser.add_argument(
        "--seeds", type=int, default=5, help="for reasoning, chomsky, string_programs and reference"
    )
    parser.add_argument("--seconds", type=float, default=60, help="for chomsky, of each fit")
    parser.add_argument(
        "--only",
        help="for a suite that has parts, some of them, such as parity,reverse for chomsky",
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    print(describe_machine())
    for name in options.suites or DEFAULT:
        with tempfile.TemporaryDirectory() as folder:
            import_module(f"benchmarks.{name}").run(options, Path(folder))


if __name__ == "__main__":
    main()
