"""Replays published measurements of real GPUs in the simulator, and prints its errors."""

import argparse
import csv
import json
import lzma
import random
import re
import statistics
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from efficiency import held_out, idle_workers, profile_of
from harness import Word, print_table, read_json, warmlane
from sweeps import Worker, e2e_errors, estimate, mean_percent, profile_text, read_points

PROFILE = "qwen3-32b-2xh100"
# Two policies whose measured figures differ by less than this are in no order.
TIE = 0.15

# llm-d's stages as rate and seconds. The first warms up, and beyond 35 its client was the limit.
STAGES = [(15, 50), (3, 20), (10, 20), (15, 20), (20, 38), (22, 34), (25, 30), (30, 25), (35, 21)]
STAGE_SECONDS = 600
# The weights of prefix, queue and KV use. Simulated routers know the caches as KV events tell them.
SCORERS = {"precise": (3, 2, 2), "estimated": (1, 1, 1), "load": (0, 1, 1)}

SINGLE_WORKERS = {
    "RTX4090-Llama-3.1-8B": Worker("meta-llama--Meta-Llama-3.1-8B", "rtx-4090", 1),
    "RTXPRO6000-Llama-3.1-8B": Worker("meta-llama--Meta-Llama-3.1-8B", "rtx-pro-6000", 1),
    "RTXPRO6000-Qwen3-32B": Worker("Qwen--Qwen3-32B", "rtx-pro-6000", 2),
    "RTXPRO6000-Qwen3-30B-A3B-Instruct-2507": Worker("Qwen--Qwen3-30B-A3B", "rtx-pro-6000", 1),
}


class Outcome(NamedTuple):
    """Errors are shares of the measured figure. Pairs are of policies that the run told apart."""

    name: str
    errors: list[float]
    their_errors: list[float]
    pairs_in_order: list[bool]


def percent(share: float) -> str:
    return f"{100 * share:+.0f}%".replace("-", "−")


def percents(shares: Iterable[float]) -> str:
    return ", ".join(map(percent, shares))


def in_order(measured: Mapping[str, float], ours: Mapping[str, float]) -> list[bool]:
    pairs = combinations(sorted(measured, key=measured.__getitem__), 2)
    return [ours[a] < ours[b] for a, b in pairs if measured[b] > measured[a] * (1 + TIE)]


def simulate(out: Path, trace: Path, mode: str, *flags: Word) -> Any:
    warmlane(
        *("compare", "--trace", trace, "--dispatch-mode", mode, "--repeats", 1),
        *("--skip-figures", "--out", out, *flags),
    )
    return read_json(out / f"{mode}.json")


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def nvidia_fleet(runs: Path, scratch: Path) -> Outcome:
    """Its other four policies are tuned or learned, and were not published."""
    figures = [(metric, rank) for metric in ("ttft", "tpot") for rank in ("p50", "p90")]
    policies = {"round_robin": "round_robin", "dynamo": "default"}
    results = {
        (row["cell"], row["policy"]): row for row in read_csv(runs / "nvidia-h100/results.csv")
    }
    outcome, table = Outcome("NVIDIA's fleet", [], [], []), []
    for workload, mode in (("conv-w3", "tracets"), ("sessions-s6", "thinktime")):
        trace = scratch / f"{workload}.jsonl"
        packed = runs / f"nvidia-h100/trace-{workload}.jsonl.xz"
        trace.write_bytes(lzma.decompress(packed.read_bytes()))
        flags = ("--profile", PROFILE, "--workers", 4, "--policy", ",".join(policies))
        reports = simulate(scratch / workload, trace, mode, *flags)
        live, ours, theirs = {}, {}, {}
        for policy, their_name in policies.items():
            row = results[workload, their_name]
            live[policy] = [float(row[f"{metric}_{rank}_ms"]) for metric, rank in figures]
            ours[policy] = [reports[policy][f"{metric}_ms"][rank] for metric, rank in figures]
            theirs[policy] = [float(row[f"their_sim_{m}_{rank}_ms"]) for m, rank in figures]
            errors, their_errors = (
                [value / real - 1 for value, real in zip(values, live[policy], strict=True)]
                for values in (ours[policy], theirs[policy])
            )
            outcome.errors.extend(errors)
            outcome.their_errors.extend(their_errors)
            table.append([workload, policy, *map(percent, errors), percents(their_errors)])
        for index in range(len(figures)):
            columns = ({p: values[p][index] for p in policies} for values in (live, ours))
            outcome.pairs_in_order.extend(in_order(*columns))
    names = [f"{metric.upper()} {rank}" for metric, rank in figures]
    print_table(["Workload", "Policy", *names, "NVIDIA's simulator, the same four"], table)
    return outcome


def llmd_trace(path: Path) -> None:
    """150 system prompts of 6,000 tokens, each with five questions of 1,200, sent in a cycle."""
    draw = random.Random(0)
    prompts = [(system, question) for system in range(150) for question in range(5)]
    draw.shuffle(prompts)
    rows: list[str] = []
    for stage, (rate, seconds) in enumerate(STAGES):
        time = 0.0
        while (time := time + draw.expovariate(rate)) < seconds:
            system, question = prompts[len(rows) % len(prompts)]
            blocks = [*range(15), *range(15 + 3 * question, 18 + 3 * question)]
            row = {
                "chat_id": len(rows),
                "parent_chat_id": -1,
                "timestamp": stage * STAGE_SECONDS + time,
                "input_length": 7200,
                "output_length": 1000,
                "block_size": 400,
                "hash_ids": [system * 30 + block for block in blocks],
            }
            rows.append(json.dumps(row))
    path.write_text("\n".join(rows))


def llmd_fleet(runs: Path, scratch: Path) -> Outcome:
    policies: dict[str, Word] = {"random": "random"}
    for name, weights in SCORERS.items():
        policies[name] = path = scratch / f"{name}.toml"
        text = 'version = 1\nrule = "llmd"\nprefix_weight = {}\nqueue_weight = {}\nkv_weight = {}\n'
        path.write_text(text.format(*weights))
    llmd_trace(scratch / "llmd.jsonl")
    flags = ("--profile", PROFILE, "--workers", 8, "--kv-tokens", 307_328)
    names = ",".join(map(str, policies.values()))
    simulate(scratch / "llmd", scratch / "llmd.jsonl", "tracets", *flags, "--policy", names)
    rates = [rate for rate, _ in STAGES[1:]]
    ours: dict[int, dict[str, float]] = {rate: {} for rate in rates}
    for policy in policies:
        lines = (scratch / f"llmd/runs/tracets/{policy}/0/requests.jsonl").read_text().splitlines()
        requests = [json.loads(line) for line in lines]
        for stage, rate in enumerate(rates, 1):
            own = [row for row in requests if (row["sent_s"] + 1) // STAGE_SECONDS == stage]
            ours[rate][policy] = statistics.mean(r["first_token_s"] - r["sent_s"] for r in own)
    results = read_csv(runs / "llm-d-h100/results.csv")
    outcome, table = Outcome("llm-d's fleet", [], [], []), []
    for rate in rates:
        live = {r["policy"]: float(r["ttft_mean_s"]) for r in results if r["qps"] == f"{rate}.0"}
        outcome.errors.extend(ours[rate][policy] / live[policy] - 1 for policy in policies)
        outcome.pairs_in_order.extend(in_order(live, ours[rate]))
        table.append([str(rate), *(f"{live[p]:.2f}, {ours[rate][p]:.2f}" for p in policies)])
    print_table(["Requests per second", *policies], table)
    return outcome


def single_workers(runs: Path, scratch: Path) -> Outcome:
    """From estimates alone: none of these GPUs is in the fit."""
    figures = {"TTFT Mean": "ttft_ms", "TPOT Mean": "tpot_ms", "Latency Mean": "e2e_ms"}
    outcome, table = Outcome("Single workers, estimated", [], [], []), []
    for name, worker in SINGLE_WORKERS.items():
        folder = runs / "single-worker" / name
        settings = read_json(folder / "meta.json")["engine_kwargs"]
        sequences, ranks = settings["max_num_seqs"], settings["data_parallel_size"]
        found = estimate(runs, worker, "--step-tokens", 2048, "--max-sequences", sequences)
        assert found
        (scratch / f"{name}.toml").write_text(profile_text(found.profile))
        model = "llama-3.1-8b" if "Llama" in name else "qwen3-32b"
        flags = (
            "--profile",
            scratch / f"{name}.toml",
            "--workers",
            ranks,
            "--policy",
            "least_requests",
        )
        trace = folder.parent / f"trace-{model}.jsonl"
        report = simulate(scratch / name, trace, "tracets", *flags)["least_requests"]
        published = (folder / "their-simulator-error.txt").read_text()
        errors, their_errors = [], []
        for label, key in figures.items():
            live, theirs = map(float, re.findall(rf"{label} +(\S+) +(\S+)", published)[0])
            errors.append(report[key]["mean"] / live - 1)
            their_errors.append(theirs / live - 1)
        outcome.errors.extend(errors)
        outcome.their_errors.extend(their_errors)
        setup = f"{worker.model} on {worker.gpus * ranks} x {worker.gpu}"
        table.append([setup, *map(percent, errors), percents(their_errors)])
    names = ["TTFT mean", "TPOT mean", "E2E mean", "LLMServingSim, the same three"]
    print_table(["Worker", *names], table)
    return outcome


def sweeps(runs: Path) -> Outcome:
    """Each model is estimated by a fit that saw nothing of it."""
    points, left_out = read_points(runs)
    unseen = held_out(points, idle_workers(runs))
    errors = e2e_errors(points, lambda p: profile_of(unseen[p.worker.model], p.estimate))
    table = []
    for model in unseen:
        own = [e for point, e in zip(points, errors, strict=True) if point.worker.model == model]
        bias = percent(statistics.median(own))
        table.append([model, str(len(own)), f"{mean_percent(own):.0f}%", bias])
    print_table(["Model left out", "Points", "Mean error of E2E", "Median, signed"], table)
    print("Rows not replayed:", ", ".join(f"{n} ({why})" for why, n in left_out.items()), "\n")
    return Outcome("Sweeps, estimated", errors, [], [])


def summary(outcome: Outcome) -> Sequence[str]:
    def spread(errors: Sequence[float]) -> str:
        sizes = [100 * abs(error) for error in errors]
        figures = (statistics.mean, statistics.median, max)
        return ", ".join(f"{figure(sizes):.0f}%" for figure in figures) if sizes else "none"

    pairs = outcome.pairs_in_order
    order = f"{sum(pairs)} of {len(pairs)}" if pairs else "no policies"
    count = str(len(outcome.errors))
    return [outcome.name, count, spread(outcome.errors), spread(outcome.their_errors), order]


def replay(runs: Path) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        sets = (nvidia_fleet, llmd_fleet, single_workers)
        outcomes = [*(each(runs, Path(scratch)) for each in sets), sweeps(runs)]
    names = ["Figures", "Our error: mean, median, worst", "Their simulator's", "Pairs in order"]
    print_table(["Measurements", *names], map(summary, outcomes))
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder of published GPU runs")
    replay(parser.parse_args().runs)
