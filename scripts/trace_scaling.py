#!/usr/bin/env python3
"""Checks that `trace stats` takes time and memory in proportion to a trace's size.

Only ratios from one run are judged, and of processor time, so that a busy machine can run it.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from harness import cost_of, expect

FACTOR = 10
# Sorting and processor caches cost a larger trace somewhat more; a quadratic step would give 100.
MOST_TIME_RATIO = 25
MOST_MEMORY_RATIO = 13
BLOCK_TOKENS = 512


def write_trace(path: Path, requests: int, rate: float = 50, open_sessions: int = 200) -> None:
    """Interleaved sessions that grow by a few blocks a turn, and have five turns on average."""
    rng = random.Random(0)
    sessions: dict[int, tuple[int, list[int]]] = {}
    next_block = 1
    with path.open("w") as out:
        for chat_id in range(requests):
            slot = rng.randrange(open_sessions)
            parent, ids = sessions.pop(slot, (-1, [0]))
            added = rng.randint(1, 6)
            ids = [*ids, *range(next_block, next_block + added)]
            next_block += added
            row = {
                "chat_id": chat_id,
                "parent_chat_id": parent,
                "timestamp": chat_id / rate,
                "input_length": len(ids) * BLOCK_TOKENS - rng.randrange(BLOCK_TOKENS),
                "output_length": rng.randint(1, 500),
                "hash_ids": ids,
            }
            out.write(json.dumps(row) + "\n")
            if rng.random() < 0.8:
                sessions[slot] = (chat_id, ids[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000, help="of the larger trace")
    largest = parser.parse_args().requests
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        for requests in (largest // FACTOR, largest):
            write_trace(path, requests)
            cost = min(cost_of("trace", "stats", path) for _ in range(2))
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
