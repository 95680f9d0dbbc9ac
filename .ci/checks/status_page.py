"""The live page works in Chromium: idle, over overloaded mocks, and in each kind of trouble.

Given a folder and a number of seconds of load, it also saves screenshots there.
"""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from harness import (
    WARMLANE,
    Router,
    ScriptedWorker,
    Word,
    expect,
    get,
    mocks,
    post,
    router,
    running,
    soon,
    warmlane,
)

TOKEN = "admin+token"
MARKUP = '<img src=x onerror="document.title=1">'
WIDTHS = {"desktop": 1280, "laptop": 1210, "window": 1060, "tablet": 830, "phone": 390}
SPEED = 4
SPILLS = "sections => sections.some(section => section.scrollWidth > section.clientWidth)"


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
        # The browser itself reports each poll that is refused or gets no answer.
        complaints = [each for each in complaints if "Failed to load resource" not in each]
        expect(not complaints, f"the console stayed empty {complaints}")
        expect(
            fetched == {f"{allowed}/", f"{allowed}/status"}, f"it fetched only {sorted(fetched)}"
        )


def look(page: Page, name: str) -> None:
    for device, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 700})
        fits = page.evaluate("document.documentElement.scrollWidth") <= width
        fits = fits and not page.locator("section").evaluate_all(SPILLS)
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
        words += [*flags.split(), "--start-spread-secs", 0]
        with running(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            yield


def overload_shows(workers: list[str]) -> None:
    with router(workers, "--admin-token", TOKEN) as proxy, browser(proxy.admin) as page:
        page.goto(proxy.admin)
        page.get_by_label("Admin token").fill("wrong")
        page.get_by_role("button").click()
        page.locator("form").get_by_text("That token was refused.").wait_for()
        expect(not page.get_by_label("Admin token").input_value(), "a refused token is cleared")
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
        page.locator("#live").wait_for()
        expect(TOKEN not in page.url, "a token in the address works, and is taken out of it")


class Worker(ScriptedWorker):
    """Answers with each of `statuses`, and then repeats the last. With none, it hangs."""

    statuses: list[int]
    never = threading.Event()

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        if not Worker.statuses:
            self.never.wait()
            return
        status = Worker.statuses.pop(0) if len(Worker.statuses) > 1 else Worker.statuses[0]
        # Long enough to be most of its request's time.
        time.sleep(0.3 if status == 503 else 0)
        self.answer(status, b'{"choices": []}')


def ask(proxy: Router, request_id: str, *statuses: int) -> None:
    Worker.statuses = list(statuses)
    with contextlib.suppress(OSError, http.client.HTTPException):
        post(f"{proxy.url}/v1/completions", {"prompt": request_id}, {"x-request-id": request_id})


def finding(page: Page, pattern: str) -> None:
    page.locator("#findings li").filter(has_text=re.compile(pattern)).wait_for()
    expect(page.get_by_text("All is well").count() == 0, f"the page says: {pattern}")


def selection(page: Page) -> str:
    return str(page.evaluate("getSelection().toString()")).strip()


def trouble_is_named() -> None:
    with (
        ThreadPoolExecutor(1) as pool,
        Worker.serving() as one,
        Worker.serving() as other,
        router([one, other]) as proxy,
        browser(proxy.admin) as page,
    ):
        page.goto(proxy.admin)
        quick, retried = (f"chatcmpl-{'0' * 40}-{end}" for end in ("quick", "retried"))
        ask(proxy, quick, 200)
        page.get_by_text("All is well").wait_for()
        page.get_by_text(quick).click()
        ask(proxy, retried, 503, 200)
        first = page.locator("#slowest tbody tr").first.filter(has_text=retried)
        first.get_by_text("failed attempts").wait_for()
        expect("waiting" not in first.inner_text(), "a failed attempt is not shown as a wait")
        expect(selection(page) == quick, "a whole id stays selected, though its row has moved")

        for number in range(4):
            ask(proxy, f"refused-{number}", 401)
        finding(page, "4 of 6 requests got a client error.*status 401")
        Worker.statuses = []
        for _ in range(2):
            leaving = http.client.HTTPConnection(proxy.url.removeprefix("http://"))
            leaving.request("POST", "/v1/completions", '{"prompt": "a"}')
            soon(lambda: proxy.metric("admitted_requests") == 1, "a request is on a worker")
            leaving.close()
            soon(lambda: proxy.metric("admitted_requests") == 0, "its client has left")
        finding(page, "2 of 8 requests lost their client.*before a worker's first token")
        pool.submit(ask, proxy, "unanswered")
        finding(page, r"http://127.0.0.1:\d+ is serving: .*may be frozen")
        proxy.process.terminate()
        finding(page, "shutting down.*status 503")
        look(page, "troubled")
        proxy.process.kill()
        page.get_by_text(re.compile(r"No answer.*figures below are .* s old")).wait_for()
        look(page, "gone")


def few_down_among_many_come_first() -> None:
    with contextlib.ExitStack() as stack:
        down = []
        for _ in range(5):
            # It is bound and never listens, so the port stays ours and refuses.
            reserved = stack.enter_context(socket.socket())
            reserved.bind(("127.0.0.1", 0))
            down.append(f"http://127.0.0.1:{reserved.getsockname()[1]}")
        proxy = stack.enter_context(router([*stack.enter_context(mocks(95)), *down]))
        page = stack.enter_context(browser(proxy.admin))
        page.goto(proxy.admin)
        finding(page, f"5 of 100 workers.*{down[-1]} is .*connection refused")
        waiting = page.locator("#waiting").bounding_box()
        expect(
            waiting is not None and waiting["y"] < 700, "the waiting list is on the first screen"
        )
        expect(
            down[0] in page.locator("#workers tbody tr").first.inner_text(), "they head the list"
        )
        for _ in range(2):
            page.keyboard.press("Tab")
        for _ in range(2):
            page.wait_for_event("response")
        expect(selection(page) == down[0], "the keyboard selects a URL, which outlasts a poll")
        look(page, "many")

        refusal = {"error": {"message": "set --admin-token"}}
        page.route("**/status", lambda route: route.fulfill(status=403, json=refusal))
        page.get_by_text("Status 403: set --admin-token").wait_for()
        page.unroute("**/status")

        status = json.loads(get(f"{proxy.admin}/status"))
        status["waiting_requests"]["room"] = 3
        page.route("**/status", lambda route: route.fulfill(json=status))
        finding(page, "3 requests held.*Nothing is running, since the room is kept")


def main() -> None:
    trouble_is_named()
    few_down_among_many_come_first()
    with mocks(4, "--profile", "qwen3-32b-2xh100", "--speed", SPEED) as workers:
        markup_stays_text(workers)
        overload_shows(workers)


if __name__ == "__main__":
    main()
