#!/usr/bin/env python3
"""The processor time and memory of whole `warmlane compare` commands."""

import argparse
import tempfile
from pathlib import Path

from harness import Word, cost_of, print_table
from trace_scaling import write_trace

POLICIES = ["leastdelay", "leastwork"]
ONE_RUN = ["--dispatch-mode", "tracets", "--repeats", "1"]
# At this rate the growing sessions of `write_trace` keep a worker about half busy.
REQUESTS_PER_WORKER_SECOND = 0.4


def row(name: str, tries: int, *flags: Word) -> list[str]:
    """The least of a few tries, since noise only adds."""
    costs = []
    for _ in range(tries):
        with tempfile.TemporaryDirectory() as out:
            costs.append(cost_of("compare", "--out", out, *flags))
    cost = min(costs)
    return [name, f"{cost.cpu_seconds:.2f}", f"{cost.seconds:.2f}", f"{cost.megabytes:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--requests", type=int, default=1_000_000, help="of the largest run")
    parser.add_argument("--workers", type=int, default=1000, help="of the large runs")
    given = parser.parse_args()
    rows = [row("The default comparison", 3)]
    for policy in POLICIES:
        flags: list[Word] = ["--trace", given.trace, "--policy", policy, *ONE_RUN]
        rows.append(row(f"{given.trace.name}, {policy}", 5, *flags))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        for requests in (given.requests // 10, given.requests):
            rate = REQUESTS_PER_WORKER_SECOND * given.workers
            write_trace(path, requests, rate, open_sessions=5 * given.workers)
            for policy in POLICIES:
                flags = ["--trace", path, "--workers", given.workers, "--policy", policy, *ONE_RUN]
                rows.append(row(f"{requests:,} on {given.workers:,} workers, {policy}", 1, *flags))
    print_table(["Run", "CPU, s", "Elapsed, s", "Peak MB"], rows)


if __name__ == "__main__":
    main()
