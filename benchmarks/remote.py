"""The regulators before a real server, against its own samplers.

Start the server with several slots, and give its address as `--server`. `--keep` gets every reply,
and lets a killed run resume.
"""

import ast
import json
import re
import statistics
import subprocess
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

import tallylm
from benchmarks.tools import TALLYLM, row, table
from tallylm.analysis.comparison import paired, ratio
from tallylm.decoding.regulators.embedders import open_embedder
from tallylm.tasks.drift.prompts import Output, TopicJudge, open_prompts

SAMPLERS = {
    "defaults": {},
    "greedy": {"temperature": 0},
    "greedy, DRY": {"temperature": 0, "dry_multiplier": 0.8},
    "greedy, penalty": {"temperature": 0, "repeat_penalty": 1.1},
    "min-p, DRY": {"temperature": 0.8, "min_p": 0.1, "dry_multiplier": 0.8},
    "model card": {"temperature": 0.2, "top_p": 0.9},
}
REGULATED = ", regulated"
TUNING, TEST, TIMED = slice(24), slice(300, 400), slice(400, 406)  # `drift` tests the first 300
LENGTH, AT_ONCE = 128, 56
COLUMNS = ("clean", "loops", "off_topic", "copied", "compression", "tokens", "passes")
THINGS = ["planets", "rivers", "metals", "birds", "composers", "cheeses"]
JOBS = [
    "adds two numbers",
    "reverses a string",
    "finds the largest of three numbers",
    "counts the vowels in a word",
    "converts a mark from 0 to 100 to a grade from A to F",
    "tests whether a year is a leap year",
]


def block_in(text):
    return found[1] if (found := re.search(r"```\w*\n(.*?)```", text, re.DOTALL)) else text


def is_json(text):
    block = block_in(text)
    try:
        return bool(json.JSONDecoder().raw_decode(block, re.search(r"[\[{]|$", block).start()))
    except ValueError:
        return False


def is_python(text):
    try:
        return any(isinstance(node, ast.FunctionDef) for node in ast.parse(block_in(text)).body)
    except SyntaxError:
        return False


def is_list(text):
    numbers = list(map(int, re.findall(r"^(\d+)\. \S", text, re.MULTILINE)))
    return len(numbers) > 2 and numbers == list(range(1, len(numbers) + 1))


def is_table(text):
    bars = [line.count("|") for line in text.splitlines() if line.count("|") > 1]
    return len(bars) > 3 and len(set(bars[:-1])) == 1  # the limit may cut the last row


STRUCTURED = {
    is_json: [f"Give a JSON array of three {x}, each with a name and an id." for x in THINGS],
    is_python: [f"Write a short Python function that {job}." for job in JOBS],
    is_list: [f"Give a numbered list of five {x}, with a few words on each." for x in THINGS],
    is_table: [f"Make a Markdown table of four {x}, with two columns." for x in THINGS],
}


def request_for(prompt, method, seed=None):
    seed = zlib.crc32(prompt.encode()) >> 1 if seed is None else seed
    fields = {"max_tokens": LENGTH, "seed": seed, **SAMPLERS[method.removesuffix(REGULATED)]}
    return {"messages": [{"role": "user", "content": prompt}], **fields}


class Replies:
    """Each is generated once, and kept in a file."""

    def __init__(self, address, path):
        self._model, self._path, self._lock = tallylm.load(f"api:{address}"), path, threading.Lock()
        lines = path.read_text().splitlines() if path.exists() else []
        self._rows = {(each["method"], each["prompt"]): each for each in map(json.loads, lines)}

    def of(self, method, prompts, seed=None):
        new = [prompt for prompt in prompts if (method, prompt) not in self._rows]
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda prompt: self._generate(method, prompt, seed), new))
        return [self._rows[method, prompt] for prompt in prompts]

    def _generate(self, method, prompt, seed):
        reply = self._model.reply(request_for(prompt, method, seed), method.endswith(REGULATED))
        found = {"method": method, "prompt": prompt, "text": "".join(c.text for c in reply)}
        _, tokens, generated, requests = reply.usage
        found |= {"tokens": tokens, "generated": generated, "requests": requests}
        with self._lock, self._path.open("a") as file:
            self._rows[method, prompt] = found
            print(json.dumps(found | {"trace": reply.trace}), file=file)


def topics(replies):
    tuning, test = open_prompts(None)
    judge = TopicJudge(open_embedder("hf:intfloat/e5-small-v2", None), "query: ")

    def judged(title, methods, prompts, seed=None):
        table(title, "Method", *COLUMNS, "requests")
        figures = {}
        for method in methods:
            rows = replies.of(method, [prompt.text for prompt in prompts], seed)
            outputs = [Output(each["text"], each["tokens"], each["generated"]) for each in rows]
            figures[method] = judge.figures(prompts, outputs)
            means = [figures[method][name].mean() for name in COLUMNS]
            means.append(np.mean([each.get("requests", 1) for each in rows]))
            row(method, *(f"{mean:.3f}" for mean in means))
        return figures

    tried = judged("Tuning", SAMPLERS, tuning[TUNING], seed=0)
    finalists = sorted(tried, key=lambda name: tried[name]["off_topic"].mean())[:2]
    ours = finalists[0] + REGULATED
    figures = judged("Test", [*finalists, ours], test[TEST])
    best = min(finalists, key=lambda name: figures[name]["off_topic"].mean())
    for name in ("off_topic", "tokens", "passes"):
        print(
            f"{name}, over {best}:", paired(figures[ours][name], figures[best][name], compare=ratio)
        )
    return finalists[0]


def structures(replies):
    """A regulated reply that took one request is the server's own, and stands for both."""
    prompts = [prompt for listed in STRUCTURED.values() for prompt in listed]
    ours = dict(zip(prompts, replies.of("defaults" + REGULATED, prompts), strict=True))
    touched = [prompt for prompt in prompts if ours[prompt]["requests"] > 1]
    plain = ours | dict(zip(touched, replies.of("defaults", touched), strict=True))
    table("Well formed", "Test", "Prompts", "Plain", "Regulated", "Steered or retried")
    for test, listed in STRUCTURED.items():
        counts = [sum(test(rows[prompt]["text"]) for prompt in listed) for rows in (plain, ours)]
        row(test.__name__, len(listed), *counts, len({*listed} & {*touched}))


@contextmanager
def proxy_before(address):
    command = [*TALLYLM, "serve", f"api:{address}", "--regulate", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (
                re.search(r"http://127\.0\.0\.1:\d+", line.replace(address, ""))
                for line in process.stderr
            )
            yield next(filter(None, found))[0]
        finally:
            process.terminate()


def first_word(model, prompt, method):
    started = time.perf_counter()
    with closing(model.reply(request_for(prompt, method))) as reply:
        next(chunk for chunk in reply if chunk.text.strip())
        return time.perf_counter() - started


def delays(address, method):
    """One client at a time. Only the chat template's start is cached, since the prompts differ."""
    prompts = [prompt.text for prompt in open_prompts(None).test[TIMED]]
    table("Seconds to the first word", "From", "Median", "Longest")
    with proxy_before(address) as proxy:
        for name, url in (("the server", address), ("the proxy", proxy)):
            model = tallylm.load(f"api:{url}")
            _, *seconds = (first_word(model, p, method) for p in ["Say yes.", *prompts])
            row(name, f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}")


def run(options, folder):
    if not options.server:
        raise SystemExit("remote needs --server URL")
    (folder := options.keep or folder).mkdir(exist_ok=True)
    replies = Replies(options.server, folder / "replies.jsonl")
    best = topics(replies)
    structures(replies)
    delays(options.server, best)
