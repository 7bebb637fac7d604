"""The programs of `string_programs`, each a function `(rng, size) -> (prompt, answer)`.

`FIRST_TEN` and `SECOND_TEN` were written blind for earlier designs, and `THIRD_TEN` for this one.
Each ten was committed before the learner ran on it, and is not to be changed.
"""

import re
import string
import textwrap
from itertools import accumulate, compress, cycle, groupby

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


def stuff_bits(rng, size):
    """A zero is put in after every three ones in a row, as a serial line does after five."""
    bits = draw(rng, "011", size)
    return bits, bits.replace("111", "1110")


def rule_110(rng, size):
    """One step of the cellular automaton 110, on a ring of cells."""
    bits = draw(rng, "01", size)
    ring = bits[-1] + bits + bits[0]
    return bits, "".join(str(110 >> int(ring[at : at + 3], 2) & 1) for at in range(size))


def unquoted_commas(rng, size):
    """Commas become semicolons, except between quotes. An open quote lasts to the end."""
    text = draw(rng, "abcd,,'", size)
    return text, re.sub("('[^']*'?)|,", lambda match: match[1] or ";", text)


def wrap_words(rng, size):
    """Words fill lines of at most eight columns. The space at which a line ends becomes a /."""
    text = " ".join(draw(rng, "abcdef", rng.randint(1, 4)) for _ in range(size))
    return text, "/".join(textwrap.wrap(text, 8))


def grep_words(rng, size):
    """The words that hold the letter given before them."""
    words = [draw(rng, "abcdef", rng.randint(1, 4)) for _ in range(size)]
    letter = rng.choice(rng.choice(words))
    return f"{letter}:{' '.join(words)}", " ".join(word for word in words if letter in word)


def top_scorer(rng, size):
    """The name with the highest digit, and the first of them in a tie."""
    scores = draw(rng, DIGITS[: rng.randint(2, 10)], size)
    names = [draw(rng, LETTERS, rng.randint(1, 3)) for _ in scores]
    return ",".join(map("{}={}".format, names, scores)), names[scores.index(max(scores))]


def fill_blanks(rng, size):
    """Each blank of a template takes the next of the numbers that follow the template."""
    text = draw(rng, "abcdef___", size)
    values = [draw(rng, DIGITS, rng.randint(1, 3)) for _ in range(text.count("_"))]
    return f"{text}:{','.join(values)}", text.replace("_", "{}").format(*values)


def subsequence(rng, size):
    """Whether the first letters all come in the second, in order, with gaps allowed."""
    wanted, text = draw(rng, "abcd", (size + 3) // 4), draw(rng, "abcd", size)
    rest = iter(text)
    return f"{wanted}:{text}", str(int(all(letter in rest for letter in wanted)))


def shortest_period(rng, size):
    """The shortest beginning that gives the text when repeated, the last time perhaps in part."""
    text = (draw(rng, "abc", rng.randint(1, (size + 1) // 2)) * size)[:size]
    return text, next(text[:n] for n in range(1, size + 1) if text.startswith(text[n:]))


def distribute_minus(rng, size):
    """A fully bracketed sum of `size` letters without its brackets: a minus turns the signs."""
    cut, sign = rng.randint(1, max(size - 1, 1)), rng.choice("+-")
    parts = (distribute_minus(rng, n) for n in (cut, size - cut))
    return joined(sign, *parts) if size > 1 else (rng.choice("abcdef"),) * 2


def joined(sign, left, right):
    """Two sums, each with and without its brackets, as one."""
    turned = right[1].translate(str.maketrans("+-", "-+")) if sign == "-" else right[1]
    return f"({left[0]}{sign}{right[0]})", left[1] + sign + turned


def every_second(rng, size):
    """Every second letter, starting with the first."""
    text = draw(rng, LETTERS, size)
    return text, text[::2]


def swap_halves(rng, size):
    """The second half and then the first. A middle letter belongs to the second."""
    text = draw(rng, LETTERS, size)
    return text, text[size // 2 :] + text[: size // 2]


def upper_in_quotes(rng, size):
    """The letters between quotes become capitals. An open quote lasts to the end."""
    text = draw(rng, "abcdef''", size)
    return text, re.sub("'[^']*'?", lambda match: match[0].upper(), text)


def twos_complement(rng, size):
    """The negative of a binary number, in as many bits."""
    bits = draw(rng, "01", size)
    return bits, format(-int(bits, 2) % 2**size, f"0{size}b")


def divide_by_7(rng, size):
    """A number of `size` digits divided by seven, rounded down, as it is usually written."""
    number = rng.randrange(10 ** (size - 1) if size > 1 else 0, 10**size)
    return str(number), str(number // 7)


def close_brackets(rng, size):
    """The brackets, of three kinds, that close those which a well-nested beginning leaves open."""
    text = owed = ""
    for kind in rng.choices(["()", "[]", "{}"], k=size):
        closes = owed and rng.random() < 0.4
        text, owed = (text + owed[0], owed[1:]) if closes else (text + kind[0], kind[1] + owed)
    return text, owed


def unescape(rng, size):
    """Each backslash is dropped and the character after it is kept, even another backslash."""
    pieces = rng.choices([*"abcdef", r"\a", r"\'", r"\\"], k=size)
    return "".join(pieces), "".join(piece[-1] for piece in pieces)


def drop_repeated_words(rng, size):
    """A word that is the same as the one just before it is dropped."""
    fresh = (draw(rng, "abcdef", rng.randint(1, 4)) for _ in range(size))
    words = list(accumulate(fresh, lambda last, word: last if rng.random() < 0.3 else word))
    return " ".join(words), " ".join(word for word, _ in groupby(words))


def swap_word_ends(rng, size):
    """The first and last letters of each word change places."""
    text = " ".join(draw(rng, LETTERS, rng.randint(1, 5)) for _ in range(size))
    return text, re.sub(r"(\w)(\w*)(\w)", r"\3\2\1", text)


def longest_run(rng, size):
    """The longest run of one letter, and the first of them in a tie."""
    text = draw(rng, "abc", size)
    return text, max(("".join(run) for _, run in groupby(text)), key=len)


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
FIRST_TEN = [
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
SECOND_TEN = [
    stuff_bits,
    rule_110,
    unquoted_commas,
    wrap_words,
    grep_words,
    top_scorer,
    fill_blanks,
    subsequence,
    shortest_period,
    distribute_minus,
]
THIRD_TEN = [
    every_second,
    swap_halves,
    upper_in_quotes,
    twos_complement,
    divide_by_7,
    close_brackets,
    unescape,
    drop_repeated_words,
    swap_word_ends,
    longest_run,
]
