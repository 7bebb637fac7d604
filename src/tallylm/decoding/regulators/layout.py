"""Telling prose from lists, tables, data and code.

Those repeat with reason, and their lines are far from any request by an embedder's measure. So
the gates judge only prose for its topic, and steer nothing else.
"""

import re
from enum import IntEnum
from typing import NamedTuple

_LONGEST_LINE = 2000  # characters that are kept of one
_SYMBOL_SHARE = 0.2  # English prose has about 0.01
_SYMBOL = re.compile(r"[\d#$%&()*+/:;<=>@\[\\\]^_`{|}~-]|[.,](?=\w)")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})(?!.*`)")
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
MARKER = re.compile(r"[ \t]*(?:[-*+•]|\d{1,3}[.)]|[a-z]\)|#{1,6})(?:[ \t]+|$)")
_DATA_START = re.compile(
    r"""\s*(?:
      [{}\]|] | \[(?![A-Za-z]) | </?[A-Za-z!?] | "[^"]*":     # JSON, a table, markup
    | [a-z_][\w-]*:(?:\s|$)                                   # YAML
    | \[?\d[\d:/.-]{7}                                        # a log's date or time
    | [A-Za-z_][\w.]*(?:[(\[]|\ [-+*:]?=\ )                   # a call or an assignment
    | (?:def|class|function|fn|func)\ \w+[(:] | (?:const|let|var)\ \w+\ =
    | import\ [\w.]+$ | from\ [\w.]+\ import\  | \#include | SELECT\  | //
    )""",
    re.VERBOSE,
)
_DATA_WITHIN = re.compile(r'\{\s*"|\S\t| \| |[^\s\d],[^\s"”’\'][^,]*,\S|[{]\s*$|[)\]];\s*$')


class Form(IntEnum):
    PROSE = 0
    LIST = 1  # or a heading: prose after a marker
    DATA = 2  # or a table, or code


class Layout(NamedTuple):
    """Where a text has got to.

    Examples:
        >>> Layout().after("Like this:\\n```python\\nprint").form
        <Form.DATA: 2>
    """

    line: str = ""  # the last one, so far
    fence: str = ""  # the marks that opened the block of code, if the line is in one
    depth: int = 0  # the brackets that earlier lines of data left open
    above: Form = Form.PROSE  # the form of the last line that was not blank
    introduced: bool = False  # that line ended in a colon

    def after(self, text: str) -> "Layout":
        return self.read(text)[0]

    def read(self, text: str) -> tuple["Layout", Form]:
        """The layout after more text, and the most rigid form that any of that text has."""
        layout, form = self, Form.PROSE
        for number, part in enumerate(text.split("\n")):
            layout = layout._below() if number else layout
            layout = layout._replace(line=(layout.line + part)[:_LONGEST_LINE])
            if part.strip() or layout.fence:
                form = max(form, layout.form)
        return layout, form

    @property
    def form(self) -> Form:
        """That of the last line. Until it has begun, it is taken for more of the same."""
        line = self.line
        if self.fence or self.depth or _FENCE.match(line):
            return Form.DATA
        if not line.strip():
            return self.above
        if _DATA_START.match(line) or _DATA_WITHIN.search(line):
            return Form.DATA
        if MARKER.match(line):
            return Form.LIST
        if line.startswith(("  ", "\t")):
            return self.above or (Form.DATA if self.introduced else Form.PROSE)
        return Form.PROSE

    @property
    def in_syntax(self) -> bool:
        """Whether the next token may be syntax: in data, or before the words of a list's item."""
        form = self.form
        return form is Form.DATA or (form is Form.LIST and not any(map(str.isalpha, self.line)))

    def _below(self) -> "Layout":
        """At the start of the next line."""
        line, fence = self.line.strip(), _FENCE.match(self.line)
        if self.fence:
            closes = line.startswith(self.fence) and not line.strip(self.fence[0])
            return Layout(fence="" if closes else self.fence)
        if fence or not line:
            return self._replace(line="", fence=fence[1] if fence else "", depth=0)
        form, depth = self.form or (Form.DATA if is_symbolic(line) else Form.PROSE), 0
        if form is Form.DATA:
            bare = _STRING.sub("", line)
            depth = self.depth + sum(map(bare.count, "{[(")) - sum(map(bare.count, ")]}"))
        return Layout(depth=max(0, depth), above=form, introduced=line.endswith(":"))


def is_symbolic(text: str) -> bool:
    """Whether it has the digits and punctuation of data or code, not of prose."""
    return len(_SYMBOL.findall(text)) > _SYMBOL_SHARE * len(text.strip())
