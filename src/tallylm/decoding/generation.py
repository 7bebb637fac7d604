"""Continuing a prompt, a token at a time."""

from collections.abc import Iterator

from tallylm.decoding.loops import LoopGuard
from tallylm.decoding.sampling import Sampler, Sampling, WholeVocabulary
from tallylm.errors import require
from tallylm.interface import Groups, LanguageModel, State
from tallylm.text.framing import prompt_tokens
from tallylm.text.tokenizers import NO_TOKEN


def state_after(model: LanguageModel, tokens: list[int]) -> State:
    state = model.start()
    for token in tokens:
        state.push(token)
    return state


def generate_text(
    model: LanguageModel, prompt: str, length: int, sampling: Sampling, seed: int | None
) -> Iterator[str]:
    """The text of each new token. It is empty for part of a character."""
    require(length >= 0, "--length must be 0 or more")
    tokenizer = model.tokenizer
    context = prompt_tokens(tokenizer, prompt) or [tokenizer.end] * tokenizer.leads
    tokens = _continue(model, context, length, sampling, seed)
    return map(tokenizer.printer(prompt), tokens)


def _continue(
    model: LanguageModel, context: list[int], length: int, sampling: Sampling, seed: int | None
) -> Iterator[int]:
    tokenizer = model.tokenizer
    state = state_after(model, context)
    own_groups = state.outcomes if isinstance(state, Groups) else None
    sampler, guard = Sampler(sampling, seed), LoopGuard(tokenizer)
    barred, guarded = guard.nothing_more, sampling.guards_loops
    restart_at = NO_TOKEN if tokenizer.unit == "stream" else tokenizer.end
    pushed = len(context)
    for _ in range(length):
        token = sampler.choose(own_groups or WholeVocabulary(state), barred, guard.certain)
        yield token
        if guarded:
            barred = guard.after(token)
        if token == restart_at:  # the next line or record starts afresh
            state.rewind(pushed)
            pushed = 0
        state.push(token)
        pushed += 1
