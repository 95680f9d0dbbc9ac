"""Refits the estimate's efficiencies and the built-in profiles to published measurements.

Run it after changing what `calibrate --model-config` counts, and build again afterwards.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from efficiency import Coefficients, Idle, fit, fit_all, held_out, idle_workers, profile_of
from harness import ROOT
from sweeps import Point, Profile, Worker, e2e_errors, mean_percent, profile_text, read_points

SWEEPS = "the sweeps in github.com/ai-dynamo/aiconfigurator at 095f58a5 (Apache-2.0)"
IDLE = "NVIDIA's timings of an idle worker in github.com/ai-dynamo/dynamo at d9e92375 (Apache-2.0)"
HOST_WAITS = {"step": 1e-3, "decode_per_request": 2e-5}
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


class Entry(NamedTuple):
    name: str
    what: str
    worker: Worker
    engine: str = "vllm"
    # What was published of its size. The rest is estimated.
    sizes: tuple[tuple[str, int], ...] = ()


QWEN, GPT_OSS = "Qwen--Qwen3-32B", "openai--gpt-oss-120b"
MINIMAX, DEEPSEEK = "MiniMaxAI--MiniMax-M2.5", "deepseek-ai--DeepSeek-V3"
WITH_YARN = (("max_model_len", 131_072),)
CATALOGUE = [
    Entry(
        "qwen3-32b-2xh100",
        "Qwen3-32B in bf16",
        Worker(QWEN, "h100", 2),
        sizes=(("kv_tokens", 301_808), *WITH_YARN),
    ),
    Entry("qwen3-32b-4xh100", "Qwen3-32B in bf16", Worker(QWEN, "h100", 4), sizes=WITH_YARN),
    Entry("qwen3-32b-8xh100", "Qwen3-32B in bf16", Worker(QWEN, "h100", 8), sizes=WITH_YARN),
    Entry("gpt-oss-120b-2xh200", "gpt-oss-120b", Worker(GPT_OSS, "h200", 2, "mxfp4")),
    Entry("gpt-oss-120b-1xb200", "gpt-oss-120b", Worker(GPT_OSS, "b200", 1, "mxfp4", "fp8")),
    Entry("minimax-m2.5-4xh200", "MiniMax-M2.5 in FP8", Worker(MINIMAX, "h200", 4, "fp8", "fp8")),
    Entry("minimax-m2.5-2xb200", "MiniMax-M2.5 in FP8", Worker(MINIMAX, "b200", 2, "fp8", "fp8")),
    Entry(
        "kimi-k2.5-8xh200", "Kimi-K2.5 in INT4", Worker("moonshotai--Kimi-K2.5", "h200", 8, "int4")
    ),
    Entry(
        "deepseek-r1-8xh200",
        "DeepSeek-R1 in FP8",
        Worker(DEEPSEEK, "h200", 8, "fp8", "fp8"),
        "sglang",
    ),
    Entry(
        "deepseek-r1-8xb200",
        "DeepSeek-R1 in FP8",
        Worker(DEEPSEEK, "b200", 8, "fp8", "fp8"),
        "sglang",
    ),
    Entry(
        "qwen3.5-397b-8xh200",
        "Qwen3.5-397B-A17B in FP8",
        Worker("Qwen--Qwen3.5-397B-A17B", "h200", 8, "fp8", "fp8"),
        "sglang",
    ),
    Entry(
        "glm-5-8xb200", "GLM-5 in FP8", Worker("zai-org--GLM-5", "b200", 8, "fp8", "fp8"), "sglang"
    ),
]


def efficiency_text(coefficients: Coefficients, error: float) -> str:
    lines = [
        "# Written by scripts/fit_profiles.py, from",
        f"# {SWEEPS},",
        f"# {IDLE},",
        "# and the agentic-kvc study's timings of an H20.",
        f"error = {error:.1f}",
    ]
    for key, weights in coefficients.items():
        lines.append(f"\n[times.{key}]")
        lines += [f"{name} = {unit:.3e}" for name, unit in weights.items()]
    return "\n".join(lines) + "\n"


def catalogue_text(
    entry: Entry, points: Sequence[Point], idles: Sequence[Idle], general: Coefficients
) -> str:
    """The general fit, bent to one worker's own measurements."""
    own = [p for p in points if (p.worker, p.engine) == (entry.worker, entry.engine)]
    idles = [idle for idle in idles if idle.worker == entry.worker]

    # Only beside a later version's timings can an older vLLM's waits be told from the GPU's time.
    waits = {key: general[key] | {"waits_for_host": guess} for key, guess in HOST_WAITS.items()}

    def fitted(some: Sequence[Point]) -> Coefficients:
        return fit(some, idles, general | waits if idles else general, 0.1)

    def without(point: Point) -> Profile:
        return profile_of(fitted([other for other in own if other is not point]), point.estimate)

    errors = e2e_errors(own, without)
    worker, longest = entry.worker, max(point.prompt for point in own)
    kv = " with FP8 KV" if worker.kv_dtype == "fp8" else ""
    fitted_to = (
        f"an idle worker's timings and {len(own)} published loads"
        if idles
        else f"{len(own)} published loads, with prompts of up to {longest} tokens"
    )
    pool = "" if "kv_tokens" in dict(entry.sizes) else ". The KV pool is estimated"
    description = (
        f"{entry.what}{kv} on {worker.gpus} x {worker.gpu.upper()} under {ENGINES[entry.engine]}. "
        f"Fitted to {fitted_to}; mean E2E is {mean_percent(errors):.0f}% off on a held-out load"
        f"{pool}"
    )
    of_today = own[0].estimate._replace(amounts=own[0].estimate.amounts | {"waits_for_host": 0})
    profile = profile_of(fitted(own), of_today) | dict(entry.sizes)
    del profile["estimate_error"]
    if not idles:
        profile["longest_measured_prompt"] = longest
    sources = f"{SWEEPS}\n# and {IDLE}" if idles else SWEEPS
    heading = f"# Written by scripts/fit_profiles.py, from\n# {sources}.\n# Times are in seconds.\n"
    print(f"{entry.name}: {description}")
    return heading + profile_text(profile | {"description": description})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder of published GPU runs")
    runs = parser.parse_args().runs
    (points, _), idles = read_points(runs), idle_workers(runs)
    general, unseen = fit_all(points, idles), held_out(points, idles)
    errors = e2e_errors(points, lambda p: profile_of(unseen[p.worker.model], p.estimate))
    print(f"{len(points)} points: {mean_percent(errors):.1f}% off on models left out of the fit")
    efficiency = ROOT / "src/calibrate/estimate/efficiency.toml"
    efficiency.write_text(efficiency_text(general, mean_percent(errors)))
    for entry in CATALOGUE:
        text = catalogue_text(entry, points, idles, general)
        (ROOT / f"profiles/{entry.name}.toml").write_text(text)


if __name__ == "__main__":
    main()
