"""Walks through the site on a phone-sized Chromium, and prints what it saw as JSON.

It runs in the browser toolchain: walk.py CHROMIUM ADDRESS
"""

import json
import sys

from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def walk(page, home):
    seen = {"problems": [], "requests": [], "widths": []}
    page.on("console", lambda message: seen["problems"].append(message.text))
    page.on("pageerror", lambda error: seen["problems"].append(str(error)))
    page.on("request", lambda request: request.url.startswith("data:") or seen["requests"].append(request.url))

    def press(locator):
        locator.press("Enter")
        page.wait_for_load_state("networkidle")
        seen["widths"].append(page.evaluate("document.documentElement.scrollWidth"))

    page.goto(home)
    press(page.locator("th :is(a, button)", has_text="ms"))
    seen["fastest"] = page.locator("tbody a").first.inner_text()
    page.get_by_label("Search").fill("npu")
    press(page.get_by_label("Search"))
    seen["found"] = page.locator("tbody tr:visible").count()
    press(page.get_by_role("link", name="port", exact=True))
    press(page.get_by_role("link", name="History of port"))
    press(page.get_by_role("link", name="Step: top-1"))
    card = page.locator(".card").first
    seen["frame"] = card.locator("h3").inner_text()
    seen["picture"] = card.locator("img").evaluate("image => image.naturalWidth")
    seen["is_in_view"] = card.evaluate("card => card.getBoundingClientRect().top < innerHeight")
    page.goto(home)
    if page.get_by_role("radio").count():
        page.get_by_label("reference as A").check()
        page.get_by_label("port as B", exact=True).check()
        press(page.get_by_role("button", name="Compare"))
        seen["picked"] = page.inner_text(".origin")
    return seen


with sync_playwright() as playwright:
    chromium = playwright.chromium.launch(executable_path=sys.argv[1], args=_FLAGS)
    print(json.dumps(walk(chromium.new_page(viewport={"width": 360, "height": 700}), sys.argv[2])))
