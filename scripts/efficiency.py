"""Fits the seconds that each unit of a model's work takes, to sweeps and to idle workers' timings.

The fit needs thousands of evaluations, so it uses the engine model's steady state in closed form.
Errors are always measured with the simulator itself.
"""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares  # type: ignore[import-untyped]

from sweeps import Estimate, Point, Profile, Worker, estimate

Coefficients = dict[str, dict[str, float]]
Times = Mapping[str, Any]

# For each time of a profile, the amounts that it is a sum of and a first guess at their weights.
# A count's weight is in seconds. The others multiply a time at the GPU's published rate.
PRIOR: Coefficients = {
    "front": {"constant": 0.01},
    "front_per_token": {"constant": 1e-6},
    "step": {
        "constant": 5e-4,
        "blocks": 1e-5,
        "expert_layers": 2e-5,
        "latent_layers": 2e-5,
        "sparse_layers": 2e-5,
        "recurrent_layers": 2e-5,
        "all_reduce_rounds": 3e-6,
    },
    "prefill_step": {
        "blocks": 2e-4,
        "expert_layers": 2e-4,
        "latent_layers": 3e-4,
        "recurrent_layers": 5e-4,
    },
    "weight_read": {"dense_read": 1.2},
    "expert_read": {"expert_read": 1.2},
    "decode_per_request": {
        "constant": 3e-6,
        "sampling": 10,
        "state_traffic": 1.3,
        "all_reduce_transfer": 2,
        "dense_arithmetic": 1,
        "expert_traffic": 2,
    },
    "decode_per_context_token": {"kv_read": 1.1, "latent_kv_read": 1.5},
    "mixed_per_context_token": {"kv_read": 1},
    "prefill_per_token": {
        "dense_arithmetic": 1.05,
        "expert_arithmetic": 1.05,
        "all_reduce_transfer": 1.5,
        "activation_traffic": 5,
        "expert_traffic": 3,
        "local_attention": 2,
        "dense_read": 0.0016,
        "used_expert_read": 0.003,
    },
    "prefill_per_token_squared": {"attention": 1.1, "attention_traffic": 0.002},
}
# Beyond this error in the logarithm, a point counts less and less: some are not even possible.
OUTLIER = 0.15


class Idle(NamedTuple):
    """A worker's timings with one cold prompt, and with one batch that only decodes."""

    worker: Worker
    estimate: Estimate
    ttfts: dict[int, float]
    steps: dict[tuple[int, int], float]
    weight: float


def idle_workers(runs: Path) -> list[Idle]:
    with (runs / "nvidia-h100/idle.csv").open() as file:
        rows = [[float(cell) for cell in row] for row in list(csv.reader(file))[1:]]
    h100, h20 = Worker("Qwen--Qwen3-32B", "h100", 2), Worker("Qwen--Qwen3-30B-A3B", "h20", 1)
    on_h100, on_h20 = estimate(runs, h100), estimate(runs, h20)
    assert on_h100 and on_h20
    ttfts = {int(row[0]): sum(row[1:4]) / 3000 for row in rows}
    steps = {(1, int(row[0])): row[4] / 1000 for row in rows}
    # From the agentic-kvc study, as the `h20` profile is.
    h20_ttfts = {1024: 0.078, 2048: 0.143, 8192: 0.583, 16384: 1.54, 32768: 4.52, 131072: 56.99}
    return [
        Idle(h100, on_h100, ttfts, steps, 3.5),
        Idle(h20, on_h20, h20_ttfts, {(1, 0): 0.0059, (8, 0): 0.0077}, 1.5),
    ]


def times_of(coefficients: Coefficients, amounts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: sum(weight * amounts.get(name, 0) for name, weight in weights.items())
        for key, weights in coefficients.items()
    }


def profile_of(coefficients: Coefficients, found: Estimate) -> Profile:
    return found.profile | times_of(coefficients, found.amounts)


def step_seconds(times: Times, decodes: Any, context: Any, prefilled: Any, prompt: Any) -> Any:
    """Of a step that also computes `prefilled` tokens of prompts of this length."""
    reached = 1 - (1 - times["expert_share"]) ** (decodes + prefilled)
    reading = times["weight_read"] + times["expert_read"] * reached
    on_gpu = (
        times["step"]
        + decodes * (times["decode_per_request"] + times["decode_per_context_token"] * context)
        + decodes * times["mixed_per_context_token"] * context * (prefilled > 0)
        + np.hypot(reading, times["prefill_per_token"] * prefilled)
        + times["prefill_per_token_squared"] * prompt * prefilled
    )
    return np.maximum(on_gpu, times["prefill_step"] * (prefilled > 0))


def ttft(times: Times, prompt: Any, decodes: Any = 0, context: Any = 0) -> Any:
    steps = np.ceil(prompt / times["step_tokens"])
    front = times["front"] + times["front_per_token"] * prompt
    return front + steps * step_seconds(times, decodes, context, prompt / steps, prompt)


def closed_loop(times: Times, prompt: Any, output: Any, clients: Any) -> tuple[Any, Any]:
    """Mean TTFT while prompts rarely meet, and mean E2E. Each reply sees one prompt per client."""
    context, chunks = prompt + output / 2, clients * np.ceil(prompt / times["step_tokens"])
    mixed = np.maximum(
        output * (1 - np.exp(-chunks / output)), clients * prompt / times["step_tokens"]
    )
    decode = step_seconds(times, clients, context, 0, prompt)
    e2e = np.maximum(output + 1 - mixed, 0) * decode + mixed * step_seconds(
        times, clients, context, clients * prompt / mixed, prompt
    )
    return ttft(times, prompt, clients, context) + 1.5 * decode, e2e + times["front"]


def idle_residuals(coefficients: Coefficients, idle: Idle) -> Any:
    times = {"expert_share": 0} | profile_of(coefficients, idle.estimate)
    first = ttft(times, np.array(list(idle.ttfts))) / list(idle.ttfts.values())
    decodes, context = np.array(list(idle.steps)).T
    later = step_seconds(times, decodes, context, 0, 0) / list(idle.steps.values())
    return idle.weight * np.log(np.concatenate([first, later]))


def fit(
    points: Sequence[Point], idles: Sequence[Idle], prior: Coefficients, stiffness: float
) -> Coefficients:
    """On errors of logarithms, with each weight drawn towards `prior` by `stiffness`."""
    keys = [(key, name) for key, weights in prior.items() for name in weights]
    start = np.log([prior[key][name] for key, name in keys])
    amounts = {
        name: np.array([point.estimate.amounts[name] for point in points]) for _, name in keys
    }
    sizes = {
        key: np.array([point.estimate.profile.get(key, 0) for point in points])
        for key in ("expert_share", "step_tokens")
    }
    prompt, output, clients, first, whole = np.array(
        [(point.prompt, point.output, point.clients, point.ttft, point.e2e) for point in points]
    ).T
    # No model decides the fit by its number of points, and vLLM counts for more than SGLang.
    counts = Counter(point.worker.model for point in points)
    shares = np.array([counts[point.worker.model] ** -0.5 for point in points])
    weights = np.sqrt(shares / shares.mean() * [1 if p.engine == "vllm" else 0.7 for p in points])

    def unpacked(logarithms: Any) -> Coefficients:
        coefficients: Coefficients = {key: {} for key in prior}
        for (key, name), weight in zip(keys, np.exp(logarithms), strict=True):
            coefficients[key][name] = float(weight)
        return coefficients

    def residuals(logarithms: Any) -> Any:
        coefficients = unpacked(logarithms)
        ttfts, e2es = closed_loop(sizes | times_of(coefficients, amounts), prompt, output, clients)
        return np.concatenate(
            [
                weights * np.log(e2es / whole),
                0.3 * np.log(ttfts / first)[clients <= 4],
                *(idle_residuals(coefficients, idle) for idle in idles),
                stiffness * (logarithms - start),
            ]
        )

    return unpacked(least_squares(residuals, start, loss="cauchy", f_scale=OUTLIER).x)


def fit_all(points: Sequence[Point], idles: Sequence[Idle], without: str = "") -> Coefficients:
    """To every model, or to all but one."""
    return fit(
        [point for point in points if point.worker.model != without],
        [idle for idle in idles if idle.worker.model != without],
        PRIOR,
        0.4,
    )


def held_out(points: Sequence[Point], idles: Sequence[Idle]) -> dict[str, Coefficients]:
    """For each model, a fit that saw nothing of it."""
    models = sorted({point.worker.model for point in points})
    return {model: fit_all(points, idles, without=model) for model in models}
