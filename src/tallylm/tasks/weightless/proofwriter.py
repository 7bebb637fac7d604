"""ProofWriter's templated English as rules over symbols. Nothing here is learned.

A statement and its denial are two symbols. A rule about "something" is written out once for each
thing that the story names. The question is the pair of its statement and that one's denial.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tallylm.errors import InputError
from tallylm.tasks.interface import Example
from tallylm.tasks.weightless.files import lines_of

_ANYTHING = ("something", "someone", "it", "they")
_IS = re.compile(r"(?:(.+?) (?:is|are) )?(not )?(\w+)")
_DOES = re.compile(r"(.+?) (does not |do not )?(\w+?)s? (the .+)")
_ALL = re.compile(r"(?:all )?(.+) (?:things|people) are (.+)")


class _Statement(NamedTuple):
    subject: str
    predicate: str
    target: str
    denied: bool

    def about(self, thing: str) -> str:
        subject = thing if self.subject in _ANYTHING else self.subject
        return f"{subject} {'not ' * self.denied}{self.predicate} {self.target}"


def read_proofwriter(path: Path) -> list[Example]:
    try:
        records = json.loads("\n".join(line for line, _ in lines_of(path)))
        examples = [_example(own["context"], own["question"], own["answer"]) for own in records]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not ProofWriter's JSON: {error!r}") from None
    if not examples:
        raise InputError(f"{path} holds no examples")
    return examples


def _example(context: str, question: str, answer: str) -> Example:
    rules = [_rule(text.strip()) for text in context.lower().split(".") if text.strip()]
    (asked,) = _rule(question.lower().rpartition("?")[2].strip(" ."))
    named = (
        name for rule in (*rules, [asked]) for own in rule for name in (own.subject, own.target)
    )
    things = [name for name in dict.fromkeys(named) if name and name not in _ANYTHING]
    ground = (tuple(own.about(thing) for own in rule) for rule in rules for thing in things)
    both = asked.about(""), asked._replace(denied=not asked.denied).about("")
    return Example((*dict.fromkeys(ground), both), (answer,))


def _rule(sentence: str) -> list[_Statement]:
    if sweeping := _ALL.fullmatch(sentence):
        clauses = [*sweeping[1].split(", "), sweeping[2]]
    else:
        clauses = re.split(" and | then ", sentence.removeprefix("if "))
    statements, subject = [], _ANYTHING[0]
    for clause in clauses:
        if found := _IS.fullmatch(clause):
            statements.append(_Statement(found[1] or subject, found[3], "", bool(found[2])))
        elif found := _DOES.fullmatch(clause):
            statements.append(_Statement(found[1], found[3], found[4], bool(found[2])))
        else:
            raise ValueError(f"cannot read {sentence!r}")
        subject = statements[-1].subject
    return statements
