"""Opens pages in headless Chromium, uses their filters, and prints what it saw as JSON.

It runs in the browser toolchain: browse.py CHROMIUM PAGE...
"""

import json
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_STYLE = "node => ['color', 'background-color', 'font-size'].map(name => getComputedStyle(node).getPropertyValue(name))"


def visit(browser, path):
    page, seen = browser.new_page(), {"problems": [], "requests": []}
    page.on("console", lambda message: seen["problems"].append(message.text))
    page.on("pageerror", lambda error: seen["problems"].append(str(error)))
    page.on("dialog", lambda dialog: (seen["problems"].append(f"alert {dialog.message}"), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("data:") or seen["requests"].append(request.url))
    page.goto(path.as_uri())
    seen["text"] = page.inner_text("body")
    seen["images"] = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    seen["outside"] = page.locator(".outside").evaluate_all(f"nodes => nodes.map({_STYLE})")
    if page.locator("#filters").count():
        seen["shown"] = use_filters(page)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        seen[scheme] = page.locator(".xcheck").first.evaluate(_STYLE)
    page.emulate_media(media="print")
    seen["print"] = page.locator(".xcheck").first.evaluate(_STYLE)
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": 360, "height": 700})
    seen["narrow_width"] = page.evaluate("document.documentElement.scrollWidth")
    page.close()
    return seen


def use_filters(page):
    """The names of the visible frames after each action."""

    def visible():
        return page.locator(".card:visible h3").all_text_contents()

    shown = {"all": visible()}
    for control in ("kind", "class", "sort"):
        options = page.locator(f"#{control} option").evaluate_all("nodes => nodes.map(node => node.value)")
        for value in [*options[1:4], *options[:1]]:
            page.select_option(f"#{control}", value)
            shown[f"{control}={value}"] = visible()
    for _ in range(20):  # by keyboard alone
        if page.evaluate("document.activeElement.id") != "search":
            page.keyboard.press("Tab")
    page.keyboard.type(shown["all"][-1][-8:].upper())
    shown["search"] = visible()
    return shown


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=sys.argv[1], args=_FLAGS)
        print(json.dumps({Path(name).stem: visit(chromium, Path(name).resolve()) for name in sys.argv[2:]}))
