#!/usr/bin/env python3
"""Checks that `trace stats` takes time and memory in proportion to a trace's size.

Only ratios from one run are judged, and of processor time, so that a busy machine can run it.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import WARMLANE, expect

FACTOR = 10
# Sorting and processor caches cost a larger trace somewhat more; a quadratic step would give 100.
MOST_TIME_RATIO = 25
MOST_MEMORY_RATIO = 13
BLOCK_TOKENS = 512
OPEN_SESSIONS = 200


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float


def write_trace(path: Path, requests: int) -> None:
    """Interleaved sessions that grow by a few blocks a turn, and have five turns on average."""
    rng = random.Random(0)
    sessions: dict[int, tuple[int, list[int]]] = {}
    next_block = 1
    with path.open("w") as out:
        for chat_id in range(requests):
            slot = rng.randrange(OPEN_SESSIONS)
            parent, ids = sessions.pop(slot, (-1, [0]))
            added = rng.randint(1, 6)
            ids = [*ids, *range(next_block, next_block + added)]
            next_block += added
            row = {
                "chat_id": chat_id,
                "parent_chat_id": parent,
                "timestamp": chat_id / 50,
                "input_length": len(ids) * BLOCK_TOKENS - rng.randrange(BLOCK_TOKENS),
                "output_length": rng.randint(1, 500),
                "hash_ids": ids,
            }
            out.write(json.dumps(row) + "\n")
            if rng.random() < 0.8:
                sessions[slot] = (chat_id, ids[:-1])


def measure(path: Path, requests: int) -> Cost:
    words = [str(WARMLANE), "trace", "stats", str(path), "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["requests"] != requests:
        raise SystemExit(f"the trace of {requests} requests did not load")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="of the larger trace")
    largest = parser.parse_args().requests
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        for requests in (largest // FACTOR, largest):
            write_trace(path, requests)
            cost = min(measure(path, requests) for _ in range(2))
            print(
                f"{requests:>9} requests, {path.stat().st_size / 1e6:4.0f} MB file: "
                f"{cost.cpu_seconds:5.2f} s of CPU, {cost.megabytes:4.0f} MB at most"
            )
            costs.append(cost)
    small, large = costs
    time, memory = large.cpu_seconds / small.cpu_seconds, large.megabytes / small.megabytes
    expect(time < MOST_TIME_RATIO, f"{FACTOR} times the requests take {time:.1f} times the time")
    expect(memory < MOST_MEMORY_RATIO, f"and {memory:.1f} times the memory")


if __name__ == "__main__":
    main()
