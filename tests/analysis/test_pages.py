"""The pages in a real browser."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import tallylm
from tallylm.analysis import explanation_page as explanation

from support import jsonl, prose, write

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> {{ 1 + 1 }} &amp; <!-- </span>\n"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_QUICK = ["--disable-gpu"]  # or Chromium emulates one


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium on the path or in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET + _QUICK)


@pytest.fixture
def visit(browser, here):
    """Open a page offline. It must log no error and ask for nothing but itself."""
    pages, faults = [], []

    def open_page(name, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda asked: asked.url.endswith(".html") or faults.append(asked.url))
        page.goto((here / name).as_uri())
        if page.locator("#text").count():
            page.wait_for_selector("#text span", state="attached")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def units(page):
    return page.locator("#text span")


def panel_for(page, unit):
    units(page).nth(unit).hover()
    return page.text_content("#detail")


@pytest.mark.parametrize(("kind", "options"), [("kn", {"order": 4}), ("beam", {}), ("ram", {})])
def test_counts_are_in_plain_words(visit, kind, options):
    text = "a brown fox. " * 90 + "a broad path. " * 2
    tallylm.fit(text, kind, tokens="char", docs="file", **options).explain("a broh", "e.html")
    detail = panel_for(visit("e.html"), 5)
    assert re.search("“[a ]*b?r?o”, “h” came 0 times in (92|182)", detail)
    assert not re.search(r"shapes|brackets:|_word|[{}+]|\d\.\d of|in \d+\.\d", detail)
    backed_off = "no record of “h” after “o”, so it backed off to how common it is anywhere"
    assert (backed_off in detail) == (kind == "kn")


def test_bits_agree_with_the_probability_of_an_unknown_word(visit):
    found = tallylm.fit(["a b c", "a b d", "x b e", "q r"] * 3, "kn").explain(
        "a b e x2\n", "e.html"
    )
    page = visit("e.html")
    assert "“e” after “a b”, so it backed off to the shorter context “b”" in panel_for(page, 2)
    detail = panel_for(page, 3)
    bits, odds = re.search(
        r"([\d.]+) bits of surprise, a probability of 1 in ([\d.]+) million", detail
    ).groups()
    assert float(bits) == pytest.approx(found.bits[3], abs=0.006)
    assert 1e6 * float(odds) == pytest.approx(2 ** float(bits), rel=0.05)
    assert f"{found.spelling_bits[3]:.2f} bits to spell it" in detail


@pytest.mark.parametrize("tokens", ["char+byte", "char", "byte", "bpe:258"])
def test_each_grapheme_is_one_unit(visit, tokens):
    family, arabic = "👨\u200d👩\u200d👧\u200d👦", list("مرحبا")
    graphemes = ["n", "\u2019", "t", family, "e\u0301", "\x07", "🇮🇸", "\n", *arabic, "\n"]
    model = tallylm.fit("ab ab cd\n" * 9, "beam", tokens=tokens)
    found = model.explain("".join(graphemes), "e.html")
    page = visit("e.html")
    assert units(page).all_text_contents() == [each.replace("\x07", "\\x07") for each in graphemes]
    assert units(page).nth(8).bounding_box()["x"] > units(page).nth(9).bounding_box()["x"]
    bits = [
        float(re.search(r"([\d.]+) bits", panel_for(page, n))[1]) for n in range(len(graphemes))
    ]
    assert sum(bits) == pytest.approx(found.bits.sum(), abs=0.1)
    units(page).nth(8).click()
    page.keyboard.press("ArrowLeft")
    assert page.text_content(".current") == arabic[1]


def test_a_click_pins_and_the_list_leads_to_its_word(visit, ram):
    ram.explain("The value of the objcet is the name of the class.", "e.html")
    page = visit("e.html")
    units(page).nth(0).click()
    assert panel_for(page, 1).startswith("“T”")
    page.keyboard.press("Escape")
    assert panel_for(page, 2).startswith("“e”")
    page.locator("#words button").first.click()
    assert page.text_content("#words bdi") == "objcet"
    assert page.text_content(".current") == "c"


def test_on_a_phone_the_panel_leaves_the_token_in_view(visit, beam):
    beam.explain(prose()[:3000], "e.html")
    page = visit("e.html", **PHONE)
    expect(page.locator("aside")).to_be_hidden()
    page.touchscreen.tap(30, 680)
    for _ in range(3):
        token, panel = (page.locator(name).bounding_box() for name in (".current", "aside"))
        assert 0 <= token["y"] < panel["y"] - token["height"]
        page.tap("#next")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    page.tap("#release")
    expect(page.locator("aside")).to_be_hidden()


def test_files_are_named_and_a_long_line_breaks_between_words(visit, beam, monkeypatch):
    monkeypatch.setattr(explanation, "LONG_TEXT", 1000)
    monkeypatch.setattr(explanation, "DETAILED_IF_LONG", 10)
    beam.explain([write("a.txt", "\x07 one"), write("b.txt", "an object " * 5000)], "e.html")
    page = visit("e.html")
    assert page.locator("#text h2").all_text_contents() == ["a.txt", "b.txt"]
    first, *runs = page.locator("#text samp").all_text_contents()
    assert (first, len(runs)) == ("\\x07 one", 3)
    assert all(run.endswith(" ") for run in runs)
    assert "What it expected" in panel_for(page, 0)
    assert "only the 10 greatest surprises" in panel_for(page, 30)


def test_a_dropped_sentence_says_why_by_mouse_key_and_touch(visit, beam):
    node = {"type": "node", "position": 0, "gates": [], "repeat": False, "R": None, "Q": None}
    node |= {"delta": 0.91, "S": 0.25, "d": 0.8}
    header = {"type": "header", "tallylm_trace": 1, "model": "m", "profile": "default"}
    records = [
        header | {"prompt": "Go.", "anchors": ["go"]},
        node | {"text": HOSTILE, "kept": False, "action": "drop", "by": "wdt", "gates": ["wdt"]},
        node | {"text": " On.", "kept": True, "action": "keep", "by": None},
    ]
    beam.explain(write("t.jsonl", jsonl(records)), "e.html")
    ways = [
        lambda page: page.hover("del"),
        lambda page: page.tap("del"),
        lambda page: [page.keyboard.press(key) for key in ["Home", *["ArrowRight"] * 3]],
    ]
    for way in ways:
        way(page := visit("e.html", has_touch=True))
        detail = page.text_content("#detail")
        assert detail.startswith("Dropped: it drifted from the prompt.")
        assert "is unrelated0.91" in detail
    assert page.text_content("#text").strip().startswith("Go.End of the promptDropped: it drifted")
    assert "WDT" not in page.text_content("body")


def test_pointer_and_keys_reach_any_of_100_000_tokens(visit):
    text = HOSTILE + prose()[:100_000]
    model = tallylm.fit(HOSTILE + prose()[:30_000], "kn", tokens="char")
    found = model.explain(text + "\n", "e.html")
    page = visit("e.html")
    assert "".join(page.locator("#text samp").all_text_contents()) == text + "\n"
    assert page.locator("img").count() == 0

    def shows(position):
        detail, (record,) = page.text_content("#detail"), found.records([position])
        witness = record["decided_by"][0]
        bits = float(re.search(r"([\d.]+) bits", detail)[1])
        assert bits == pytest.approx(record["bits"], abs=0.006)
        assert f"{record['alternatives'][0][1]:.1%}" in detail
        assert re.search(f"came {witness['counted']:,.0f} times? in {witness['of']:,.0f}", detail)

    units(page).nth(20).hover()
    shows(20)
    for key, position in (("ArrowRight", 21), ("End", len(found.texts) - 1), ("Home", 0)):
        page.keyboard.press(key)
        shows(position)
    page.keyboard.press("ArrowDown")
    shows(len(HOSTILE))
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert units(page).count() == len(found.texts)

    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(22, 23, 27)"]


def test_names_stay_text_in_a_comparison(visit, ram, beam):
    name = "$x$ <img src=x>"
    tallylm.compare({name: ram, HOSTILE: beam}, prose()[70_000:72_000], output="c.html")
    page = visit("c.html")
    assert page.text_content("tbody td") == name
    assert all(name in drawing for drawing in page.locator("svg").all_text_contents())
    assert page.text_content(".verdict").startswith(name)
    assert (page.locator("svg").count(), page.locator("img").count()) == (3, 0)
