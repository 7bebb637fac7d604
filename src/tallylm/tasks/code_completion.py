"""The task `code`: completing the files of a real project, token by token."""

import string
import sysconfig
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

from tallylm._base.arrays import frozen
from tallylm._base.errors import InputError
from tallylm.interface import LanguageModel
from tallylm.models.kneser_ney import KneserNeyModel
from tallylm.models.ram import RamModel
from tallylm.tasks.base import TaskResult
from tallylm.tasks.datasets import Location
from tallylm.tasks.trials import ControlledTask, Trial
from tallylm.text.documents import Documents, Texts
from tallylm.text.formats.readers import read_inputs
from tallylm.text.formats.records import Reading
from tallylm.text.tokenizers import Framed, new_tokenizer

_TOKENS = "bpe:4096"
_ORDERS = (3, 5, 8)
_COPIED = 0.5  # of a file's longer lines
_MOST_BYTES = 20_000_000
_SPLIT = "held-out files"


def without_copies(files: list[str]) -> list[str]:
    """Drop each file of which half the lines, apart from short ones, stood in earlier files."""
    seen: set[str] = set()
    kept = []
    for text in files:
        lines = {bare for line in text.splitlines() if len(bare := " ".join(line.split())) > 15}
        if len(lines & seen) < _COPIED * len(lines):
            kept.append(text)
            seen |= lines
    return kept


class Code(ControlledTask):
    """`ram` against Kneser-Ney at the next token of unseen source files."""

    reference = "none published; the baseline is Kneser-Ney, its order tuned on other files"
    structure = (
        "`ram`'s wiring; recency neurons that count the file so far, which Kneser-Ney lacks; "
        "a gate trained by gradient descent"
    )

    def __init__(self, *, data: Location | None = None, control: str | None = None) -> None:
        """`data` is a project's folder. Without it, Python's top-level modules serve."""
        super().__init__(control=control)
        paths = [Path(data)] if data else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        files, size = [], 0
        for batch in read_inputs(paths, Reading("file", format="text")):
            files += batch.texts.strings()
            if (size := size + int(batch.texts.sizes.sum())) > _MOST_BYTES:
                raise InputError(f"{data} passes this task's limit of 20 MB; name a part of it")
        self.files = without_copies(files)
        if len(self.files) < 3:
            raise InputError(f"{data} must hold at least 3 source files that are not copies")

    def trial(self, seed: int) -> Trial:
        rng = Random(seed)
        files = rng.sample(self.files, len(self.files))
        if self.control == "renamed":
            lower = "".join(rng.sample(string.ascii_lowercase, 26))
            names = str.maketrans(string.ascii_letters, lower + lower.upper())
            files = [text.translate(names) for text in files]
        tenth = max(1, len(files) // 10)
        parts = files[2 * tenth :], files[:tenth], files[tenth : 2 * tenth]
        training, *held_out = ([Framed(Texts.of(part))] for part in parts)
        tokenizer, train = new_tokenizer(_TOKENS, "stream").learn(training)
        test, validation = map(tokenizer.encode_all, held_out)
        taught = train
        if self.control == "shuffled":
            taught = replace(train, tokens=np.random.default_rng(seed).permutation(train.tokens))
        ram = RamModel.fit(taught, tokenizer, seed=seed)
        if self.control == "erased":  # the recency neurons are tables too
            (member,) = ram.members
            tables = member.network.tables
            tables = tables._replace(directory=frozen(0 * tables.directory, np.uint32))
            index = member.network.text_index
            index = index._replace(slots=frozen(0 * index.slots, np.uint8))
            erased = member.changed(tables=tables, text_index=index)
            ram = replace(ram, members=[erased], recency=False)
        baselines = (KneserNeyModel.fit(train, tokenizer, order=order) for order in _ORDERS)
        baseline = max(baselines, key=lambda model: _accuracy(model, validation))
        figures = {
            "accuracy": _accuracy(ram, test),
            "baseline": _accuracy(baseline, test),
            "headline": True,
            "commonest_token": float((test.tokens == np.bincount(train.tokens).argmax()).mean()),
            "kneser_ney_order": baseline.order,
            "tokens": len(test.tokens),
        }
        settled = {"accuracy": _accuracy(ram.with_options(recency=False), test), "headline": False}
        return Trial({_SPLIT: figures, "the same, without recency": figures | settled})

    def run(self, seeds: range, folder: Path | None) -> TaskResult:
        result = super().run(seeds, folder)
        shares = [run[_SPLIT]["commonest_token"] for run in result.detail["runs"]]
        detail = {"files": len(self.files), "commonest_token": float(np.mean(shares))}
        return replace(result, detail=detail | result.detail)


def _accuracy(model: LanguageModel, docs: Documents) -> float:
    return float(model.score_tokens(docs).hits.mean())
