"""Generating text, plain or regulated."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from tallylm._base import progress
from tallylm._base.errors import needing_extra, require
from tallylm.api.options import refuse_unknown
from tallylm.decoding.generation import Continuation, opening_tokens
from tallylm.decoding.regulators.settings import Regulation
from tallylm.decoding.regulators.trace import Record, request_for, write_trace
from tallylm.decoding.sampler import Sampling
from tallylm.interface import LanguageModel
from tallylm.text.formats.outputs import Kind, check_output

Regulate = bool | Regulation | Mapping[str, Any]
"""Whether to regulate, or with which settings."""

TraceOutput = str | os.PathLike[str] | list[Record]

_EARLY_STOPS = {
    "every retry repeats": "every try at the next sentence repeats; "
    "raise --temperature, or leave out --regulate for text that should repeat",
    "budget": "the gates dropped too many sentences; raise --temperature, or set fewer --gates",
}
_NO_TEXT = "the model wrote only white space or its end of text; try another --prompt or --length"


class GenerateOptions(TypedDict, total=False):
    length: int
    """How many tokens to add; 200 by default. A pretrained model may end its text sooner."""
    temperature: float
    """0.8 by default; 0 is greedy."""
    top_k: int | None
    top_p: float
    min_p: float
    dry: float
    dry_base: float
    dry_allowed: int
    allow_loops: bool
    seed: int | None
    chat: bool | None
    """Whether the prompt is a user's turn. It is for a model that has a chat template."""
    system: str | None
    regulate: Regulate
    anchors: str | Sequence[str]
    trace: TraceOutput | None
    """A file for the regulators' records, or a list to add them to."""


def regulation_of(regulate: Regulate) -> Regulation | None:
    if isinstance(regulate, Mapping):
        return Regulation.of(**regulate)
    return regulate if isinstance(regulate, Regulation) else Regulation() if regulate else None


def generate(
    model: LanguageModel, name: str, prompt: str, options: GenerateOptions
) -> Iterator[str]:
    """Options are checked at once. Regulated text comes a sentence at a time."""
    refuse_unknown(options, GenerateOptions.__annotations__)
    given: dict[str, Any] = dict(options)
    sampling = Sampling(**{key: given[key] for key in Sampling.__annotations__ if key in given})
    length, seed, trace = options.get("length", 200), options.get("seed"), options.get("trace")
    require(length >= 0, "--length must be 0 or more")
    context, chat = opening_tokens(model, prompt, options.get("chat"), options.get("system"))
    settings, anchors = regulation_of(options.get("regulate", False)), options.get("anchors", ())
    if not settings:
        require(not anchors and trace is None, "--anchor and --trace need --regulate")
        tokens = Continuation(model, context, sampling, seed).plain(length)
        return map(model.tokenizer.printer("" if chat else prompt), tokens)

    from tallylm.decoding.regulators.regulator import regulator_for

    if not (trace is None or isinstance(trace, list)):
        check_output(Path(trace), Kind.TRACE)
    seed = secrets.randbits(32) if seed is None else seed  # so that the trace can repeat the run
    facts = {"model": name, "seed": int(seed), "length": length, "sampling": asdict(sampling)}
    writer = Continuation(model, context, sampling, seed)
    regulator = regulator_for(model, writer, prompt, chat, settings, _listed(anchors), facts)

    def sentences() -> Iterator[str]:
        blank = length > 0
        for node in regulator.run(length):
            blank = blank and not node.text.strip()
            yield node.text
        records = regulator.trace.records
        if isinstance(trace, list):
            trace.extend(records)
        elif trace is not None:
            write_trace(Path(trace), records)
        reason = _EARLY_STOPS.get(records[-1]["stop"])
        require(not blank, f"--regulate kept no text: {reason or _NO_TEXT}")
        if reason:
            progress.warn(f"The text stops after {regulator.pen.length} tokens: {reason}.")
        if missing := records[-1]["ask_for"]:
            progress.notice(request_for(missing))

    return sentences()


def regulated(
    tokenizer: Any,
    *,
    anchors: str | Sequence[str] = (),
    request: str | None = None,
    trace: str | os.PathLike[str] | None = None,
    streamer: Any = None,
    **settings: Any,
) -> Any:
    """For `transformers`: `model.generate(**inputs, custom_generate=regulated(tokenizer))`.

    `request` is the text to stay near, if that is not the prompt.
    `settings` are those of `Regulation.of`.
    """
    with needing_extra("neural", "regulated"):
        from tallylm.decoding.regulators.hook import Hook
    path = None if trace is None else Path(trace)
    if path:
        check_output(path, Kind.TRACE)
    return Hook(tokenizer, Regulation.of(**settings), _listed(anchors), request, path, streamer)


def regulariser_of(regulate: Regulate) -> Any:
    """The extra loss of a network's training, if any."""
    if not (settings := regulation_of(regulate)):
        return None
    with needing_extra("neural", "--regulate"):
        from tallylm.decoding.regulators.loss import Regulariser
    return Regulariser(settings)


def _listed(anchors: str | Sequence[str]) -> Sequence[str]:
    return [anchors] if isinstance(anchors, str) else anchors
