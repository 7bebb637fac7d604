"""Timing and printing."""

import lzma
import os
import platform
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tallylm._runtime.parallel import thread_count
from tallylm.tasks import datasets
from tallylm.text.framing import prompt_tokens

GPT2, WINDOW = "hf:openai-community/gpt2", 1024
TALLYLM = [sys.executable, "-m", "tallylm"]
_PEAK_MEMORY = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def describe_machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    cpu = names[0].partition(":")[2].strip() if names else platform.machine()
    return f"{cpu}, {thread_count()} cores, {platform.system()}, Python {platform.python_version()}"


def gpu_name():
    """Of the first CUDA device, or None."""
    if not find_spec("torch"):
        return None
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def shakespeare():
    text = datasets.fetch("tinyshakespeare/input.txt").read_text()
    return text[:1_003_854], text[1_003_854:]


def wikitext(part):
    return datasets.fetch(f"wikitext-2/wiki.{part}.tokens")


def tokens_of(model, text):
    return np.array(prompt_tokens(model.tokenizer, text))


def xz_size(text):
    """What `xz -9e` makes of it."""
    return len(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))


def process(*command, stdin=None, stdout=None, **environment):
    """A function that runs the command."""

    def run():
        with ExitStack() as stack:
            subprocess.run(
                list(map(str, command)),
                stdin=stack.enter_context(stdin.open("rb")) if stdin else subprocess.DEVNULL,
                stdout=stack.enter_context(stdout.open("wb")) if stdout else subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | environment,
                check=True,
            )

    return run


def peak_bytes(*command):
    found = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, *map(str, command)])
    return int(found) * (1 if sys.platform == "darwin" else 1024)


def seconds(repeats, *functions):
    """The median time of each. They take turns, so that a slow spell of the machine hits all."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for function, taken in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def table(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
