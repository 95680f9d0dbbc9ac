"""A comparison and three load tests on real llama.cpp servers."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Word, expect, free_port, read_json, running, wait_for, warmlane

TOOLS, SHARED = Path(os.environ["TOOLS"]), Path(os.environ["SHARED"])
SESSIONS, TURNS, BLOCK_TOKENS = 4, 3, 32


@contextlib.contextmanager
def llama() -> Iterator[str]:
    port = free_port()
    flags = f"--alias smol --host 127.0.0.1 --port {port} -c 4096 -np 2 -t 1 --metrics --offline"
    words: list[Word] = [TOOLS / "llama/bin/llama-server", "-m", TOOLS / "smol.gguf", "--no-ui"]
    with running([*words, *flags.split(), "--cache-ram", 256], stderr=subprocess.DEVNULL):
        wait_for(f"http://127.0.0.1:{port}/health")
        yield f"http://127.0.0.1:{port}"


def write_trace(path: Path) -> None:
    """Conversations that grow by two blocks a turn."""
    with path.open("w") as out:
        for session in range(SESSIONS):
            for turn in range(TURNS):
                number, blocks = session * TURNS + turn, 4 + 2 * turn
                row = {
                    "chat_id": number,
                    "parent_chat_id": number - 1 if turn else -1,
                    "timestamp": number,
                    "time_to_parent_chat": 0.1,
                    "input_length": blocks * BLOCK_TOKENS,
                    "output_length": 4,
                    "hash_ids": [session * 100 + block for block in range(blocks)],
                }
                print(json.dumps(row), file=out)


def compare(urls: list[str], folder: Path) -> None:
    write_trace(folder / "trace.jsonl")
    # One session at a time, so that a slow machine changes no decision.
    flags = "--policy leastwork,round_robin --dispatch-mode thinktime --concurrent-sessions 1"
    paths: list[Word] = ["--trace", folder / "trace.jsonl", "--out", folder / "compare"]
    print(warmlane("compare", *paths, *flags.split(), "--worker-urls", *urls))
    reports = read_json(folder / "compare/thinktime.json")
    ours, blind = reports["leastwork"], reports["round_robin"]
    expect(ours["source"] == "live" and ours["n_ok"] == SESSIONS * TURNS, "every request ran live")
    expect(ours["prompt_drift"]["largest_error_tokens"] == 0, "the engine counted our lengths")
    expect(ours["apc"] > blind["apc"], "leastwork's hit rate beats round robin's")


def bench(url: str, out: Path, flags: str, *paths: str | Path) -> Any:
    print(warmlane("bench", "--url", url, "--out", out, *flags.split(), *paths))
    return read_json(out / "bench.json")["summary"]


def load_tests(url: str, folder: Path) -> None:
    shape = bench(
        url, folder / "shape", "--rate 2 --requests 4 --input-tokens 64 --output-tokens 8"
    )
    totals = shape["total_input_tokens"], shape["total_output_tokens"]
    expect(totals == (4 * 64, 4 * 8), "a fixed shape is exact")

    questions = SHARED / "data/gsm8k/test.jsonl"
    sums = bench(url, folder / "sums", "--requests 3 --output-tokens 32 --dataset", questions)
    expect(sums["accuracy"]["judged"] == 3 and sums["characters"]["min"] > 0, "answers are marked")

    schemas = SHARED / "data/schemas"
    shaped = bench(url, folder / "json", "--requests 3 --output-tokens 160 --schema", schemas)
    validity = shaped["schema_validity"]
    expect(validity["judged"] == 3 and validity["right"] > 0, "the engine obeys the schemas")


def main() -> None:
    with llama() as first, llama() as second, tempfile.TemporaryDirectory() as folder:
        compare([first, second], Path(folder))
        load_tests(first, Path(folder))


if __name__ == "__main__":
    main()
