#!/usr/bin/env python3
"""What a request costs in warmlane, nginx, vllm-router and smg, side by side on loopback.

It needs Linux, nginx and a release build. The first run installs the two routers from PyPI.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, WARMLANE, Word, free_port, megabytes, print_table, running, wait_for
from peers import PEERS, peer_router

DRIVER = ROOT / "target/proxy_load"
# With the connections that each runs on.
SCENARIOS = {"chat": 1, "long-chat": 1, "token-ids": 1, "stream": 16}
FULL_LOAD_CONNECTIONS = 32
ROUND_MS = 1500
OURS = ("warmlane", "warmlane+log")
NGINX = """
daemon off; worker_processes 2; pid nginx.pid; error_log stderr warn; events {{}}
http {{
  access_log off; client_max_body_size 64m; client_body_buffer_size 1m; keepalive_requests 10000000;
  upstream workers {{ {servers} keepalive 64; keepalive_requests 10000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://workers; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
    }}
  }}
}}
"""


class Server(NamedTuple):
    port: int
    pids: list[int]

    def cpu_seconds(self) -> float:
        # A process's own clock, unlike the ticks in /proc, counts every nanosecond.
        return sum(time.clock_gettime((~pid << 3) | 2) for pid in self.pids)

    def load(self, scenario: str, connections: int, seed: int) -> dict[str, float] | None:
        words: list[Word] = [DRIVER, "load", self.port, scenario, connections, ROUND_MS, seed]
        before = self.cpu_seconds()
        done = subprocess.run(list(map(str, words)), capture_output=True, check=False, timeout=60)
        if done.returncode:
            return None
        found: dict[str, float] = json.loads(done.stdout)
        found["cpu_us"] = (self.cpu_seconds() - before) * 1e6 / found["requests"]
        found["rate"] = found["requests"] / found["seconds"]
        return found


@contextlib.contextmanager
def proxy(name: str, workers: list[int], peers: Path) -> Iterator[Server]:
    port, urls = free_port(), [f"http://127.0.0.1:{worker}" for worker in workers]
    with contextlib.ExitStack() as stack:
        words: list[Word]
        if name == "nginx":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            servers = " ".join(f"server 127.0.0.1:{worker};" for worker in workers)
            (folder / "nginx.conf").write_text(NGINX.format(servers=servers, port=port))
            words = ["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
            process = stack.enter_context(running(words))
        elif name in OURS:
            words = [WARMLANE, "serve", "--port", port, "--prometheus-port", 0]
            if name.endswith("log"):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                words += ["--access-log", folder / "access.jsonl"]
            words.append("--worker-urls")
            process = stack.enter_context(running([*words, *urls], stderr=subprocess.DEVNULL))
        else:
            process = stack.enter_context(peer_router(name, peers, port, urls))
        wait_for(f"http://127.0.0.1:{port}/health")
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        yield Server(port, [process.pid, *map(int, children)])


def medians(
    servers: dict[str, Server], scenario: str, connections: int, rounds: int
) -> dict[str, dict[str, float]]:
    """The servers take turns, so that noise hits all alike. One that fails has no figures."""
    taken = defaultdict(list)
    for seed in range(rounds):
        for name, server in servers.items():
            taken[name].append(server.load(scenario, connections, seed))
    whole = {name: [one for one in each if one] for name, each in taken.items() if all(each)}
    return {
        name: {key: statistics.median(one[key] for one in each) for key in each[0]}
        for name, each in whole.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxies", default=",".join([*OURS, "nginx", *PEERS]))
    parser.add_argument("--scenarios", default=",".join(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=ROOT / "target/peers")
    given = parser.parse_args()
    names, workers = given.proxies.split(","), [free_port() for _ in range(4)]
    tables: dict[str, list[list[str]]] = defaultdict(list)

    def add_row(table: str, row: str, values: dict[str, float]) -> None:
        tables[table].append(
            [row, *(f"{values[n]:,.0f}" if n in values else "fails" for n in names)]
        )

    source = ROOT / "scripts/proxy_load/main.rs"
    subprocess.run(["rustc", "-O", "--edition", "2024", source, "-o", DRIVER], check=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running([DRIVER, "workers", *workers]))
        wait_for(f"http://127.0.0.1:{workers[-1]}/health")
        servers = {name: stack.enter_context(proxy(name, workers, given.peers)) for name in names}
        sizes = {n: sum(megabytes(pid, "VmRSS") for pid in s.pids) for n, s in servers.items()}
        add_row("Memory, MB", "idle", sizes)
        for scenario in given.scenarios.split(","):
            direct = {"direct": Server(workers[0], [])}
            found = medians(servers | direct, scenario, SCENARIOS[scenario], given.rounds)
            add_row("CPU per request, µs", scenario, {n: f["cpu_us"] for n, f in found.items()})
            if scenario != "stream":
                added = {n: f["p99_us"] - found["direct"]["p99_us"] for n, f in found.items()}
                add_row("Added latency at p99, µs", scenario, added)
        found = medians(servers, "chat", FULL_LOAD_CONNECTIONS, given.rounds)
        add_row("Highest rate per second", "chat", {n: f["rate"] for n, f in found.items()})
    for title, rows in tables.items():
        print_table([title, *names], rows)


if __name__ == "__main__":
    main()
