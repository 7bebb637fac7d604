"""The examples in the README and the manual run as they stand, and so do those of each release.

In a page, a `python` block is run, and so is each `tallylm` line of an `sh` block. An `output`
block is what the block before it prints. A `text` block holds commands that need a download, a
cluster or the reader's files, so they are only parsed.
"""

import gzip
import platform
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest

import tallylm
from tallylm.cli.commands import app

from support import held_out_prose, jsonl, prose, topical, write

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = r"\d[\d,]*(?:\.\d+)?"


def blocks_of(page):
    return BLOCK.findall(page.read_text("utf-8"))


def commands_in(code):
    lines = re.findall(r"(?:^| -m )tallylm (.*)", code.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def steps_of(blocks):
    """Each Python block and each command, in a form that can be compared."""
    for language, code in blocks:
        if language == "python":
            yield language, code
        elif language in ("sh", "text"):
            yield from ((language, shlex.join(command)) for command in commands_in(code))


def released_programs():
    """Those with a step that today's pages do not have. The rest run as part of their page."""
    current = {step for page in PAGES for step in steps_of(blocks_of(page))}
    for file in sorted((ROOT / "tests" / "released").glob("examples-*.toml")):
        for name, blocks in tomllib.loads(file.read_text("utf-8")).items():
            if not current.issuperset(steps_of(blocks)):
                yield pytest.param(blocks, id=f"{file.stem}-{name}")


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    write(folder / "notes/a.txt", prose()[:5000])
    write(folder / "new.txt", held_out_prose()[:2000])
    records = [{"text": text, "lang": "en"} for text in held_out_prose().split("\n\n")]
    write(folder / "crawl.jsonl.gz", gzip.compress(jsonl(records).encode()))
    posts = list(zip(*topical(60, 2), strict=True))
    write(
        folder / "posts.jsonl",
        jsonl({"text": t, "topic": ["pets", "money"][y == "t1"]} for t, y in posts),
    )
    rated = [{"text": text, "quality": "good"} for text in prose()[:9000].split("\n\n")]
    rated += [{"text": text, "quality": "junk"} for text, _ in posts]
    (
        write(folder / "rated.jsonl", jsonl(rated[::2])),
        write(folder / "rated-test.jsonl", jsonl(rated[1::2])),
    )
    tallylm.fit(folder / "notes", output=folder / "notes.tally")
    return folder


@pytest.fixture
def run(cli, here, capsysbinary, monkeypatch, request):
    """Run a block, and return what it printed. Python blocks share one module."""
    example = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", example)
    monkeypatch.setitem(sys.modules, "kenlm", None)

    def run_block(language, code):
        if language == "python":
            if "from pyctcdecode" in code:
                request.getfixturevalue("fresh_pyctcdecode")
            exec(code, vars(example))
            return capsysbinary.readouterr().out.decode()
        if language == "sh":
            return "".join(cli(*command) for command in commands_in(code))
        for name, *arguments in commands_in(code) if language == "text" else ():
            app.commands[name].make_context(name, arguments)
        return ""

    return run_block


def assert_prints(printed, shown):
    """`...` stands for any text. A number may be 2% off, since fits differ between CPUs."""
    parts = re.split(rf"(\s*\.\.\.\s*|{NUMBER}|\s+)", shown.strip())
    pattern = "".join(map(pattern_for, parts))
    match = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    assert match, printed
    actual, expected = (
        [float(number.replace(",", "")) for number in numbers]
        for numbers in (match.groups(), re.findall(NUMBER, shown))
    )
    assert actual == pytest.approx(expected, rel=0.02), printed


def pattern_for(part):
    if part.strip() == "...":
        return ".*?"
    if re.fullmatch(NUMBER, part):
        return f"({NUMBER})"
    return r"\s+" if part.isspace() else re.escape(part)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_examples_run_and_print_what_is_shown(page, run, here, example_files):
    if page.name != "tutorial.md":  # which starts in an empty folder
        shutil.copytree(example_files, here, dirs_exist_ok=True)
    # Output that comes from Python's own text holds only for the version that the page names.
    version = re.search(r"is\s+from\s+Python\s+(\d+\.\d+\.\d+)", page.read_text("utf-8"))
    comparable = not version or version[1] == platform.python_version()
    printed = ""
    for language, code in blocks_of(page):
        if language != "output":
            printed = run(language, code)
        elif comparable:
            assert_prints(printed, code)


@pytest.mark.parametrize("blocks", list(released_programs()))
def test_released_examples_still_run(blocks, run, here, example_files):
    shutil.copytree(example_files, here, dirs_exist_ok=True)
    for language, code in blocks:
        run(language, code)


@pytest.mark.parametrize("wrong", ["kept 90 of 1,000", "lost 100 of 1,000", "kept 100"])
def test_output_that_is_out_of_date_is_noticed(wrong):
    assert_prints("kept   101 of 1,000\n", "kept 100 ... 1,000")
    with pytest.raises(AssertionError):
        assert_prints("kept   101 of 1,000\n", wrong)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists()
        # The reference's headings are generated, and the site's build checks links to them.
        assert not anchor or target.parent.name == "reference" or anchor in anchors_of(target)


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
