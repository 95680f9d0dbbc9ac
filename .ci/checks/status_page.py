"""The live page works in Chromium, idle and over an overloaded mock fleet, with no console error.

Given a folder and a number of seconds of load, it also saves screenshots there.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from harness import WARMLANE, Router, Word, expect, mocks, post, router, running, warmlane

TOKEN = "admin+token"
MARKUP = '<img src=x onerror="document.title=1">'
WIDTHS = {"desktop": 1280, "phone": 390}
SPEED = 4


@contextlib.contextmanager
def browser(allowed: str) -> Iterator[Page]:
    """On leaving, its console must have been silent, and nothing else must have been fetched."""
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page()
        complaints: list[str] = []
        fetched: set[str] = set()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: fetched.add(request.url))
        page.set_default_timeout(120_000)
        yield page
        expect(not complaints, f"the console stayed empty {complaints}")
        expect(
            fetched == {f"{allowed}/", f"{allowed}/status"}, f"it fetched only {sorted(fetched)}"
        )


def look(page: Page, name: str) -> None:
    for device, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 700})
        fits = page.evaluate("document.documentElement.scrollWidth") <= width
        if len(sys.argv) > 1:
            page.screenshot(path=Path(sys.argv[1], f"{name}-{device}.png"), full_page=True)
        expect(fits, f"{name}, it fits a {device}'s width")


def markup_stays_text(workers: list[str]) -> None:
    with router(workers) as proxy, browser(proxy.admin) as page:
        page.goto(proxy.admin)
        page.get_by_text("Idle.").wait_for()
        look(page, "idle")
        with contextlib.suppress(urllib.error.HTTPError):
            post(f"{proxy.url}/v1/completions", {"model": MARKUP}, {"x-request-id": MARKUP})
        page.get_by_text(MARKUP).wait_for()
        expect(page.locator("img").count() == 0, "a client's markup is shown as text")


@contextlib.contextmanager
def agents(proxy: Router) -> Iterator[None]:
    """About twice as many as fit."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "agents.jsonl")
        warmlane("trace", "synth", "--kind", "agents", "--out", trace)
        flags = f"--concurrent-sessions 40 --speed {SPEED} --max-think-secs 20 --out {folder}/run"
        words: list[Word] = [WARMLANE, "replay", "--url", proxy.url, "--trace", trace]
        words += flags.split()
        with running(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            yield


def overload_shows(workers: list[str]) -> None:
    with router(workers, "--admin-token", TOKEN) as proxy, browser(proxy.admin) as page:
        page.goto(proxy.admin)
        page.get_by_label("Admin token").fill(TOKEN)
        page.get_by_role("button").click()
        with agents(proxy):
            page.wait_for_timeout(1000 * float(sys.argv[2]) if len(sys.argv) > 2 else 0)
            page.get_by_text("Sessions don't fit in the KV pools.").wait_for()
            page.locator("#waiting").get_by_text("KV room").first.wait_for()
            page.locator("#slowest .bar .decode").first.wait_for(state="attached")
            expect(
                page.locator("#workers tbody tr").count() == len(workers), "each worker has a row"
            )
            look(page, "overloaded")
        page.evaluate("sessionStorage.clear()")
        page.goto("about:blank")
        page.goto(f"{proxy.admin}/#token={TOKEN}")
        page.get_by_text("Live").wait_for()
        expect(TOKEN not in page.url, "a token in the address works, and is taken out of it")


def main() -> None:
    with mocks(4, "--profile", "qwen3-32b-2xh100", "--speed", SPEED) as workers:
        markup_stays_text(workers)
        overload_shows(workers)


if __name__ == "__main__":
    main()
