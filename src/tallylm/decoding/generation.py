"""Continuing a prompt, a token at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence

from tallylm.arrays import Array
from tallylm.decoding.dry import Dry
from tallylm.decoding.loops import LoopGuard
from tallylm.decoding.sampling import Outcomes, Sampler, Sampling, WholeVocabulary
from tallylm.errors import require
from tallylm.interface import Converses, Groups, LanguageModel, State
from tallylm.text.framing import prompt_tokens
from tallylm.text.tokenizers import NO_TOKEN

Reshape = Callable[[Array], Array]
"""From the next token's log-probabilities to others, which need not be normalised."""

_EXACT = Sampling(temperature=1.0)


def state_after(model: LanguageModel, tokens: Sequence[int]) -> State:
    state = model.start()
    for token in tokens:
        state.push(token)
    return state


def opening_tokens(
    model: LanguageModel, prompt: str, chat: bool | None = None, system: str | None = None
) -> tuple[list[int], bool]:
    """The context for a prompt, and whether it is a chat, as it is by default where it can be."""
    talks = isinstance(model, Converses) and model.chats
    require(talks or not chat, "this model has no chat template")
    if isinstance(model, Converses) and talks and chat is not False:
        return model.chat_tokens(prompt, system), True
    text = f"{system}\n\n{prompt}" if system else prompt
    tokenizer = model.tokenizer
    return prompt_tokens(tokenizer, text) or [tokenizer.end] * tokenizer.leads, False


class Continuation:
    """What has been generated after a context. Plain and regulated generation both draw here."""

    def __init__(
        self, model: LanguageModel, context: list[int], sampling: Sampling, seed: int | None
    ) -> None:
        self.tokenizer, self.state = model.tokenizer, state_after(model, context)
        self.stops: Collection[int] = model.stop_tokens if isinstance(model, Converses) else ()
        self.tokens = list(context)
        self._groups = self.state.outcomes if isinstance(self.state, Groups) else None
        self._sampler = Sampler(sampling, seed)
        self._exact = self._sampler.under(_EXACT)
        self._dry = Dry(self.tokenizer, sampling) if sampling.dry else None
        self._guard = LoopGuard(self.tokenizer) if sampling.guards_loops else None
        self._drawn = NO_TOKEN, 1.0
        # A model of lines or records starts afresh after each end marker.
        self._restart_at = NO_TOKEN if self.tokenizer.unit == "stream" else self.tokenizer.end
        self._starts = [0]

    def draw(self, reshape: Reshape | None = None, exact: bool = False) -> int:
        """The next token, not yet pushed. An `exact` draw ignores the temperature and limits."""
        outcomes: Outcomes | None = None if reshape else self._groups
        if outcomes is None:
            logs = self.state.next_log_probs()
            outcomes = WholeVocabulary(reshape(logs) if reshape else logs)
        if self._dry:
            outcomes = self._dry.applied(outcomes, self.tokens)
        sampler = self._exact if exact else self._sampler
        drawn = sampler.choose(outcomes, self.tokenizer.unknown)
        self._drawn = self._guard.checked(drawn, outcomes, sampler) if self._guard else drawn
        return self._drawn[0]

    def push(self, token: int) -> None:
        if self._guard:
            drawn, prob = self._drawn
            self._guard.push(token, prob if token == drawn else 1.0)
        if token == self._restart_at:
            self.state.rewind(len(self.tokens) - self._starts[-1])
            self._starts.append(len(self.tokens))
        self.state.push(token)
        self.tokens.append(token)

    def rewind(self, count: int) -> None:
        if not count:
            return
        length = len(self.tokens) - count
        self.state.rewind(min(count, len(self.tokens) - self._starts[-1]))
        del self.tokens[length:]
        if self._starts[-1] >= max(length, 1):
            self._starts = [0, *(start for start in self._starts[1:] if start < length)]
            for token in self.tokens[self._starts[-1] :]:
                self.state.push(token)
        if self._guard:
            self._guard.rewind(count)

    def plain(self, length: int) -> Iterator[int]:
        """Up to `length` tokens, or to the model's end of text."""
        for _ in range(length):
            if (token := self.draw()) in self.stops:
                return
            yield token
            self.push(token)
