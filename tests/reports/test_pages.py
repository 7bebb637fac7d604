"""The pages in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import tallylm

from support import prose

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> {{ 1 + 1 }} &amp; <!-- </span>\n"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium on the path or in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture
def visit(browser, here):
    """Open a page offline. It must log no error and ask for nothing but itself."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
    yield lambda name: page.goto((here / name).as_uri()) and page
    page.close()
    assert not faults


def test_pointer_and_keys_reach_any_of_100_000_tokens(visit):
    text = HOSTILE + prose()[:100_000]
    found = tallylm.fit(HOSTILE + prose()[:30_000], "kn", tokens="char").explain(
        text + "\n", "e.html"
    )
    page = visit("e.html")
    assert page.text_content("#text").replace("\n", "") == text.replace("\n", "")
    assert (page.locator("#text span").count(), page.locator("img").count()) == (
        len(found.texts),
        0,
    )

    def shows(place):
        detail, (record,) = page.text_content("#detail"), found.records([place])
        witness = record["decided_by"][0]
        assert f"{record['bits']:.2f} bits" in detail
        assert f"{record['alternatives'][0][1]:.1%}" in detail
        assert witness["name"] in detail
        assert f"{witness['counted']:,.0f} of {witness['of']:,.0f}" in detail

    page.locator("#text span").nth(20).hover()
    shows(20)
    for key, place in (("ArrowRight", 21), ("End", len(found.texts) - 1), ("Home", 0)):
        page.keyboard.press(key)
        shows(place)
    page.keyboard.press("ArrowDown")
    shows(len(HOSTILE))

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
    assert name in page.text_content("svg")
    assert (page.locator("svg").count(), page.locator("img").count()) == (3, 0)
