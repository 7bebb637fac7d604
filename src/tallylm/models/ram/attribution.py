"""Which neurons decided a token, and what they had counted."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from tallylm._base.arrays import Array, offsets_of
from tallylm.interface import Evidence
from tallylm.models.common import context_name, count_sentence
from tallylm.models.ram.batch import Reader, runs_at
from tallylm.models.ram.fields import Field
from tallylm.models.ram.mixer import COLUMNS
from tallylm.models.ram.paths import Walk
from tallylm.models.ram.wiring import Wiring, parse_taps

# In the order in which they read best. The page fills in the words.
_FIELD_PHRASES = {
    Field.WORD: "{word}",
    Field.LAST_WORD: "following {last_word}",
    Field.EARLIER_WORD: "two words after {earlier_word}",
    Field.SHAPES: "with a like pattern of letters and punctuation",
    Field.RARE: "with the same last uncommon word",
    Field.COLUMN: "this far into a line",
    Field.INDENT: "on a line that starts like this one",
    Field.LAST_LINE: "below a line that is indented and ends like the one above",
    Field.BRACKETS: "with the same brackets open",
    Field.BACKDROP: "with the same word two back, or in an indentation the same line above",
    Field.LINE_SHAPES: "with a like pattern of letters and punctuation in this line",
    Field.LINE_BRACKETS: "with the same brackets open in this line",
}
_UNNAMED = ("min", "max", "continuation")
_MATCH = "What came next in a passage of the training text that ends like this one"


def evidence_of(wiring: Wiring, recency: bool, columns: Array) -> Evidence:
    """`attribution` with the neurons' names, and what each reads in plain words."""
    recent = [taps for taps, *_ in wiring.recent] * recency
    vectors = bool(wiring.vectors)
    names = [*map(_name, wiring.counted), *["vectors"] * vectors]
    names += [f"match from {order} tokens" for order, _ in wiring.matches]
    names += [f"recent: {_name(taps)}" for taps in recent]
    sentences = [*map(_counted, wiring.counted)]
    sentences += ["What it has learned of contexts with a similar meaning"] * vectors
    sentences += [_MATCH] * len(wiring.matches)
    for taps in recent:
        where = ", ".join(["Earlier in this text", *_phrases(taps)])
        sentences.append(where + ", {token} came about {times} in {total}")
    say, counts, totals = columns
    return Evidence(names, "bits", say, counts, totals, sentences)


def _name(taps: str) -> str:
    taps = " ".join(tap for tap in taps.split() if tap.partition(":")[0] not in _UNNAMED)
    plain = re.fullmatch(r"(1|1-(\d+))?", taps)
    return context_name(int(plain[2] or plain[1] or 0)) if plain else taps


def _counted(taps: str) -> str:
    where = ", ".join(_phrases(taps))
    sentence = where + ", {token} came {times} in {total}" if where else count_sentence(0)
    sentence += " (once for each longer context)" * ("continuation" in taps.lower())
    return sentence + " (close repeats count once)" * ("once" in taps.lower())


def _phrases(neuron: str) -> list[str]:
    taps = parse_taps(neuron)
    fields = {tap[0] for tap in taps}
    phrases = []
    for field, like in ((Field.TOKEN, ""), (Field.CODE, "something like ")):
        distances = sorted({tap[1] for tap in taps if tap[0] == field})
        for _, run in groupby(enumerate(distances), lambda pair: pair[1] - pair[0]):
            near, *others = (distance for _, distance in run)
            quote = f"{like}{{{near}-{max(others, default=near)}}}"
            phrases.append(f"after {quote}" if near == 1 else f"{near} steps after {quote}")
    if Field.WORD in fields and phrases == ["after {1-1}"]:
        phrases, fields = ["{word_or_last}"], fields - {Field.WORD}
    return phrases + [phrase for field, phrase in _FIELD_PHRASES.items() if field in fields]


def attribution(readers: Sequence[Reader], positions: Array) -> Array:
    """`[3, positions, neurons]`: bits given to the token, its tally, and that of the whole row."""
    mean: Array = np.mean([_attribution(reader, positions) for reader in readers], axis=0)
    return mean


def _attribution(reader: Reader, positions: Array) -> Array:
    """One member's.

    A turn's log odds are a sum over the neurons. What the turn gains on a coin toss is shared
    among them in the same proportions.
    """
    network, tokens = reader.network, reader.features.tokens[positions]
    mixer, turns = network.mixer, network.tree.paths(tokens)[2]
    rows = len(reader.work.tile)
    record = np.empty((len(turns) // COLUMNS + 1, 2, rows, COLUMNS), np.float32)
    runs, probs = runs_at(positions), np.ones(len(tokens))
    walk = Walk.plain(network.tree.leaves[tokens], record)
    reader.walk(runs, probs, walk)

    def read(stage: int, chosen: Array) -> Array:
        return record[:, stage, chosen].swapaxes(1, 2).reshape(-1, len(chosen))[: len(turns)]

    left, right = np.array([mixer.rows_of(n)[:2] for n in range(mixer.neurons)]).T
    signs, weights = 2.0 * turns[:, None] - 1, mixer.weight_row
    flips, logits = np.hsplit(read(1, np.array([rows - 2, rows - 1])) * signs, 2)
    signed = np.arange(mixer.tallies)
    terms = flips * np.add.reduceat(read(1, signed) * read(1, weights + signed), left, axis=1)
    logits[np.abs(logits) < 1e-4] = 1e-4
    gains = (1 - np.logaddexp(0, -logits) / np.log(2)) / logits
    offsets = offsets_of(network.tree.depths()[tokens])
    lefts, rights, last = read(0, left), read(0, right), offsets[1:] - 1
    taken = np.where(turns[last, None], rights[last], lefts[last])
    bits = np.add.reduceat(terms * gains, offsets[:-1])
    return np.array([bits, taken, (lefts + rights)[offsets[:-1]]], np.float32)
