"""The simulator beside published live runs with a split of prefill from decode, as Markdown.

The runs are from llm-d's guide to disaggregation and its reports, and from Dynamo's recipes for
Qwen3-32B. Nothing is fitted to them: profiles are estimated from each model's config unless one is
built in, and the link is the default.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import Word, print_table, read_json, warmlane

BLOCK_TOKENS = 256


class Run(NamedTuple):
    name: str
    load: str
    # A model's config, a GPU and more flags for `calibrate`, or a built-in profile alone.
    model: str
    # The number of workers and the GPUs of each.
    prefill: tuple[int, int]
    decode: tuple[int, int]
    policy: str
    # Mean TTFT in seconds, TPOT in milliseconds and E2E in seconds, as published.
    published: tuple[float, float | None, float | None]
    prefill_flags: str = ""


H200, H100 = "openai--gpt-oss-120b h200", "openai--gpt-oss-120b h100"
NONE = (0, 1)
POOL = "--kv-tokens 1630790"
TIER = f"{POOL} --kv-offloading-size 100"
RUNS = [
    Run("A", "random", H200, NONE, (16, 1), "random", (0.53, 25, 6.7)),
    Run("A", "random", H200, (8, 1), (2, 4), "llmd", (1.40, 8, 3.5)),
    Run("B", "random", H200, (8, 1), (2, 4), "llmd", (0.52, None, 2.36)),
    Run("B", "prefixes", H200, (8, 1), (2, 4), "llmd", (7.40, 6.6, 9.10), POOL),
    Run("B, CPU tier", "prefixes", H200, (8, 1), (2, 4), "llmd", (0.49, 7.4, 2.39), TIER),
    Run("C", "random", H100, NONE, (16, 1), "random", (12.35, 18.8, 17.1)),
    Run("C", "random", H100, NONE, (8, 2), "random", (1.32, 116, 30.4)),
    Run("C", "random", H100, (4, 2), (2, 4), "llmd", (3.15, 9.2, 5.5)),
    Run("D", "mooncake", "Qwen--Qwen3-32B gb200", (1, 4), (1, 4), "dynamo", (3.73, 11.4, None)),
    Run("E", "mooncake", "qwen3-32b-4xh100", (1, 4), (1, 4), "dynamo", (1703, 13.6, None)),
]


def arrivals(draw: random.Random, rate: float, start: float, seconds: float) -> Iterator[float]:
    time = start
    while (time := time + draw.expovariate(rate)) < start + seconds:
        yield time


def row(time: float, tokens: int, output: int, ids: list[int]) -> str:
    fields = {"timestamp": 1000 * time, "input_length": tokens, "output_length": output}
    return json.dumps(fields | {"hash_ids": ids, "block_size": BLOCK_TOKENS}) + "\n"


def random_prompts() -> Iterator[str]:
    for number, time in enumerate(arrivals(random.Random(0), 45, 0, 120)):
        yield row(time, 5000, 250, list(range(20 * number, 20 * number + 20)))


def shared_prefixes() -> Iterator[str]:
    draw = random.Random(0)
    for stage in range(8):
        for time in arrivals(draw, 5 * (stage + 1), 120 * stage, 60):
            first = 100 * draw.randrange(1000)
            question = first + 63 + 2 * draw.randrange(5)
            yield row(time, 16_256, 256, [*range(first, first + 62), question, question + 1])


def profile(model: str, gpus: int, flags: str, configs: Path, out: Path) -> Word:
    config, _, gpu = model.partition(" ")
    if not gpu:
        return config
    worker: list[Word] = ["--gpu-model", gpu, "--tensor-parallel-size", gpus, *flags.split()]
    if "Qwen3-32B" in config:
        worker += ["--max-model-len", 131_072]
    warmlane("calibrate", "--model-config", configs / f"{config}.json", *worker, "--out", out)
    return out


def simulated(run: Run, trace: Path, configs: Path, folder: Path) -> list[float]:
    (prefill_workers, prefill_gpus), (decode_workers, decode_gpus) = run.prefill, run.decode
    fleet: list[Word] = ["--workers", prefill_workers + decode_workers]
    fleet += ["--profile", profile(run.model, decode_gpus, "", configs, folder / "decode.toml")]
    if prefill_workers:
        own = profile(run.model, prefill_gpus, run.prefill_flags, configs, folder / "prefill.toml")
        fleet += ["--prefill-workers", prefill_workers, "--prefill-profile", own]
    how = [
        "--repeats",
        "1",
        "--dispatch-mode",
        "tracets",
        "--token-timeout-secs",
        "100000",
        "--skip-figures",
    ]
    warmlane(
        "compare", "--trace", trace, "--policy", run.policy, *fleet, *how, "--out", folder / "out"
    )
    report = read_json(folder / "out/tracets.json")[run.policy]
    ttft, tpot, e2e = (report[key]["mean"] for key in ("ttft_ms", "tpot_ms", "e2e_ms"))
    return [ttft / 1000, tpot, e2e / 1000]


def beside(ours: float, published: float | None) -> str:
    return "" if published is None else f"{published:g} / {ours:.3g} ({ours / published - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="the folder of models' configs")
    parser.add_argument("mooncake", type=Path, help="Mooncake's conversation trace")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        traces = {"mooncake": arguments.mooncake}
        for name, lines in (("random", random_prompts()), ("prefixes", shared_prefixes())):
            traces[name] = Path(scratch, f"{name}.jsonl")
            traces[name].write_text("".join(lines))
        for run in RUNS:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            figures = simulated(run, traces[run.load], arguments.configs, folder)
            sides = [f"{count} × TP{gpus}" for count, gpus in (run.prefill, run.decode) if count]
            errors = map(beside, figures, run.published)
            rows.append([run.name, run.load, " to ".join(sides), *errors])
    print_table(["Run", "Load", "Workers", "TTFT, s", "TPOT, ms", "E2E, s"], rows)


if __name__ == "__main__":
    main()
