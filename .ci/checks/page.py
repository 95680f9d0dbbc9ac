"""A comparison's page and a sweep's open in Chromium with no error and nothing fetched."""

import os
import subprocess
import tempfile
from pathlib import Path

from harness import expect, free_port, warmlane

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --enable-logging=stderr --dump-dom""".split()  # noqa: SIM905


def open_page(page: Path) -> tuple[str, list[str]]:
    """The document as the browser holds it, and what its console said."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = ["chromium", *FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND"]
        words += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        done = subprocess.run([*words, page.as_uri()], capture_output=True, text=True, timeout=120)
    return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        warmlane("compare", "--slo-ttft-ms", 20000, "--repeats", 3, "--out", folder / "one")
        warmlane("compare", "--sweep", "workers=6,8", "--repeats", 3, "--out", folder / "sweep")
        for out in ["one", "sweep"]:
            document, console = open_page(folder / out / "index.html")
            expect("<svg" in document and "Under thinktime" in document, f"{out} is drawn")
            expect(not console, f"{out} leaves the console empty {console}")

        # The page's security policy turns any fetch into a console error. This shows that it does.
        fetching = f'<img src="http://127.0.0.1:{free_port()}/"></body>'
        page = folder / "one/index.html"
        page.write_text(page.read_text().replace("</body>", fetching))
        expect(bool(open_page(page)[1]), "a fetch would have been noticed")


if __name__ == "__main__":
    main()
