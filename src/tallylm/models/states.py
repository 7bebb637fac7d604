"""What the step paths of several models share."""

from collections.abc import Callable, Iterator

from tallylm.arrays import Array
from tallylm.errors import OptionError
from tallylm.interface import LanguageModel
from tallylm.text.documents import Documents


def check_token(token: int, vocabulary: int) -> None:
    if not 0 <= token < vocabulary:
        raise OptionError(f"token {token} is outside the vocabulary of {vocabulary}")


def check_rewind(count: int, length: int) -> None:
    if not 0 <= count <= length:
        raise OptionError(f"cannot rewind {count} tokens of {length}")


def distributions(model: LanguageModel, docs: Documents) -> Iterator[Array]:
    """The whole distribution before each token: the slow way, which any model allows."""
    for tokens in docs:
        state = model.start()
        for token in tokens.tolist():
            yield state.next_log_probs()
            state.push(token)


class TokenState:
    """Keeps the tokens, and hands the last `reach` of them to `predict`."""

    def __init__(self, predict: Callable[[list[int]], Array], reach: int, vocabulary: int) -> None:
        self._predict, self._reach, self._vocabulary = predict, reach, vocabulary
        self._tokens: list[int] = []

    def next_log_probs(self) -> Array:
        return self._predict(self._tokens[max(0, len(self._tokens) - self._reach) :])

    def push(self, token: int) -> None:
        check_token(token, self._vocabulary)
        self._tokens.append(token)

    def rewind(self, count: int) -> None:
        check_rewind(count, len(self._tokens))
        del self._tokens[len(self._tokens) - count :]
