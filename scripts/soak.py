#!/usr/bin/env python3
"""Keeps thousands of streams open through the router while its mock workers fail in turn.

Everything is on loopback and bounded in requests and time. It needs Linux, for memory readings.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import random
import re
import resource
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness import (
    WARMLANE,
    Word,
    expect,
    free_port,
    megabytes,
    metric,
    print_table,
    running,
    spawn,
    wait_for,
)

# Slow steps keep streams open at little cost, and a large pool keeps them from queueing.
PROFILE = """
kv_tokens = 4000000
max_model_len = 200000
step_tokens = 4000000
max_sequences = 4096
front = 0.001
front_per_token = 0
step = 0.5
decode_per_request = 0
decode_per_context_token = 0
prefill_per_token = 1e-7
prefill_per_token_squared = 0
"""
WORKERS = 8
OUTPUT_TOKENS = 6
LEAVING_SHARE = 0.05
TIMEOUT_SECONDS = 15
FAULT_SECONDS = 20
FAULTS = ["kill", "hang", "fail fast", "abort", "slow", "hang, then kill"]
# A sound worker takes 3 s over a request, and a slow one ten times that.
SLOW_SECONDS = 10
MEMORY_LIMIT_MB = 200
COUNTS = (
    "in_flight_requests pending_prefill_tokens decoding_tokens admitted_requests "
    "queued_requests held_requests buffered_bytes"
)

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Outage:
    fault: str
    began: float
    ended: float = math.inf


def request(content: str, output_tokens: int) -> bytes:
    messages = f'[{{"role":"user","content":"{content}"}}]'
    body = f'{{"stream":true,"max_tokens":{output_tokens},"messages":{messages}}}'
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: soak\r\ncontent-type: application/json"
    return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


class Worker:
    """A mock in a process of its own, which comes back on the same port."""

    def __init__(self, profile: Path) -> None:
        # Bound but not listening, this keeps the port ours while the worker is dead.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = int(self.reservation.getsockname()[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.words: list[Word] = [WARMLANE, "mock", "--workers", 1, "--port", self.port]
        self.words += ["--profile", profile, "--shutdown-timeout-secs", 60]
        self.outages: list[Outage] = []
        self.start()

    def start(self, *flags: Word) -> None:
        self.process = spawn([*self.words, *flags], stdout=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    async def restart(self, *flags: Word) -> None:
        """It drains first, as vLLM does: replies finish, and new requests are aborted."""
        self.process.terminate()
        while self.process.poll() is None:
            await asyncio.sleep(0.1)
        self.start(*flags)

    async def suffer(self, fault: str) -> None:
        self.outages.append(Outage(fault, time.monotonic()))
        if "hang" in fault:
            self.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(FAULT_SECONDS)
            self.process.send_signal(signal.SIGCONT if fault == "hang" else signal.SIGKILL)
        if "kill" in fault:
            self.kill()
            await asyncio.sleep(3)
            self.start()
        elif fault == "abort":
            # One long reply keeps the drain going.
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(request("long", 2 * FAULT_SECONDS))
            await reader.readline()
            await self.restart()
            writer.close()
        elif fault in ("fail fast", "slow"):
            await self.restart(*(["--speed", "0.1"] if fault == "slow" else ["--api-key", "other"]))
            await asyncio.sleep(FAULT_SECONDS)
            await self.restart()
        self.outages[-1].ended = time.monotonic()

    def fault_since(self, moment: float) -> str | None:
        return next((outage.fault for outage in self.outages if outage.ended >= moment), None)


@dataclass
class Soak:
    port: int
    metrics_url: str
    router_pid: int
    workers: list[Worker]
    numbers: Iterator[int]
    filler: str
    outcomes: Counter[str] = field(default_factory=Counter)
    # The fault of the moment, and by each: its turns, and the requests sent during them.
    fault: str = ""
    faults: Counter[str] = field(default_factory=Counter)
    sent: Counter[str] = field(default_factory=Counter)
    # Requests ended, and the router's resident megabytes at that moment.
    memory: list[tuple[int, float]] = field(default_factory=list)
    most_in_flight: float = 0
    # By the fault of the moment: the most requests held, and megabytes of bodies in memory.
    most_held: Counter[str] = field(default_factory=Counter)
    most_buffered: Counter[str] = field(default_factory=Counter)

    def metric(self, names: str) -> float:
        return metric(self.metrics_url, names)

    async def exchange(self, connection: Connection, number: int) -> str:
        reader, writer = connection
        sent = time.monotonic()
        self.sent[self.fault] += 1
        writer.write(request(f"{number} {self.filler}", OUTPUT_TOKENS))
        head = await reader.readuntil(b"\r\n\r\n")
        is_ok = head.startswith(b"HTTP/1.1 200")
        body = await reader.readuntil(b"\r\n0\r\n\r\n") if is_ok else b""
        named = re.search(rb"x-warmlane-worker: (\d+)", head + body)
        fault = self.workers[int(named[1])].fault_since(sent) if named else None
        if not is_ok:
            return f"lost to {fault}" if fault == "fail fast" else f"WRONG: status {head[9:12]!r}"
        tokens = body.count(b'" tok"')
        if tokens == OUTPUT_TOKENS and b"[DONE]" in body and b'"error"' not in body:
            is_late = fault == "slow" and time.monotonic() - sent > SLOW_SECONDS
            return "lost to slow" if is_late else "completed"
        if tokens and b'"error"' in body and fault and ("kill" in fault or "hang" in fault):
            return f"lost to {fault}"
        return f"WRONG: {tokens} tokens from a sound worker, or no error event"

    async def client(self, draw: random.Random) -> None:
        await asyncio.sleep(draw.uniform(0, 4))
        connection = None
        for number in self.numbers:
            leaves = draw.random() < LEAVING_SHARE
            try:
                connection = connection or await asyncio.open_connection("127.0.0.1", self.port)
                patience = draw.uniform(0, 2) if leaves else 10 * TIMEOUT_SECONDS
                outcome = await asyncio.wait_for(self.exchange(connection, number), patience)
            except TimeoutError:
                outcome = "the client left" if leaves else "WRONG: no end"
            except (OSError, asyncio.IncompleteReadError) as error:
                outcome = f"WRONG: {type(error).__name__}"
            self.outcomes[outcome] += 1
            if connection and outcome != "completed":
                connection[1].close()
                connection = None
        if connection:
            connection[1].close()

    async def make_trouble(self) -> None:
        for fault, worker in zip(itertools.cycle(FAULTS), itertools.cycle(self.workers)):
            await asyncio.sleep(10)
            self.fault = fault
            self.faults[fault] += 1
            await worker.suffer(fault)
            self.fault = ""

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.memory.append((self.outcomes.total(), megabytes(self.router_pid, "VmRSS")))
            in_flight = await asyncio.to_thread(self.metric, "in_flight_requests")
            self.most_in_flight = max(self.most_in_flight, in_flight)
            held = await asyncio.to_thread(self.metric, "held_requests")
            buffered = await asyncio.to_thread(self.metric, "buffered_bytes")
            self.most_held |= Counter({self.fault: int(held)})
            self.most_buffered |= Counter({self.fault: round(buffered / 1e6)})

    async def run(self, streams: int, seconds: float) -> None:
        beside = [asyncio.create_task(job) for job in (self.make_trouble(), self.watch())]
        clients = asyncio.gather(*(self.client(random.Random(seed)) for seed in range(streams)))
        await asyncio.wait_for(clients, seconds)
        for task in beside:
            if not task.cancel():
                task.result()

    def memory_between(self, first: float, last: float) -> float:
        return max((size for ended, size in self.memory if first <= ended <= last), default=0)


def judge(soak: Soak, streams: int, requests: int) -> None:
    def cost(fault: str) -> list[str]:
        lost = soak.outcomes[f"lost to {fault}"]
        shares = [f"{lost / max(1, among):.2%}" for among in (soak.sent[fault], requests)]
        peaks = [str(most[fault]) for most in (soak.most_held, soak.most_buffered)]
        return [fault or "none", str(soak.faults[fault]), str(lost), *shares, *peaks]

    names = ["Fault", "Times", "Requests lost", "Of those meanwhile", "Of all"]
    print_table([*names, "Most held", "Most MB of bodies"], map(cost, [*FAULTS, ""]))
    for outcome, count in soak.outcomes.most_common():
        print(f"{count:9,} {outcome}")
    print(f"{soak.metric('retries_total'):9,.0f} retries")
    sixths = [soak.memory_between(n * requests / 6, (n + 1) * requests / 6) for n in range(6)]
    print("most resident MB in each sixth of the requests:", *(f"{size:.0f}" for size in sixths))

    deadline = time.monotonic() + 10
    while soak.metric(COUNTS) and time.monotonic() < deadline:
        time.sleep(0.1)
    peak = megabytes(soak.router_pid, "VmHWM")
    expect(soak.outcomes.total() == requests, "every request ended within --seconds")
    expect(soak.most_in_flight >= 0.95 * streams, f"{soak.most_in_flight:.0f} were open at once")
    wrong = [outcome for outcome in soak.outcomes if outcome.startswith("WRONG")]
    expect(not wrong, "no request failed but on a failing worker")
    expect(soak.metric(COUNTS) == 0, "every count ended at zero")
    expect(peak < MEMORY_LIMIT_MB, f"memory peaked at {peak:.0f} MB")
    expect(sixths[5] <= 1.1 * max(sixths[:4]), "memory grew by under a tenth in the last third")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000, help="clients, each with one request")
    # Growth is judged against the first two thirds, so they must see each fault with full tables.
    parser.add_argument("--requests", type=int, default=400_000, help="each with its own prompt")
    parser.add_argument("--prompt-bytes", type=int, default=32_768)
    parser.add_argument("--seconds", type=float, default=1200, help="fail if it takes longer")
    parser.add_argument("--policy", default="leastdelay")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with contextlib.ExitStack() as stack:
        profile = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "soak.toml"
        profile.write_text(PROFILE)
        workers = []
        for _ in range(WORKERS):
            workers.append(Worker(profile))
            stack.callback(workers[-1].kill)
            wait_for(f"{workers[-1].url}/health")
        port, admin_port = free_port(), free_port()
        words: list[Word] = [WARMLANE, "serve", "--port", port, "--prometheus-port", admin_port]
        words += ["--worker-urls", *(worker.url for worker in workers), "--log-level", "error"]
        words += ["--first-token-timeout-secs", TIMEOUT_SECONDS]
        words += ["--idle-timeout-secs", TIMEOUT_SECONDS]
        words += ["--policy", options.policy]
        router = stack.enter_context(running(words))
        wait_for(f"http://127.0.0.1:{port}/readiness")

        metrics_url = f"http://127.0.0.1:{admin_port}/metrics"
        filler = "word " * (options.prompt_bytes // 5)
        soak = Soak(port, metrics_url, router.pid, workers, iter(range(options.requests)), filler)
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            asyncio.run(soak.run(options.streams, options.seconds))
        print(f"{soak.outcomes.total():,} requests in {time.monotonic() - started:.0f} s")
        judge(soak, options.streams, options.requests)


if __name__ == "__main__":
    main()
