"""Starts and stops the loopback servers that the scripts and CI's checks use."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WARMLANE = Path(os.environ.get("WARMLANE", ROOT / "target/release/warmlane"))
# A proxy named in the environment must not get requests for loopback.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Word = str | int | float | Path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def get(url: str) -> str:
    with OPENER.open(url, timeout=10) as reply:
        return str(reply.read().decode())


def wait_for(url: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            get(url)
            return
        time.sleep(0.1)
    raise SystemExit(f"{url} gave no answer within {seconds} s")


@contextlib.contextmanager
def running(words: Sequence[Word], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Ends the process on leaving."""
    process = subprocess.Popen([str(word) for word in words], text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def mocks(workers: int, *flags: Word) -> Iterator[list[str]]:
    """Mock workers on free ports, as their URLs."""
    words = [WARMLANE, "mock", "--port", 0, "--workers", workers, *flags]
    with running(words, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield [process.stdout.readline().strip() for _ in range(workers)]


def warmlane(*words: Word) -> str:
    """Runs a command that must succeed, and returns its standard output."""
    done = subprocess.run([WARMLANE, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"warmlane {words[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def expect(holds: bool, claim: str) -> None:
    print("ok  " if holds else "FAIL", claim, flush=True)
    if not holds:
        raise SystemExit(1)
