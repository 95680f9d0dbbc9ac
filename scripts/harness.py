"""Runs and measures the commands and loopback servers that the scripts and CI's checks use."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WARMLANE = Path(os.environ.get("WARMLANE", ROOT / "target/release/warmlane"))
# A proxy named in the environment must not get requests for loopback.
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"

Word = str | int | float | Path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=10) as reply:
        return str(reply.read().decode())


def post(url: str, body: object, headers: dict[str, str] | None = None) -> HTTPResponse:
    """Sends JSON, and returns the reply once its headers have come."""
    sent = {"content-type": "application/json"} | (headers or {})
    request = urllib.request.Request(url, json.dumps(body).encode(), sent)
    reply: HTTPResponse = urllib.request.urlopen(request, timeout=600)
    return reply


def wait_for(url: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            get(url)
            return
        time.sleep(0.1)
    raise SystemExit(f"{url} gave no answer within {seconds} s")


def spawn(words: Sequence[Word], **options: Any) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen([str(word) for word in words], text=True, **options)
    except FileNotFoundError as error:
        raise SystemExit(f"cannot run {words[0]}: install or build it first") from error


@contextlib.contextmanager
def running(words: Sequence[Word], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Ends the process on leaving."""
    process = spawn(words, **options)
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
def mocks(workers: int, *flags: Word, niceness: int = 0) -> Iterator[list[str]]:
    """Mock workers on free ports, as their URLs."""
    words = [WARMLANE, "mock", "--port", 0, "--workers", workers, *flags]
    with running(["nice", "-n", niceness, *words], stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield [process.stdout.readline().strip() for _ in range(workers)]


class ScriptedWorker(BaseHTTPRequestHandler):
    """It passes probes and lists the model `m`. A subclass answers the POSTs."""

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(200, b'{"data": [{"id": "m"}]}')

    def log_message(self, format: str, *args: object) -> None:
        pass

    @classmethod
    @contextlib.contextmanager
    def serving(cls) -> Iterator[str]:
        """Gives its URL."""
        with ThreadingHTTPServer(("127.0.0.1", 0), cls) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()


class Router(NamedTuple):
    process: "subprocess.Popen[str]"
    url: str
    admin: str

    def metric(self, names: str) -> float:
        return metric(f"{self.admin}/metrics", names)


@contextlib.contextmanager
def router(
    workers: Sequence[str], *flags: Word, log_level: str = "error", **options: Any
) -> Iterator[Router]:
    """`warmlane serve` on free ports, once it is ready."""
    port, admin = free_port(), free_port()
    words = [WARMLANE, "serve", "--port", port, "--prometheus-port", admin, *flags]
    words += ["--log-level", log_level, "--worker-urls", *workers]
    with running(words, **options) as process:
        wait_for(f"http://127.0.0.1:{port}/readiness")
        yield Router(process, f"http://127.0.0.1:{port}", f"http://127.0.0.1:{admin}")


def cpu_seconds(pid: int) -> float:
    """Of a process on Linux, so far."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def warmlane(*words: Word) -> str:
    """Runs a command that must succeed, and returns its standard output."""
    done = subprocess.run([WARMLANE, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"warmlane {words[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float
    megabytes: float


def cost_of(*words: Word) -> Cost:
    """Of a warmlane command that must succeed."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = spawn([WARMLANE, *words], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed, process.returncode = time.monotonic() - started, status
        if status:
            output.seek(0)
            raise SystemExit(f"warmlane {words[0]} failed:\n{output.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, elapsed, usage.ru_maxrss * 1024 / 1e6)


def megabytes(pid: int, name: str) -> float:
    """A line of a process's status on Linux, such as VmRSS."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) * 1024 / 1e6


def metric(url: str, names: str) -> float:
    """The sum of every series of these metrics, named without `warmlane_`."""
    wanted = {f"warmlane_{name}" for name in names.split()}
    lines = (line.rsplit(" ", 1) for line in get(url).splitlines())
    values = [float(line[1]) for line in lines if line[0].split("{")[0] in wanted]
    assert values, names
    return sum(values)


def print_table(names: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown."""
    for cells in (names, ["---", *["--:"] * (len(names) - 1)], *rows):
        print("|", " | ".join(cells), "|")
    print()


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def expect(holds: bool, claim: str) -> None:
    print("ok  " if holds else "FAIL", claim, flush=True)
    if not holds:
        raise SystemExit(1)


def soon(holds: Callable[[], bool], claim: str) -> None:
    deadline = time.monotonic() + 40
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.2)
    expect(held, claim)
