"""Each scaling rule beside a fixed fleet, on coding agents whose rate surges, as Markdown."""

import json
import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import print_table, read_json, warmlane

BLOCK_TOKENS = 512
LONGEST_PROMPT = 110_000
# Every agent has the same 18,000 tokens of tools.
SHARED_BLOCKS = range(100, 135)
FLAGS = "--profile qwen3-32b-2xh100 --policy leastdelay --dispatch-mode thinktime --repeats 1"
SCALED = "--autoscale 2..10 --worker-startup-secs 120"
FLEETS = {
    "Fixed at 10": "--workers 10",
    "On `warmlane_workers_wanted`": SCALED,
    "On the engines' KV usage": f"{SCALED} --autoscale-on kv",
    "On the engines' queues": f"{SCALED} --autoscale-on queue",
}


class Turn(NamedTuple):
    timestamp: float
    think: float | None
    prompt: int
    reply: int
    blocks: list[int]


def agent(source: random.Random, start: float) -> Iterator[Turn]:
    """It mostly pauses for a tool, and now and then for minutes, for its person."""

    def around(median: float, spread: float) -> float:
        return source.lognormvariate(math.log(median), spread)

    def tokens(median: float, spread: float, most: int) -> int:
        return max(2, min(most, int(around(median, spread))))

    timestamp = start
    think = None
    prompt = 19_000 + tokens(4000, 0.8, 40_000)
    blocks = list(SHARED_BLOCKS)
    while prompt < LONGEST_PROMPT:
        while len(blocks) < prompt // BLOCK_TOKENS:
            blocks.append(2**40 + source.getrandbits(48))
        reply = tokens(200, 1, 4000)
        yield Turn(timestamp, think, prompt, reply, list(blocks))
        if source.random() > 0.95:
            return
        think = around(90, 0.8) if source.random() < 0.12 else around(1, 1)
        timestamp += think + 5
        prompt += reply + tokens(900, 1.2, 20_000)


def arrivals(seed: int, rate: float, start: float, end: float) -> list[list[Turn]]:
    source = random.Random(seed)
    times = [start]
    while times[-1] < end:
        times.append(times[-1] + source.expovariate(rate))
    return [list(agent(source, time)) for time in times[1:-1]]


def write_trace(path: Path) -> None:
    sessions = arrivals(1, 0.05, 0, 3600) + arrivals(2, 0.15, 900, 1800)
    turns = [(number, turn) for number, session in enumerate(sessions) for turn in session]
    with path.open("w") as out:
        for chat, (session, turn) in enumerate(turns):
            partial_block = [10**9 + chat] if turn.prompt % BLOCK_TOKENS else []
            row = {
                "chat_id": chat,
                "parent_chat_id": -1 if turn.think is None else chat - 1,
                "session_id": f"s{session}",
                "timestamp": round(turn.timestamp, 3),
                "time_to_parent_chat": turn.think and round(turn.think, 3),
                "input_length": turn.prompt,
                "output_length": turn.reply,
                "block_size": BLOCK_TOKENS,
                "hash_ids": turn.blocks + partial_block,
            }
            print(json.dumps(row), file=out)


class Outcome(NamedTuple):
    e2e_seconds: float
    ttft_p99_seconds: float
    worker_hours: float

    def cells(self, fixed: "Outcome") -> list[str]:
        return [
            f"{self.e2e_seconds:.1f}",
            f"{self.e2e_seconds / fixed.e2e_seconds:.2f}",
            f"{self.ttft_p99_seconds:.1f}",
            f"{self.worker_hours:.1f}",
            f"{self.worker_hours / fixed.worker_hours:.2f}",
        ]


def simulate(trace: Path, fleet: str) -> Outcome:
    with tempfile.TemporaryDirectory() as out:
        flags = f"{FLAGS} {fleet} --skip-figures".split()
        warmlane("compare", "--trace", trace, *flags, "--out", out)
        report = read_json(Path(out, "thinktime.json"))["leastdelay"]
    return Outcome(
        report["e2e_ms"]["mean"] / 1000,
        report["ttft_ms"]["p99"] / 1000,
        report["worker_seconds"] / 3600,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "surge.jsonl")
        write_trace(trace)
        outcomes = {name: simulate(trace, fleet) for name, fleet in FLEETS.items()}
    fixed = next(iter(outcomes.values()))
    names = ["Fleet", "Mean E2E, s", "Ratio", "TTFT p99, s", "Worker time, h", "Ratio"]
    print_table(names, ([name, *outcome.cells(fixed)] for name, outcome in outcomes.items()))


if __name__ == "__main__":
    main()
