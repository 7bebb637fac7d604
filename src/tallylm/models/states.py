"""The step path of a model that needs only its last few tokens."""

from collections.abc import Callable

from tallylm.arrays import Array
from tallylm.errors import OptionError


def check_token(token: int, vocabulary: int) -> None:
    if not 0 <= token < vocabulary:
        raise OptionError(f"token {token} is outside the vocabulary of {vocabulary}")


def check_rewind(count: int, length: int) -> None:
    if not 0 <= count <= length:
        raise OptionError(f"cannot rewind {count} tokens of {length}")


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
