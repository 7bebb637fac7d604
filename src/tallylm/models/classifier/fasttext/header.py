"""The fixed fields that open a fastText file."""

import struct
from typing import NamedTuple

from tallylm.text.formats.sources import FASTTEXT_MAGIC

MAGIC = FASTTEXT_MAGIC
LAYOUT = struct.Struct("<4x13id3i2q")
VERSIONS = (11, 12)
HIERARCHICAL, NEGATIVE_SAMPLING, SOFTMAX, ONE_VS_ALL = range(1, 5)
LOSSES = {HIERARCHICAL: "hs", NEGATIVE_SAMPLING: "ns", SOFTMAX: "softmax", ONE_VS_ALL: "ova"}
SUPERVISED = 3
UNSUPERVISED = {1: "cbow", 2: "skipgram"}
NOT_PRUNED = -1
LABEL_PREFIX = "__label__"
END_OF_LINE = b"</s>"


class Header(NamedTuple):
    """In the order of `LAYOUT`."""

    version: int
    dim: int
    window: int
    epochs: int
    min_count: int
    negatives: int
    word_ngrams: int
    loss: int
    model: int
    buckets: int
    minn: int
    maxn: int
    rate_updates: int
    sampling: float
    entries: int
    words: int
    labels: int
    tokens: int
    kept_buckets: int  # or `NOT_PRUNED`


def is_fasttext_file(head: bytes) -> bool:
    """Whether a file that starts with these bytes is fastText's. Four are enough."""
    return head.startswith(MAGIC)
