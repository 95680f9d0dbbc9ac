"""Replays the arrivals of simulated runs on vLLM's own scheduler, and prints our errors.

The simulator and the mock share one model of vLLM, so neither can check the other. This checks
scheduling and caching, and not the times of steps. It needs vLLM 0.36, but no GPU.
"""

import argparse
import itertools
import json
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sweeps
from harness import ROOT, Word, print_table, warmlane
from sweeps import Profile, estimate, profile_text
from timed_vllm import Layers, Worker


class Model(NamedTuple):
    """Our layout comes from the config. vLLM's comes from `layers`, with full attention first."""

    config: str
    layers: list[Layers]
    kv_tokens: int = 600_000


MODELS = {
    "qwen3-30b": Model("Qwen--Qwen3-30B-A3B", [Layers("full", 48, 2048)]),
    "gpt-oss-120b": Model(
        "openai--gpt-oss-120b", [Layers("full", 18, 2048), Layers("window", 18, 2048, 128)]
    ),
    "gemma-4-26b": Model(
        "google--gemma-4-26B-A4B",
        [Layers("full", 5, 4096), Layers("window", 25, 8192, 1024)],
        1_000_000,
    ),
    "qwen3.5-27b": Model(
        "Qwen--Qwen3.5-27B", [Layers("full", 16, 4096), Layers("state", 48, 3_207_168)]
    ),
    "nemotron-3-nano": Model(
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        [Layers("full", 6, 1024), Layers("state", 23, 2_134_016)],
    ),
}


class Load(NamedTuple):
    """The same agents press harder on a smaller pool."""

    name: str
    pool_share: float
    long_prefill_token_threshold: int = 0


LOADS = [
    Load("Light", 1),
    Load("Edge", 0.6),
    Load("Overload", 0.35),
    Load("Edge, with a chunk limit", 0.6, 2048),
]
AGENTS = 10
# The tests keep the first minutes of these.
RECORDED_LOADS = {"": Load("", 0.5), "-chunked": Load("", 0.5, 2048)}
RECORDED_SHAPING = ("--window-end-secs", 240, "--max-output-tokens", 300)


class Outcome(NamedTuple):
    cached_tokens: int
    ttft_s: float
    e2e_s: float


class Replayed(NamedTuple):
    arrival_s: float
    row: dict[str, Any]
    ours: Outcome
    vllms: Outcome


def profile_of(runs: Path, model: Model, load: Load) -> Profile:
    sizes = ("--kv-tokens", round(model.kv_tokens * load.pool_share), "--max-model-len", 131_072)
    quantization = "mxfp4" if "gpt-oss" in model.config else "none"
    found = estimate(runs, sweeps.Worker(model.config, "h100", 1, quantization), *sizes)
    assert found, "a pool of a given size always fits"
    return found.profile | {
        "page_tokens": max(found.profile["page_tokens"], 64),
        "long_prefill_token_threshold": load.long_prefill_token_threshold,
    }


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def simulate(
    profile: Profile, seed: int, shaping: Sequence[Word]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each request's row in the trace and its record, in order of arrival at one worker."""
    with tempfile.TemporaryDirectory() as name:
        agents, trace, toml, out = (Path(name, file) for file in ("a.jsonl", "t.jsonl", "p", "out"))
        toml.write_text(profile_text(profile))
        warmlane(
            *("trace", "synth", "--kind", "agents", "--sessions", AGENTS),
            *("--seed", seed, "--out", agents),
        )
        warmlane(
            *("trace", "convert", agents, "--out", trace, "--assume-appends", *shaping),
            *("--start-spread-secs", 60, "--shared-prefix-tokens", 8192),
        )
        warmlane(
            *("compare", "--trace", trace, "--profile", toml, "--workers", 1, "--repeats", 1),
            *("--policy", "round_robin", "--dispatch-mode", "thinktime", "--skip-figures"),
            *("--out", out),
        )
        rows = {row["chat_id"]: row for row in read_lines(trace)}
        records = read_lines(out / "runs/thinktime/round_robin/0/requests.jsonl")
    return [(rows[one["chat_id"]], one) for one in sorted(records, key=lambda one: one["sent_s"])]


def replay(
    profile: Profile, model: Model, seed: int, shaping: Sequence[Word] = ()
) -> tuple[list[Replayed], int]:
    """Sends each request at its simulated time. Also gives the pool that vLLM publishes."""
    worker = Worker(profile, model.layers)
    requests = simulate(profile, seed, shaping)
    replies = []
    for row, record in requests:
        worker.advance(record["sent_s"])
        prompt = np.array(row["hash_ids"], np.int32).repeat(row["block_size"])
        prompt = prompt[: row["input_length"]]
        replies.append(worker.submit(record["sent_s"], prompt, row["output_length"]))
    worker.advance(math.inf)
    replayed = []
    for (row, record), reply in zip(requests, replies, strict=True):
        sent = record["sent_s"]
        ours = Outcome(
            record["cached_tokens"], record["first_token_s"] - sent, record["end_s"] - sent
        )
        vllms = Outcome(reply.cached_tokens, reply.first_token_s - sent, reply.end_s - sent)
        replayed.append(Replayed(sent, row, ours, vllms))
    return replayed, worker.config.cache_config.kv_cache_size_tokens


def cells(replayed: Sequence[Replayed]) -> Iterator[str]:
    tokens = sum(one.row["input_length"] for one in replayed)
    sides = [one.vllms for one in replayed], [one.ours for one in replayed]
    yield str(len(replayed))
    same = statistics.fmean(one.ours.cached_tokens == one.vllms.cached_tokens for one in replayed)
    yield f"{same:.0%}"
    yield ", ".join(f"{sum(one.cached_tokens for one in side) / tokens:.3f}" for side in sides)
    for key in ("ttft_s", "e2e_s"):
        vllms, ours = (statistics.fmean(getattr(one, key) for one in side) for side in sides)
        yield f"{vllms:.2f}, {ours / vllms - 1:+z.1%}".replace("-", "−")


def runs_of(ids: Sequence[int]) -> list[list[int]]:
    """Each run of consecutive ids, as its first and its length."""
    groups = itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])
    return [[run[0][1], len(run)] for run in (list(group) for _, group in groups)]


def record(runs: Path, name: str, seed: int) -> None:
    model = MODELS[name]
    for suffix, load in RECORDED_LOADS.items():
        profile = profile_of(runs, model, load)
        replayed, published = replay(profile, model, seed, RECORDED_SHAPING)
        lines: list[object] = [{"profile": profile_text(profile), "published": published}]
        for arrival, row, _, (cached, ttft, e2e) in replayed:
            request = [arrival, runs_of(row["hash_ids"]), row["input_length"], row["output_length"]]
            lines.append([*request, cached, round(ttft, 4), round(e2e, 4)])
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (ROOT / f"tests/vllm_scheduler/{name}{suffix}.jsonl").write_text(text)
        print(name + suffix, *cells(replayed), sep=" | ")


def rows(runs: Path, names: Sequence[str], seed: int) -> Iterator[list[str]]:
    for name, load in itertools.product(names, LOADS):
        replayed, _ = replay(profile_of(runs, MODELS[name], load), MODELS[name], seed)
        yield [name, load.name, *cells(replayed)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder of published GPU runs, for its configs")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0, help="draws the agents")
    parser.add_argument("--record", action="store_true", help="write tests/vllm_scheduler instead")
    flags = parser.parse_args()
    if flags.record:
        for name in flags.models:
            record(flags.runs, name, flags.seed)
        return
    names = ["Model", "Load", "Requests", "Same hit", "Hit rate", "Mean TTFT", "Mean E2E"]
    print_table(names, rows(flags.runs, flags.models, flags.seed))


if __name__ == "__main__":
    main()
