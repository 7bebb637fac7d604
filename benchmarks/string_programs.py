"""String programs that the RAM Transformer learns from short examples, tested on long ones.

A program is a function `(rng, size) -> (prompt, answer)`. Those of `BLIND` were written without
sight of the learner and committed before it ran on them, so they are not to be changed.
"""

import random
import re
import string
import time
from functools import partial
from itertools import accumulate, compress, cycle
from statistics import mean

from benchmarks.tools import row, table
from tallylm._runtime.parallel import map_processes
from tallylm.ramnet import RAMTransformer

TRAIN_EXAMPLES, TRAIN_SIZE = 2000, 20
TEST_EXAMPLES, TEST_SIZE = 200, 200
SHOWN_SIZE = 6
LETTERS, DIGITS = string.ascii_lowercase, string.digits


def draw(rng, alphabet, size):
    return "".join(rng.choices(alphabet, k=size))


def copy(rng, size):
    """The letters as they are."""
    text = draw(rng, LETTERS, size)
    return text, text


def reverse(rng, size):
    """The letters from last to first."""
    text = draw(rng, LETTERS, size)
    return text, text[::-1]


def shift(rng, size):
    """The first letter goes to the end."""
    text = draw(rng, LETTERS, size)
    return text, text[1:] + text[0]


def sort(rng, size):
    """The letters in the order of the alphabet."""
    text = draw(rng, LETTERS, size)
    return text, "".join(sorted(text))


def parity(rng, size):
    """Whether the ones are odd in number."""
    bits = draw(rng, "01", size)
    return bits, str(bits.count("1") % 2)


def addition(rng, size):
    """The sum as it is usually written. The longer term has `size` digits."""
    lengths = rng.sample([size, rng.randint(1, size)], 2)
    a, b = (rng.randrange(10 ** (n - 1) if n > 1 else 0, 10**n) for n in lengths)
    return f"{a}+{b}", str(a + b)


def addition_lowest_digit_first(rng, size):
    """The terms as usual, and the sum backwards."""
    prompt, answer = addition(rng, size)
    return prompt, answer[::-1]


def ones_modulo_5(rng, size):
    """The number of ones, modulo 5."""
    bits = draw(rng, "01", size)
    return bits, str(bits.count("1") % 5)


def recall_by_key(rng, size):
    """The digit that follows the letter asked for. A letter that comes again keeps its digit."""
    values = dict(zip(LETTERS, draw(rng, DIGITS, len(LETTERS)), strict=True))
    keys = draw(rng, LETTERS, size)
    asked = rng.choice(keys)
    return "".join(key + values[key] for key in keys) + "?" + asked, values[asked]


def expand_ranges(rng, size):
    """Each range of digits, such as 2-5, is written out. Single digits stay."""
    spans = [sorted(rng.sample(DIGITS, rng.randint(1, 2))) for _ in range(size)]
    written = (DIGITS[int(span[0]) : int(span[-1]) + 1] for span in spans)
    return ",".join(map("-".join, spans)), ",".join(written)


def expand_tabs(rng, size):
    """Each tab, written >, becomes dots up to the next multiple of four columns."""
    text = draw(rng, "abcdef>>", size)
    return text, text.replace(">", "\t").expandtabs(4).replace(" ", ".")


def peaks(rng, size):
    """The digits that are greater than every neighbour they have."""
    text = draw(rng, DIGITS, size)
    around = zip(" " + text[:-1], text, text[1:] + " ", strict=True)
    return text, "".join(digit for left, digit, right in around if left < digit > right)


def longest_rise(rng, size):
    """The longest stretch of strictly rising digits, and the first of them in a tie."""
    text = draw(rng, DIGITS, size)
    return text, max(re.findall("0?1?2?3?4?5?6?7?8?9?", text), key=len)


def lift(rng, size):
    """The floor after each move up or down, from 0, of a lift that stops at 0 and at 5."""
    moves = draw(rng, "ud", size)
    floors = accumulate(
        moves, lambda at, m: min(at + 1, 5) if m == "u" else max(at - 1, 0), initial=0
    )
    return moves, "".join(map(str, floors))[1:]


def move_to_front(rng, size):
    """Each letter's place in a list, at first abcd, to whose front it then moves."""
    text = draw(rng, "abcd", size)
    lists = accumulate(text[:-1], lambda order, c: c + order.replace(c, ""), initial="abcd")
    return text, "".join(str(order.index(c)) for order, c in zip(lists, text, strict=True))


def queue(rng, size):
    """What is left of a queue that each letter joins, and whose oldest, if any, leaves at a -."""
    text = draw(rng, "abcdef---", size)
    *_, left = accumulate(text, lambda line, c: line[1:] if c == "-" else line + c, initial="")
    return text, left


def postfix(rng, size):
    """A fully bracketed expression of `size` letters, in reverse Polish notation."""
    if size == 1:
        return (rng.choice("abcdef"),) * 2
    cut, sign = rng.randrange(1, size), rng.choice("+-*")
    (left, first), (right, second) = postfix(rng, cut), postfix(rng, size - cut)
    return f"({left}{sign}{right})", first + second + sign


def select_by_mask(rng, size):
    """The letters at whose places the mask that follows them has a one."""
    text, mask = draw(rng, LETTERS, size), draw(rng, "01", size)
    return f"{text}:{mask}", "".join(compress(text, map(int, mask)))


def vigenere(rng, size):
    """A key of one to four digits is repeated along the digits and added to each, modulo 10."""
    key, text = draw(rng, DIGITS, rng.randint(1, 4)), draw(rng, DIGITS, size)
    return f"{key}:{text}", "".join(str((int(a) + int(b)) % 10) for a, b in zip(text, cycle(key)))


BASIC = [
    copy,
    reverse,
    shift,
    sort,
    parity,
    addition_lowest_digit_first,
    addition,
    ones_modulo_5,
    recall_by_key,
]
BLIND = [
    expand_ranges,
    expand_tabs,
    peaks,
    longest_rise,
    lift,
    move_to_front,
    queue,
    postfix,
    select_by_mask,
    vigenere,
]


def trial(program, seed):
    """The share of long prompts that are answered exactly, and the seconds of the fit."""
    rng = random.Random(seed)
    train = [program(rng, rng.randint(1, TRAIN_SIZE)) for _ in range(TRAIN_EXAMPLES)]
    test = [program(rng, TEST_SIZE) for _ in range(TEST_EXAMPLES)]
    model = RAMTransformer(seed=seed)
    started = time.perf_counter()
    model.fit([prompt for prompt, _ in train], [answer for _, answer in train])
    seconds = time.perf_counter() - started
    found = model.answers([prompt for prompt, _ in test])
    return mean(got == tuple(want) for got, (_, want) in zip(found, test, strict=True)), seconds


def report(title, programs, seeds):
    table(
        f"{title}: sizes 1 to {TRAIN_SIZE}, tested at {TEST_SIZE}; {seeds} seeds",
        "Program",
        "Example",
        "Exact, mean %",
        "Exact, worst %",
        "Seconds a fit, mean",
        "Seconds a fit, longest",
    )
    for program in programs:
        shares, times = zip(*map_processes(partial(trial, program), range(seeds)), strict=True)
        prompt, answer = program(random.Random(0), SHOWN_SIZE)
        figures = 100 * mean(shares), 100 * min(shares), mean(times), max(times)
        name = program.__name__.replace("_", " ")
        row(name, f"`{prompt}` → `{answer}`", *(f"{figure:.1f}" for figure in figures))


def run(options, folder):
    for title, programs in ("Basic programs", BASIC), ("Programs written blind", BLIND):
        if options.only:
            programs = [each for each in programs if each.__name__ in options.only.split(",")]
        if programs:
            report(title, programs, options.seeds)
