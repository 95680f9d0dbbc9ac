"""Published closed-loop sweeps of models on GPUs: their points, estimates for them, and replays."""

import csv
import json
import random
import re
import statistics
import subprocess
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness import WARMLANE, Word, read_json, warmlane

Profile = dict[str, Any]

# Checkpoints whose config is that of another.
CONFIGS = {
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama--Meta-Llama-3.1-8B",
    "nvidia/Llama-3.1-8B-Instruct-FP8": "meta-llama--Meta-Llama-3.1-8B",
    "zhipuai/GLM-5": "zai-org--GLM-5",
    "deepseek-ai/DeepSeek-R1": "deepseek-ai--DeepSeek-V3",
}
QUANTIZATIONS = {"fp8": "fp8", "fp4": "nvfp4", "int4": "int4", "bf16": "none", "": "none"}
# The lengths of the InferenceMAX runs, whose recipes keep KV in FP8 for most quantised models.
RECIPE_LENGTHS = {(1024, 1024), (8192, 1024), (1024, 8192)}
# Before 0.14 the GPU waited for the scheduler between steps. Profiles are of later versions.
OLD_VLLM = re.compile(r"v?0\.(\d|1[0-3])\.")
REQUESTS_PER_CLIENT = 4


class Worker(NamedTuple):
    config: str
    gpu: str
    gpus: int
    quantization: str = "none"
    kv_dtype: str = "auto"

    @property
    def model(self) -> str:
        return self.config.split("--")[1]


class Estimate(NamedTuple):
    profile: Profile
    amounts: dict[str, float]


class Point(NamedTuple):
    worker: Worker
    estimate: Estimate
    engine: str
    prompt: int
    output: int
    clients: int
    ttft: float
    tpot: float

    @property
    def e2e(self) -> float:
        return self.ttft + self.tpot * (self.output - 1)


def estimate(runs: Path, worker: Worker, *flags: Word) -> Estimate | None:
    """None if the model doesn't fit."""
    with tempfile.TemporaryDirectory() as scratch:
        profile, amounts = Path(scratch, "profile.toml"), Path(scratch, "amounts.json")
        words = [
            *(WARMLANE, "calibrate", "--out", profile, "--amounts", amounts, *flags),
            *("--model-config", runs / f"sweeps/configs/{worker.config}.json"),
            *("--gpu-model", worker.gpu, "--tensor-parallel-size", worker.gpus),
            *("--quantization", worker.quantization, "--kv-cache-dtype", worker.kv_dtype),
        ]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        if "no room for KV" in done.stderr:
            return None
        if done.returncode:
            raise SystemExit(done.stderr)
        return Estimate(tomllib.loads(profile.read_text()), read_json(amounts))


def worker_of(row: dict[str, str]) -> Worker:
    config = CONFIGS.get(row["model_path"], row["model_path"].replace("/", "--"))
    gpu = row["system"].split("_")[0]
    quantization = "mxfp4" if "gpt-oss" in config else QUANTIZATIONS[row["precision"]]
    is_native = quantization in ("fp8", "nvfp4") or (quantization == "mxfp4" and "b" in gpu)
    is_recipe = (int(row["isl"]), int(row["osl"])) in RECIPE_LENGTHS
    kv_dtype = "fp8" if is_native and is_recipe else "auto"
    return Worker(config, gpu, int(row["tp_size"]), quantization, kv_dtype)


def read_points(runs: Path) -> tuple[list[Point], dict[str, int]]:
    """A point that recurs is its median. Also gives the count of rows left out, by reason."""
    rows: dict[tuple[Worker, str, bool, int, int, int], list[dict[str, str]]] = defaultdict(list)
    left_out: dict[str, int] = defaultdict(int)
    with (runs / "sweeps/results.csv").open() as file:
        for row in csv.DictReader(file):
            if int(row["tp_size"]) > 8 or row["attention_dp_size"] not in ("", "1"):
                left_out["data-parallel attention or several nodes"] += 1
                continue
            shape = int(row["isl"]), int(row["osl"]), int(row["concurrency"] or row["batch_size"])
            waits = row["backend"] == "vllm" and bool(OLD_VLLM.match(row["backend_version"]))
            rows[worker_of(row), row["backend"], waits, *shape].append(row)
    estimates = {worker: estimate(runs, worker) for worker in {key[0] for key in rows}}
    points = []
    for (worker, engine, waits, prompt, output, clients), same in sorted(rows.items()):
        found = estimates[worker]
        keys = ("state_tokens", "checkpoint_tokens")
        state = sum(found.profile.get(key, 0) for key in keys) if found else 0
        if not found or clients * (prompt + output + state) > found.profile["kv_tokens"]:
            left_out["past the KV limit"] += len(same)
            continue
        ttft, tpot = (
            statistics.median(float(row[key]) for row in same) / 1000
            for key in ("ttft_ms", "tpot_ms")
        )
        found = found._replace(amounts=found.amounts | {"waits_for_host": float(waits)})
        points.append(Point(worker, found, engine, prompt, output, clients, ttft, tpot))
    return points, dict(left_out)


def profile_text(profile: Profile) -> str:
    def text(value: Any) -> str:
        return f"{value:.3e}" if isinstance(value, float) else json.dumps(value)

    return "".join(f"{key} = {text(value)}\n" for key, value in profile.items() if value != 0)


def e2e_error(point: Point, profile: Profile) -> float:
    """Of the mean, as a share. Lengths vary by a tenth, so that clients don't stay in step."""
    draw = random.Random(0)
    count = max(point.clients * REQUESTS_PER_CLIENT, 16)
    spreads = [(draw.uniform(-0.1, 0.1), draw.uniform(-0.1, 0.1)) for _ in range(count // 2)]
    rows = [
        f"0,{round(point.prompt * (1 + sign * prompt))},{round(point.output * (1 + sign * out))}\n"
        for prompt, out in spreads
        for sign in (1, -1)
    ]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "trace.csv").write_text("timestamp,input_length,output_length\n" + "".join(rows))
        (scratch / "profile.toml").write_text(profile_text(profile))
        warmlane(
            *("compare", "--trace", scratch / "trace.csv", "--profile", scratch / "profile.toml"),
            *("--workers", 1, "--policy", "round_robin", "--concurrent-sessions", point.clients),
            *("--repeats", 1, "--dispatch-mode", "thinktime", "--skip-figures"),
            *("--out", scratch / "out"),
        )
        report = read_json(scratch / "out/thinktime.json")["round_robin"]
    return float(report["e2e_ms"]["mean"] / 1000 / point.e2e - 1)


def e2e_errors(points: Sequence[Point], profile_of: Callable[[Point], Profile]) -> list[float]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda point: e2e_error(point, profile_of(point)), points))


def mean_percent(errors: Sequence[float]) -> float:
    return 100 * statistics.mean(map(abs, errors))
