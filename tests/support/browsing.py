"""Chromium, and a watch on everything that a page says and asks for."""

import contextlib
import shutil
from urllib.parse import parse_qsl, urlsplit

# The last flag keeps Chromium from looking up any name, its own services' included.
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


def executable():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable(), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def query(page):
    return dict(parse_qsl(page.evaluate("location.search")[1:]))


class Tab:
    """`trouble` gathers errors, warnings, dialogs and requests for anything outside `home`."""

    def __init__(self, browser, home, **settings):
        self.home, self.trouble = home, []
        self.context = browser.new_context(**settings)
        self.page = page = self.context.new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda m: m.type in ("error", "warning") and self._note(m.text))
        page.on("pageerror", lambda error: self._note(error.stack or error.message))
        page.on("dialog", lambda dialog: (self._note(f"dialog {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda one: self._is_inside(one.url) or self._note(f"asked {one.url}"))

    def open(self, path=""):
        self.page.goto(self.home + path)
        return self.settled()

    def follow(self, locator):
        with self.page.expect_navigation():
            locator.click()
        return self.settled()

    def settled(self):
        """The page, once its first chart is drawn."""
        charts = self.page.locator("figure.chart")
        if charts.count() and self.page.evaluate("'Bokeh' in window"):
            charts.first.scroll_into_view_if_needed()
            self.page.locator("figure.chart[data-drawn]").first.wait_for()
        return self.page

    def _is_inside(self, url):
        return url.startswith(self.home) or urlsplit(url).scheme == "data"

    def _note(self, text):
        self.trouble.append(text)
