#!/usr/bin/env python3
"""The replayer's processor time a request, and its send lag with a thousand streams open."""

import json
import math
import tempfile
from pathlib import Path

from harness import Cost, cost_of, mocks, print_table

# Mooncake's mean prompt.
INPUT_TOKENS, BLOCK_TOKENS = 12_035, 512
RATE, SECONDS = 100, 30
STEP_SECONDS = 0.05
# Prefill is free and the pool is endless, so that every stream lasts as long as its steps.
PROFILE = f"""
kv_tokens = 100000000
max_model_len = 200000
step_tokens = 4000000
max_sequences = 4096
front = 0
front_per_token = 0
step = {STEP_SECONDS}
decode_per_request = 0
decode_per_context_token = 0
prefill_per_token = 0
prefill_per_token_squared = 0
"""


def replay(folder: Path, url: str, output_tokens: int) -> tuple[Cost, list[dict[str, float]]]:
    trace, out = folder / "trace.jsonl", folder / f"out-{output_tokens}"
    blocks = math.ceil(INPUT_TOKENS / BLOCK_TOKENS)
    with trace.open("w") as rows:
        for number in range(RATE * SECONDS):
            ids = list(range(number * blocks, (number + 1) * blocks))
            row = {"chat_id": number, "timestamp": number / RATE, "hash_ids": ids}
            lengths = {"input_length": INPUT_TOKENS, "output_length": output_tokens}
            print(json.dumps(row | lengths), file=rows)
    cost = cost_of("replay", "--url", url, "--trace", trace, "--out", out)
    lines = (out / "requests.jsonl").read_text().splitlines()
    return cost, [json.loads(line) for line in lines]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        profile = Path(name) / "profile.toml"
        profile.write_text(PROFILE)
        for output_tokens in (1, round(1000 / RATE / STEP_SECONDS)):
            # On a small machine the worker would otherwise take the cores from the replayer.
            with mocks(1, "--profile", profile, niceness=19) as [url]:
                cost, records = replay(Path(name), url, output_tokens)
            middle = SECONDS / 2
            streams = sum(record["sent_s"] <= middle < record["end_s"] for record in records)
            lags = sorted(1000 * (record["sent_s"] - record["due_s"]) for record in records)
            figures = [1000 * cost.cpu_seconds / len(records), lags[len(lags) * 99 // 100]]
            shown = [f"{figure:.2f}" for figure in figures]
            rows.append([str(output_tokens), f"{streams:,}", *shown, f"{cost.megabytes:.0f}"])
    names = ["Output tokens", "Streams open", "CPU per request, ms", "Send lag p99, ms", "Peak MB"]
    print_table(names, rows)


if __name__ == "__main__":
    main()
