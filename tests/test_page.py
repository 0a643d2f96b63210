"""The chat page in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import Server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("there is no Chromium on PATH, and CHROMIUM names none")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Fails the test if the page throws, or loads anything from elsewhere."""
    faults, pages = [], []

    def open_page(server, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(server.url + "/") or faults.append(request.url))
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_by_keyboard(visit, server):
    page = visit(server)
    expect(page.locator("#model")).to_have_text("smol")
    page.get_by_label("Temperature").fill("0")
    say(page, "Name the capital of France.")
    regenerate, answer = page.get_by_role("button", name="Regenerate"), page.locator(".assistant")
    expect(regenerate).to_be_visible()
    text = answer.locator(".text").inner_text()
    page.keyboard.press("Tab")
    expect(regenerate).to_be_focused()
    page.keyboard.press("Enter")
    expect(answer.locator(".figures")).to_have_text(re.compile(r"[\d.]+ tokens/s .* 32 of 36 prompt tokens cached"))
    expect(answer.locator(".text")).to_have_text(text)
    assert "Paris" in text

    say(page, "Write a very long story, of a thousand words.")
    expect(answer.nth(1).locator(".text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(answer.nth(1).locator(".figures")).to_contain_text("stopped")
    server.wait_until_idle()
    expect(page.locator("figure")).to_have_count(4)
    for tier in "KV in memory", "KV on disk":
        expect(page.locator("figure", has_text=tier).locator("span.series-1")).to_have_text(re.compile(r"^[1-9]"))


MARKDOWN = """# Title
Some **bold *and* `co*de`** and snake_case_name, [a link](https://example.com/a_(b)).

1. one
   - inner
2. two

| a | b |
|---|---|
| 1 | 2 |

> quoted
```html
<script>alert(1)</script>
```
<img src=x onerror=alert(2)> [click](javascript:alert(3)) ![pixel](https://example.com/p.png) <b>raw</b>
"""


def test_markdown_is_shown_and_markup_never_runs(visit, tiny_server):
    def scripted(route):
        route.continue_(post_data=route.request.post_data_json | {"guided_choice": [script]})

    page = visit(tiny_server)
    page.route("**/v1/chat/completions", scripted)
    script = MARKDOWN
    say(page, "<img src=x onerror=alert(0)>")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    text = page.locator(".assistant .text")
    shown = {
        "h3": ["Title"],
        "strong > em": ["and"],
        "strong > code": ["co*de"],
        "ol > li > ul > li": ["inner"],
        "td": ["1", "2"],
        "blockquote": ["quoted"],
        "pre": ["<script>alert(1)</script>"],
        "a": ["a link", "pixel"],
        "i, b, img, script": [],
    }
    assert {selector: text.locator(selector).all_text_contents() for selector in shown} == shown
    assert "<img src=x onerror=alert(2)> [click](javascript:alert(3))" in text.inner_text()
    assert page.locator("#turns img").count() == 0

    script = "> " * 500 + "- " * 500 + "**a " * 200
    say(page, "Deep")
    expect(page.locator(".figures").nth(1)).to_contain_text("cached")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()


def test_on_a_phone_with_a_key(visit, chatty):
    with Server(chatty, "--api-key=secret") as server:
        page = visit(server, viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
        page.get_by_label("Key", exact=True).fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text(str(chatty))
        page.get_by_role("button", name="Panel").tap()
        page.get_by_label("Top p").fill("7")
        expect(page.locator("#state")).to_have_text("live")
        page.get_by_role("button", name="Panel").tap()
        page.get_by_label("Message", exact=True).fill("w" * 300)
        page.get_by_role("button", name="Send").tap()
        expect(page.locator(".error")).to_contain_text("top_p must be")
        assert page.evaluate("() => [document.documentElement.scrollWidth, scroller.scrollWidth]") == [360, 360]
    page.get_by_role("button", name="Panel").tap()
    expect(page.locator("#state")).to_have_text("unreachable")
