"""leastdelay beside the best of its rivals on groups of traces, as Markdown.

Traces named WORKLOAD.DRAW.jsonl are averaged by workload. Those of the suite's workloads that need
another fleet than the default get it. Flags after -- go to `warmlane compare`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import print_table, read_json, warmlane

OURS = "leastdelay"
OLDER = [
    *("leastwork", "unified_ab", "unified_def", "sticky", "lmetric", "lmetric_paper"),
    *("cache_aware", "dynamo", "llmd"),
]
NOT_HOLDING = [*OLDER, "llmd_affinity", "sticky_least_loaded"]
RIVALS = [*NOT_HOLDING, "dynamo_queue", "llmd_gate", "thunderagent"]
METRICS = ["e2e_mean", "ttft_p99", "held_max", "apc", "time_to_finish_s", "turns_moved"]
LONG_WAIT_SECONDS = 60

H100 = "--profile qwen3-32b-2xh100"
# The flags of each row that a workload has in the table.
FLEETS = {
    "agents": [
        *(f"{H100} --concurrent-sessions {sessions}" for sessions in (32, 48, 96)),
        "--concurrent-sessions 48",
    ],
    "rollouts": [H100],
    "reasoning": [H100],
    "groups": [H100],
    "conv-w3": [f"{H100} --workers 4"],
    "sessions-s6": [f"{H100} --workers 4"],
}

# By policy, then by metric.
Figures = dict[str, dict[str, float]]


def long_waits(policy_folder: Path) -> float:
    """The requests in a mean repeat whose first token came late, or never."""

    def count(records: Path) -> int:
        rows = map(json.loads, records.read_text().splitlines())
        waits = ((row["first_token_s"] or row["end_s"]) - row["due_s"] for row in rows)
        return sum(wait > LONG_WAIT_SECONDS for wait in waits)

    return statistics.fmean(map(count, policy_folder.glob("*/requests.jsonl")))


def measure(trace: Path, policies: str, mode: str, flags: list[str]) -> Figures:
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as out:
        given = ["--policy", policies, "--dispatch-mode", mode, "--out", out, *flags]
        warmlane("compare", "--trace", trace, *given)
        verdict = read_json(Path(out, "verdict.json"))[mode]
        for name, report in read_json(Path(out, f"{mode}.json")).items():
            measured = (key for key in METRICS if key in verdict)
            own = {key: verdict[key]["policies"][name]["mean"] for key in measured}
            own["added"] = own["e2e_mean"] - report["floor"]["e2e_ms"]["mean"]
            own["long_waits"] = long_waits(Path(out, "runs", mode, name))
            figures[name] = own
    return figures


def averaged(draws: list[Figures]) -> Figures:
    return {
        name: {key: statistics.fmean(draw[name][key] for draw in draws) for key in keys}
        for name, keys in draws[0].items()
    }


def best_of(names: list[str], figures: Figures) -> str:
    return min((name for name in names if name in figures), key=lambda n: figures[n]["e2e_mean"])


def seconds(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.{0 if milliseconds >= 100_000 else 1}f}"


def print_everything(workloads: dict[str, Figures]) -> None:
    keys = [*METRICS, "added", "long_waits"]
    rows = (
        [workload, name, *(f"{own[key]:.6g}" if key in own else "" for key in keys)]
        for workload, figures in workloads.items()
        for name, own in figures.items()
    )
    print_table(["Workload", "Policy", *keys], rows)


def print_means(workloads: dict[str, Figures]) -> None:
    def row(workload: str, figures: Figures) -> list[str]:
        name = best_of(RIVALS, figures)
        ours, rival = figures[OURS], figures[name]
        ratios = (f"{ours[key] / rival[key]:.2f}" for key in ("e2e_mean", "time_to_finish_s"))
        return [workload, name, seconds(rival["e2e_mean"]), seconds(ours["e2e_mean"]), *ratios]

    names = ["Workload", "Best rival", "Its mean E2E", "Ours", "Ratio", "Time to finish, ratio"]
    print_table(names, map(row, workloads, workloads.values()))


def print_tails(workloads: dict[str, Figures]) -> None:
    def row(workload: str, figures: Figures) -> list[str]:
        name = best_of(NOT_HOLDING, figures)
        ours, rival = figures[OURS], figures[name]
        tails = [seconds(own["ttft_p99"]) for own in (rival, ours)]
        waits = [f"{own['long_waits']:.0f}" for own in (rival, ours)]
        return [workload, name, *tails, *waits, seconds(ours["held_max"])]

    names = ["Workload", "Best that doesn't hold", "Its TTFT p99", "Ours"]
    names += [f"Its waits over {LONG_WAIT_SECONDS} s", "Ours", "Our longest hold"]
    print_table(names, map(row, workloads, workloads.values()))


def print_added_delays(workloads: dict[str, Figures]) -> None:
    groups = {"the older": OLDER, "those that don't hold": NOT_HOLDING, "all": RIVALS}
    ratios = {
        workload: [
            figures[OURS]["added"] / figures[best_of(group, figures)]["added"]
            for group in groups.values()
        ]
        for workload, figures in workloads.items()
    }
    columns = zip(*ratios.values(), strict=True)
    ratios["Geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    rows = ([name, *(f"{ratio:.2f}" for ratio in each)] for name, each in ratios.items())
    print_table(["Added delay", *(f"To the best of {group}" for group in groups)], rows)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--policy", default=",".join([OURS, *RIVALS]))
    parser.add_argument("--dispatch-mode", default="thinktime")
    parser.add_argument("--only", default="", help="only the rows whose name contains this")
    given = parser.parse_args(sys.argv[1:split])

    draws = defaultdict(list)
    for trace in given.traces:
        workload = trace.stem.rsplit(".", 1)[0]
        for fleet in FLEETS.get(workload, [""]):
            name, flags = f"{workload} {fleet}".strip(), [*fleet.split(), *sys.argv[split + 1 :]]
            if given.only in name:
                draws[name].append(measure(trace, given.policy, given.dispatch_mode, flags))
    workloads = {name: averaged(each) for name, each in draws.items()}
    print_everything(workloads)
    policies = set(given.policy.split(","))
    if OURS in policies and policies & set(OLDER):
        print_means(workloads)
        print_tails(workloads)
        print_added_delays(workloads)


if __name__ == "__main__":
    main()
