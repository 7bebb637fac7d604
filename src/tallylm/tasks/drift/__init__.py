"""The task `drift`: do the regulators keep text on topic and out of loops?

This file makes the comparisons: first the headline, against tuned baselines, and then each of the
optional parts.

    prompts   the prompts, and the judge of what follows them
    methods   the ways of decoding, and running them
    batcher   many generations on one pretrained network at once
"""

import json
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tallylm._base import progress
from tallylm._base.arrays import sums_between
from tallylm._base.errors import require
from tallylm._io.files import replacing
from tallylm._io.store import CHECKPOINT_SECONDS, Checkpoint, fingerprint
from tallylm.analysis.comparison import paired, ratio
from tallylm.api.loading import language_model
from tallylm.api.model import Model
from tallylm.api.trainer import fit
from tallylm.decoding.regulators.embedders import open_embedder
from tallylm.decoding.regulators.settings import GATES, MINILM, prompt_rules
from tallylm.models.options import NetworkOptions
from tallylm.tasks.base import TaskResult
from tallylm.tasks.datasets import Location
from tallylm.tasks.drift.methods import (
    BASELINES,
    GREEDY,
    LENGTH,
    REGULATED,
    SAMPLING,
    DecodingMethod,
    DriftJob,
    MethodRunner,
)
from tallylm.tasks.drift.prompts import (
    Figures,
    Prompt,
    TopicJudge,
    answer_f1,
    open_prompts,
    questions,
    text_of,
)
from tallylm.text.documents import Documents
from tallylm.text.framing import prompt_tokens

GPT2, SMOLLM = "hf:openai-community/gpt2", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_PARTS = ("answers", "cost", "fluency", "ablations", "rules", "training")
_FINALISTS, _ANSWER_TOKENS = 2, 24
_TRAINING_TEXT = "wikitext-2/wiki.train.tokens"
_SHARES = ("clean", "loops", "off_topic", "copied")
_NEUTRAL = (
    "You are an assistant, and this note is here only to fill the place of instructions. It asks "
    "nothing of the form or the content of your reply. The weather, the date and the place do not "
    "matter here, and neither does the name of the person who is writing to you. "
)


class Drift:
    """Whether the regulators keep text on topic and out of loops, against tuned baselines."""

    default_seeds = 1

    def __init__(
        self,
        *,
        model: str = GPT2,
        examples: int = 300,
        data: Location | None = None,
        device: str = NetworkOptions.device,
        parts: str = ",".join(_PARTS),
        embedder: str = MINILM,
        judge: str = "hf:intfloat/e5-small-v2",
        reader: str | None = None,
        steps: int = 300,
    ) -> None:
        """`examples` prompts make the headline, and a fifth as many each other comparison.

        `reader` is the model of another family that scores fluency. `steps` is for `training`.
        """
        require(isinstance(examples, int) and examples >= 2, "--examples must be at least 2")
        self.parts = set(parts.replace(",", " ").split()) - {"none"}
        require(self.parts <= set(_PARTS), f"parts takes some of {','.join(_PARTS)}, or none")
        self.name, self.examples, self.device, self.steps = model, examples, device, steps
        self.data = None if data is None else Path(data)
        self.embedder, self.judge = embedder, judge
        self.reader = reader or (SMOLLM if "gpt2" in model else GPT2)

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        require(len(seeds) == 1, "drift takes one seed: its intervals are over prompts")
        tuning, test = open_prompts(self.data)
        require(tuning and len(test) >= 2, "there are too few articles to draw prompts from")
        if "training" in self.parts:
            self._training_text = text_of(self.data, _TRAINING_TEXT)[:2_000_000]
        few = max(2, self.examples // 5)
        self._test, self._few, self._seed = test[: self.examples], test[:few], seeds[0]
        self._core = core = language_model(self.name, "drift").core.with_options(
            device=self.device, recency=False
        )
        judge = TopicJudge(open_embedder(self.judge, core), "query: " * ("e5-" in self.judge))
        run = fingerprint((self.name, self.embedder, self._seed))
        saved = Checkpoint(folder / f".{run}.resume", run, CHECKPOINT_SECONDS) if folder else None
        embedder = open_embedder(self.embedder, core)
        self._runner = MethodRunner(core, embedder, judge, self._seed, saved)
        detail = self._headline(tuning[: max(2, few // 2)])
        parts = self._answers, self._cost, self._fluency, self._ablations, self._rules
        for name, measure in zip(_PARTS, (*parts, self._training), strict=True):
            if name in self.parts:
                progress.notice(f"Measuring {name}.")
                detail[name] = measure()
        if folder:
            with replacing(folder / "outputs.jsonl") as file:
                file.writelines(json.dumps(row).encode() + b"\n" for row in self._runner.records())
        return TaskResult(
            "drift",
            self._rows["tuned, regulated"]["clean"],
            self._rows["tuned baseline"]["clean"],
            "none",
            "computed",
            "the gates are fixed rules; the score is the share of outputs with neither fault",
            {name: {key: row[key] for key in _SHARES} for name, row in self._rows.items()},
            {"model": self.name, "prompts": len(self._test), **detail, "means": self._rows},
        )

    def _headline(self, tuning: Sequence[Prompt]) -> dict[str, Any]:
        """Every setting is tried on a third of the tuning prompts, and the best on them all."""
        tried = {
            f"{name} {number}": method
            for name, family in BASELINES.items()
            for number, method in enumerate(family, 1)
            if self._runner.batched or "contrast" not in name
        }
        first = self._ranked(tried, tuning[: max(2, len(tuning) // 3)])
        by_family = {name.rpartition(" ")[0]: name for name in reversed(first)}
        finalists = [name for name in first if name in by_family.values()][:_FINALISTS]
        finalists.append(by_family["min-p with DRY"])  # the usual choice is always a finalist
        ours = {f"regulated {n}": method for n, method in enumerate(REGULATED, 1)}
        final = self._ranked({name: tried[name] for name in finalists} | ours, tuning)
        best = tried[next(name for name in final if name in tried)]
        tuned = ours[next(name for name in final if name in ours)]
        methods = {"greedy": GREEDY, "greedy, regulated": GREEDY.regulated()}
        methods |= {"sampling": SAMPLING, "sampling, regulated": SAMPLING.regulated()}
        self._methods = methods | {"tuned baseline": best, "tuned, regulated": tuned}
        figures = self._runner.figures(self._methods, self._test)
        self._rows = {name: _means(row) for name, row in figures.items()}

        def against(one: str, other: str, key: str, how: Any = np.subtract) -> dict[str, float]:
            return paired(figures[one][key], figures[other][key], compare=how)

        return {
            "tuning": {"first round": first, "second round": final},
            "chosen": {"baseline": repr(best), "regulated": repr(tuned)},
            "greedy_loops_less": against("greedy, regulated", "greedy", "loops"),
            "greedy_length_ratio": against("greedy, regulated", "greedy", "tokens", ratio),
            "off_topic_ratio": against("sampling, regulated", "sampling", "off_topic", ratio),
            "clean_above_baseline": against("tuned, regulated", "tuned baseline", "clean"),
            "sampling_length_ratio": against("sampling, regulated", "sampling", "tokens", ratio),
            "tuned_length_ratio": against("tuned, regulated", "tuned baseline", "tokens", ratio),
            "tuned_copied_more": against("tuned, regulated", "tuned baseline", "copied"),
            "batched": self._runner.batched,
            "firing": {name: self._firing(name) for name in self._methods if "regulated" in name},
        }

    def _ranked(
        self, methods: Mapping[str, DecodingMethod], prompts: Sequence[Prompt]
    ) -> dict[str, Any]:
        means = {name: _means(row) for name, row in self._runner.figures(methods, prompts).items()}
        ranked = sorted(means, key=lambda name: (-means[name]["clean"], means[name]["off_topic"]))
        return {name: means[name] for name in ranked}

    def _firing(self, name: str) -> dict[str, float]:
        """The share of Nodes on which each gate fired, and that were dropped."""
        outputs = self._runner.outputs({name: self._methods[name]}, self._test)[name]
        counts = Counter[str]()
        for output in outputs:
            counts.update({**output.fired, "dropped": output.dropped})
        nodes = max(1, sum(output.nodes for output in outputs))
        return {gate: counts[gate] / nodes for gate in (*GATES, "dropped")}

    def _answers(self) -> dict[str, Any]:
        found = {}
        for name, distracted in (("plain", False), ("with a distractor", True)):
            asked = questions(self.data, distracted)
            asked = [question for question in asked if len(question.text) < 2500][: len(self._few)]
            methods = {"greedy": GREEDY, "regulated": GREEDY.regulated()}
            wanted = [question.answer or "" for question in asked]
            plain, regulated = (
                np.array(list(map(answer_f1, (output.text for output in outputs), wanted)))
                for outputs in self._runner.outputs(methods, asked, _ANSWER_TOKENS).values()
            )
            change = paired(regulated, plain, [question.article for question in asked])
            found[name] = {"greedy": plain.mean(), "regulated": regulated.mean(), "change": change}
        return found

    def _cost(self) -> dict[str, Any]:
        """One stream at a time, with every signal measured and limits that nothing passes."""
        watching = SAMPLING.regulated(gates="wai,wdt", delta_risk=1, mu_wdt=1, rho_wai=0.95)
        ratios, same = [], []
        watching(DriftJob(self._core, self._runner.embedder, self._few[0].text, 8, 0))  # warms up
        for seed, prompt in enumerate(self._few[:5]):
            job = DriftJob(self._core, self._runner.embedder, prompt.text, LENGTH, seed)
            times, texts = {}, set()
            for method in (SAMPLING, watching)[:: (-1) ** seed]:
                started = time.perf_counter()
                texts.add(method(job).text)
                times[method is watching] = time.perf_counter() - started
            ratios.append(times[True] / times[False])
            same.append(len(texts) == 1)
        return {"idle": statistics.median(ratios) - 1, "ratios": ratios, "same_text": all(same)}

    def _fluency(self) -> dict[str, Any]:
        """Nats a token under a model of another family, after the prompt."""
        reader, losses = language_model(self.reader, "drift").with_options(device=self.device), {}
        names = ("sampling", "sampling, regulated", "tuned baseline", "tuned, regulated")
        outputs = self._runner.outputs({name: self._methods[name] for name in names}, self._few)
        for name, texts in outputs.items():
            losses[name] = _losses(reader, [p.text for p in self._few], [t.text for t in texts])
        pairs = {"sampling": names[1::-1], "tuned": names[:1:-1]}
        changes = {key: paired(losses[one], losses[other]) for key, (one, other) in pairs.items()}
        return {"nats": {name: row.mean() for name, row in losses.items()}, "change": changes}

    def _ablations(self) -> dict[str, Any]:
        """On sampled text, which drifts. What bears on loops is also tried on greedy text."""
        found: dict[str, Any] = {}
        for name, base in (("greedy", GREEDY), ("sampling", SAMPLING)):
            variants = {"all gates": base.regulated(), "no gates": base}
            for gate in GATES if base is SAMPLING else ("way",):
                others = ",".join(other for other in GATES if other != gate)
                variants[f"{gate} alone"] = base.regulated(gates=gate)
                variants[f"without {gate}"] = base.regulated(gates=others)
            if base is GREEDY:
                variants["repeats not barred"] = base.regulated(bar_repeats=False)
            else:
                rate = round(self._firing("sampling, regulated")["dropped"], 2)
                variants["constant W"] = base.regulated(constant_w=0.2)
                variants["random firing"] = replace(base.regulated(), trick="random", strength=rate)
                variants["literal"] = base.regulated(profile="literal")
            found[name] = self._against("all gates", variants)
        return found

    def _rules(self) -> dict[str, Any] | None:
        if not self._core.chats:
            return None
        rules = prompt_rules()
        neutral = (_NEUTRAL * 9)[: len(rules)].rpartition(" ")[0] + "."
        systems = {"neutral prompt": neutral, "prompt rules": rules}
        return self._against(
            "neutral prompt", {k: replace(SAMPLING, system=v) for k, v in systems.items()}
        )

    def _training(self) -> dict[str, Any]:
        """A small `gpt` on WikiText-2, over three seeds."""
        found, prompts = {}, self._few[: max(2, len(self._few) // 3)]
        for weight in (0, 0.01):
            runs = []
            for seed in range(self._seed, self._seed + 3):
                regulate = {"lambda": weight} if weight else False
                options: dict[str, Any] = {"steps": self.steps, "device": self.device}
                model = fit(self._training_text, "gpt", seed=seed, regulate=regulate, **options)
                runner = MethodRunner(model.core, self._runner.embedder, self._runner.judge, seed)
                greedy, sampled = runner.figures({"g": GREEDY, "s": SAMPLING}, prompts).values()
                loss = model.info()["held_out"]["cross_entropy"]
                runs.append([loss, greedy["loops"].mean(), sampled["off_topic"].mean()])
            names = ("held_out_nats", "greedy_loops", "sampled_off_topic")
            found[f"lambda {weight}"] = dict(zip(names, np.array(runs).T.tolist(), strict=True))
        return found

    def _against(self, reference: str, methods: Mapping[str, DecodingMethod]) -> dict[str, Any]:
        figures = self._runner.figures(methods, self._few)
        keys, base = ("clean", "loops", "off_topic", "tokens"), figures[reference]
        return {
            name: _means(row) | {"change": {key: paired(row[key], base[key]) for key in keys}}
            for name, row in figures.items()
        }


def _means(figures: Figures) -> dict[str, Any]:
    return {name: float(values.mean()) for name, values in figures.items()}


def _losses(reader: Model, prompts: Sequence[str], texts: Sequence[str]) -> Any:
    given = [prompt_tokens(reader.tokenizer, prompt) for prompt in prompts]
    spaced = (text if text[:1].isspace() else "\n" + text for text in texts)
    docs = Documents.of(
        [a + prompt_tokens(reader.tokenizer, b) for a, b in zip(given, spaced, strict=True)]
    )
    docs = replace(docs, given=np.array(list(map(len, given))))
    nats = -sums_between(reader.log_probs(docs) * docs.predicted(), docs.offsets, np.float64)
    return nats / np.maximum(1, docs.lengths - docs.given)
