"""`Cursor`: a text that is being typed, and a model that has read it."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tallylm._base.arrays import Array
from tallylm._base.errors import require
from tallylm._base.options import method_takes
from tallylm.api.opened import Opened
from tallylm.api.options.generating import WordCountOptions
from tallylm.decoding.completion import Completion, WordSearch
from tallylm.decoding.lexicon import KnownWords
from tallylm.decoding.words import Speller
from tallylm.evaluation.stepping import Stepper
from tallylm.interface import LanguageModel
from tallylm.text.documents import utf8
from tallylm.text.prefixes import as_context, tail_of, tokens_of

_UNSETTLED = 256  # characters at the end of a long text, which are tokenized at each keystroke
_WORD_BETWEEN_SPACES = re.compile(r"(?<=\S) [^\W\d_]+(?= \w)")

Result = TypeVar("Result")


class Cursor:
    """The end of a text that is being typed. Get one from `Model.cursor`.

    The model reads only what has changed, so a keystroke costs little more in a long text than in
    a short one. A cursor is for one thread at a time.

    Examples:
        >>> cursor = model.cursor("the ")
        >>> cursor.type("d")
        >>> cursor.accept(cursor.complete()[0])
        >>> cursor.text
        'the dog'
    """

    def __init__(self, model: LanguageModel, files: Opened) -> None:
        self._model, self._files, self._tokenizer = model, files, model.tokenizer
        self._text = ""
        self._start()

    def _start(self) -> None:
        self._stepper = Stepper(self._model.start())
        known = KnownWords.of(self._model)
        self._search = WordSearch(self._stepper, Speller.of(self._tokenizer), known)
        self._unsettle()

    def _unsettle(self) -> None:
        # The stepper holds the tokens of `_settled`, which no text after it can change.
        self._settled, self._settled_tokens = "", 0
        self._overlap, self._overlap_tokens = "", 0  # its last word, which is tokenized again

    @property
    def text(self) -> str:
        """The text so far."""
        return self._text

    def type(self, text: str) -> None:
        """Add to the end of the text.

        Examples:
            >>> cursor = model.cursor("the")
            >>> cursor.type(" cat")
            >>> cursor.text
            'the cat'
        """
        self._text += _checked(text)

    def backspace(self, count: int = 1) -> None:
        """Delete so many characters from the end, or all if there are fewer.

        Examples:
            >>> cursor = model.cursor("the cat")
            >>> cursor.backspace(2)
            >>> cursor.text
            'the c'
        """
        require(isinstance(count, int) and count >= 0, "backspace takes a whole number from 0")
        self._text = self._text[: max(0, len(self._text) - count)]

    def replace(self, text: str) -> None:
        """Make this the whole text. The model keeps what the old and the new one start with.

        Examples:
            >>> cursor = model.cursor("the cat")
            >>> cursor.replace("the dog ")
            >>> cursor.complete(1)[0].text
            'sat'
        """
        self._text = _checked(text)

    def accept(self, completion: Completion) -> None:
        """Type the rest of a word that `complete` has just offered.

        Examples:
            >>> cursor = model.cursor("the ca")
            >>> cursor.accept(cursor.complete()[0])
            >>> cursor.text
            'the cat'
        """
        require(isinstance(completion, Completion), "accept takes a word that `complete` gave")
        self.type(completion.rest)

    @method_takes(WordCountOptions)
    def complete(self, k: int = WordCountOptions.k) -> list[Completion]:
        """What `Model.complete` gives for the text.

        Examples:
            >>> [word.text for word in model.cursor("the ").complete(2)]
            ['cat', 'dog']
        """
        return self._guarded(partial(self._complete, WordCountOptions(k).k))

    def next_log_probs(self) -> Array:
        """Natural logs over the model's `vocabulary`, for the token after the text's.

        Examples:
            >>> model.vocabulary[model.cursor("the dog").next_log_probs().argmax()]
            'sat'
        """
        return self._guarded(self._next_log_probs)

    def _guarded(self, call: Callable[[], Result]) -> Result:
        """An interrupt may leave the state half moved, so it is then made anew."""
        self._files.check_files()
        try:
            result = call()
        except BaseException:
            self._start()
            raise
        self._files.check_files()
        return result

    def _next_log_probs(self) -> Array:
        self._stepper.set_context(self._tokens()[1], self._settled_tokens)
        return self._stepper.state.next_log_probs().copy()

    def _complete(self, k: int) -> list[Completion]:
        read, tokens = self._tokens()
        kept, tail = tail_of(tokens, read, self._tokenizer)
        self._stepper.set_context(tokens[:kept], self._settled_tokens)
        words = self._search.best(self._text, tail, k)
        if not words and self._tokenizer.spec == "word" and tail and not read[-1].isalnum():
            self._stepper.set_context(tokens, self._settled_tokens)  # an unknown word has ended
            return self._search.best(self._text + " ", b"", k, gap=" ")
        return words

    def _tokens(self) -> tuple[str, list[int]]:
        """The text after what is settled, as the model reads it, and its tokens."""
        text, tokenizer = self._text, self._tokenizer
        if tokenizer.unit == "line":
            text = text[text.rfind("\n") + 1 :]
        if len(text) < len(self._settled) + _UNSETTLED // 2 or not text.startswith(self._settled):
            self._unsettle()
        stop = len(text) - _UNSETTLED
        if stop - len(self._settled) > _UNSETTLED and (
            word := _WORD_BETWEEN_SPACES.search(text, stop - _UNSETTLED // 2, stop)
        ):
            self._settle(text, word)
        return self._unsettled(text)

    def _settle(self, text: str, word: re.Match[str]) -> None:
        """Up to the end of a word, unless a token spans the space after it."""
        parts = (as_context(part, self._tokenizer) for part in (word[0], text[word.start() :]))
        alone, followed = (tokens_of(part, self._tokenizer) for part in parts)
        if alone == followed[: len(alone)]:
            tokens = self._unsettled(text[: word.end()])[1]
            self._stepper.set_context(tokens, self._settled_tokens)
            self._settled, self._overlap = text[: word.end()], word[0]
            self._settled_tokens += len(tokens)
            self._overlap_tokens = len(alone)

    def _unsettled(self, text: str) -> tuple[str, list[int]]:
        read = as_context(self._overlap + text[len(self._settled) :], self._tokenizer)
        return read, tokens_of(read, self._tokenizer, not self._settled)[self._overlap_tokens :]


def _checked(text: str) -> str:
    require(isinstance(text, str), f"a cursor takes a string, not {type(text).__name__}")
    utf8(text)
    return text
