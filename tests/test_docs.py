"""The examples in the README and the manual run as they stand."""

import gzip
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

import tallylm

from support import held_out_prose, jsonl, prose, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, cli, monkeypatch, request):
    write("notes/a.txt", prose()[:5000]), write("new.txt", held_out_prose()[:2000])
    records = [{"text": text, "lang": "en"} for text in held_out_prose().split("\n\n")]
    write("crawl.jsonl.gz", gzip.compress(jsonl(records).encode()))
    tallylm.fit(Path("notes"), output="notes.tally")
    monkeypatch.setitem(sys.modules, "example", ModuleType("example"))
    monkeypatch.setitem(sys.modules, "kenlm", None)
    text = page.read_text("utf-8")
    if "from pyctcdecode" in text:
        request.getfixturevalue("fresh_pyctcdecode")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, vars(sys.modules["example"]))
        elif language == "sh":  # `text` marks commands that need a download or the user's files
            for command in re.findall(r"^tallylm (.*)", code, re.MULTILINE):
                cli(*shlex.split(command))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
