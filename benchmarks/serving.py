"""`tallylm serve` under load, and under lm-eval if `lm_eval` is on the path. It needs `server`.

Every reply is compared with what Python gives for the same model.
"""

import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from random import Random

import numpy as np
import orjson
import psutil

import tallylm
from benchmarks.tools import TALLYLM, row, table, wikitext

CLIENTS, SECONDS = 64, 60
HANG_UPS, COMPLETIONS = 0.01, 0.002  # shares of all requests
SHORT_WORDS, QUESTIONS = 10, 200


def run(options, folder):
    parts = (options.only or "load,lm-eval").split(",")
    lines = wikitext("test").read_text().replace("<unk>", "UNK").splitlines()
    sentences = [each.split() for line in lines for each in line.split(" . ")]
    sentences = [words for words in sentences if len(words) >= SHORT_WORDS]
    kn = folder / "kn.tally"
    tallylm.fit(wikitext("train"), "kn", output=kn)
    if "load" in parts:
        under_load(kn, [" ".join(words[:SHORT_WORDS]) for words in sentences])
    if "lm-eval" in parts and not shutil.which("lm_eval"):
        print("\nlm_eval is not on the path. In another environment: pip install 'lm-eval[api]'")
    elif "lm-eval" in parts:
        ram = folder / "ram.tally"
        tallylm.fit(wikitext("valid"), output=ram)
        under_lm_eval([kn, ram], sentences[: QUESTIONS + 3], folder)


@contextmanager
def served(model):
    """The server's process and its port."""
    command = [*TALLYLM, "serve", str(model), "--port", "0"]
    environment = os.environ | {"TALLYLM_SERVER_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            ports = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            yield psutil.Process(server.pid), int(next(filter(None, ports))[1])
        finally:
            server.terminate()
        print(server.stderr.read(), end="")


def under_load(path, texts):
    model = tallylm.load(path)
    scores = model.score(texts).log_prob.tolist()
    continuations = [model.generate(text, length=16, seed=1, temperature=1) for text in texts[:100]]
    with served(path) as (server, port):
        load = Load(port, texts, scores, continuations)
        memory = asyncio.run(load.run(server))
        busy = server.cpu_percent(1)
    counts, latencies = load.counts, np.array(load.latencies) * 1000
    table(f"{CLIENTS} clients for {SECONDS} seconds", "Figure", "Value")
    row("Scores a second, one text a request", f"{counts['scores'] / SECONDS:,.0f}")
    row("Their delay in ms: median, 99th percentile", listed(np.percentile(latencies, [50, 99])))
    row("Completions; hang-ups", f"{counts['completions']:,}; {counts['hang-ups']:,}")
    row("Wrong replies; lost replies", f"{counts['wrong']}; {counts['lost']}")
    row("The server's MB, every 10 seconds", listed(memory))
    row("Its use of a core in the next second", f"{busy:.0f}%")


def listed(numbers):
    return ", ".join(f"{number:.1f}" for number in numbers)


def request(path, **fields):
    body = orjson.dumps(fields)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Load:
    """Clients that write HTTP by hand, since a library's would take more time than the server."""

    def __init__(self, port, texts, scores, continuations):
        self.port, self.texts, self.scores, self.continuations = port, texts, scores, continuations
        self.counts, self.latencies = Counter(), []

    async def run(self, server):
        deadline, memory = time.perf_counter() + SECONDS, []
        clients = asyncio.gather(*(self.client(Random(n), deadline) for n in range(CLIENTS)))
        for _ in range(SECONDS // 10):
            await asyncio.sleep(10)
            memory.append(server.memory_info().rss / 1e6)
        await clients
        return memory

    async def client(self, rng, deadline):
        while time.perf_counter() < deadline:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            try:
                while time.perf_counter() < deadline and rng.random() > HANG_UPS:
                    ask = self.complete if rng.random() < COMPLETIONS else self.score
                    async with asyncio.timeout(10):
                        self.counts["wrong"] += not await ask(rng, reader, writer)
                await self.leave(rng, reader, writer)
            except (OSError, EOFError):
                self.counts["lost"] += 1
            writer.close()

    async def score(self, rng, reader, writer):
        number, started = rng.randrange(len(self.texts)), time.perf_counter()
        writer.write(request("/v1/score", texts=self.texts[number]))
        rows = (await reply_from(reader)).get("data", [])
        self.latencies.append(time.perf_counter() - started)
        self.counts["scores"] += 1
        return [each["log_prob"] for each in rows] == [self.scores[number]]

    async def complete(self, rng, reader, writer):
        number = rng.randrange(len(self.continuations))
        writer.write(request("/v1/completions", prompt=self.texts[number], seed=1))
        choices = (await reply_from(reader)).get("choices", [])
        self.counts["completions"] += 1
        return [each["text"] for each in choices] == [self.continuations[number]]

    async def leave(self, rng, reader, writer):
        """In mid-request, before a score, before a long completion, or in mid-stream."""
        score, way = request("/v1/score", texts=rng.choice(self.texts)), rng.randrange(4)
        long = request("/v1/completions", max_tokens=60_000, stream=way == 3)
        writer.write([score[:-5], score, long, long][way])
        if way == 3:
            await reader.readuntil(b"data: ")
        self.counts["hang-ups"] += 1


async def reply_from(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return orjson.loads(await reader.readexactly(int(re.search(rb"length: (\d+)", head)[1])))


def under_lm_eval(paths, sentences, folder):
    """Choosing a sentence's ending among four, scoring it whole, and going on from its start."""
    starts = [" ".join(words[:6]) for words in sentences]
    endings = [" ".join(words[6:SHORT_WORDS]) for words in sentences]
    records = [
        {"start": starts[n], "endings": endings[n : n + 4], "text": " ".join(sentences[n])}
        for n in range(QUESTIONS)
    ]
    write_tasks(records, folder)
    columns = "Log probabilities", "Largest difference from Python", "Texts the same", "Accuracy"
    table("lm-eval", "Model", *columns)
    for path in paths:
        model, samples = tallylm.load(path), lm_eval_samples(path, folder)
        differences, same = [], []
        for sample in samples["choose"]:
            asked = sample["doc"]
            endings = [f" {ending}" for ending in asked["endings"]]
            ours = model.score(endings, context=asked["start"], end=False).log_prob
            differences += list(ours - [float(each[0]) for each in sample["filtered_resps"]])
        for sample in samples["whole"]:
            (ours,) = model.score(sample["doc"]["text"], end=False).log_prob
            differences.append(ours - float(sample["filtered_resps"][0]))
        for sample in samples["go_on"]:
            ours = model.generate(sample["doc"]["start"], length=20, temperature=0, stop=[" ."])
            same.append(ours == sample["filtered_resps"][0])
        accuracy = statistics.mean(sample["acc"] for sample in samples["choose"])
        largest, texts = np.abs(differences).max(), f"{sum(same)} of {len(same)}"
        row(model.kind, f"{len(differences):,}", f"{largest:.0e}", texts, f"{accuracy:.1%}")


def write_tasks(records, folder):
    data = folder / "sentences.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    shared |= {"test_split": "test", "doc_to_text": "{{start}}", "doc_to_target": "{{text}}"}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "endings",
            "doc_to_target": 0,
        },
        "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": ""},
        "go_on": {"generation_kwargs": {"until": [" ."], "max_gen_toks": 20}},
    }
    for name, task in tasks.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task | {"task": name}))


def lm_eval_samples(path, folder):
    names, output = ["choose", "whole", "go_on"], folder / path.stem
    with served(path) as (_, port):
        settings = f"model={path.name},base_url=http://127.0.0.1:{port}/v1/completions"
        command = ["lm_eval", "--model", "local-completions", "--model_args", settings]
        command += ["--include_path", folder, "--tasks", ",".join(names), "--batch_size", "8"]
        command += ["--log_samples", "--output_path", output]
        environment = os.environ | {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    files = {name: next(output.rglob(f"samples_{name}_*.jsonl")) for name in names}
    return {name: list(map(json.loads, files[name].read_text().splitlines())) for name in names}
