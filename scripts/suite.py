"""Each policy's added delay (mean E2E less the floor's) on groups of traces, as Markdown.

Traces named WORKLOAD.DRAW.jsonl are averaged by workload. Flags after -- go to `warmlane compare`.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import read_json, warmlane

OURS = "leastdelay"
RIVALS = "leastwork,unified_ab,unified_def,sticky,lmetric,lmetric_paper,cache_aware,dynamo,llmd"
METRICS = ["ttft_mean", "ttft_p90", "e2e_mean", "e2e_p99", "apc"]

# By policy, then by metric.
Figures = dict[str, dict[str, float]]


def measure(trace: Path, policies: str, mode: str, flags: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as out:
        given = ["--policy", policies, "--dispatch-mode", mode, "--out", out, *flags]
        warmlane("compare", "--trace", trace, *given)
        verdict = read_json(Path(out, "verdict.json"))[mode]
        reports = read_json(Path(out, f"{mode}.json"))
    figures: Figures = {}
    for name, report in reports.items():
        figures[name] = {key: verdict[key]["policies"][name]["mean"] for key in METRICS}
        figures[name]["added"] = figures[name]["e2e_mean"] - report["floor"]["e2e_ms"]["mean"]
    return figures


def averaged(draws: list[Figures]) -> Figures:
    return {
        name: {key: statistics.fmean(draw[name][key] for draw in draws) for key in keys}
        for name, keys in draws[0].items()
    }


def print_row(*cells: str | float) -> None:
    shown = (f"{c:.{0 if c > 20 else 3}f}" if isinstance(c, float) else c for c in cells)
    print("|", " | ".join(map(str, shown)), "|")


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_lead(workloads: dict[str, Figures]) -> None:
    print_header("Workload", "Best rival", "Its added", "Ours", "Ratio", "E2E ratio", "p99 ratio")
    ratios = []
    for workload, figures in workloads.items():
        _, rival = min((own["added"], name) for name, own in figures.items() if name != OURS)
        ours, best = figures[OURS], figures[rival]
        ratios.append(ours["added"] / best["added"])
        e2e = ours["e2e_mean"] / best["e2e_mean"]
        tail = ours["e2e_p99"] / figures["leastwork"]["e2e_p99"]
        print_row(workload, rival, best["added"], ours["added"], ratios[-1], e2e, tail)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--policy", default=f"{OURS},{RIVALS}")
    parser.add_argument("--dispatch-mode", default="thinktime")
    given = parser.parse_args(sys.argv[1:split])

    draws = defaultdict(list)
    for trace in given.traces:
        figures = measure(trace, given.policy, given.dispatch_mode, sys.argv[split + 1 :])
        draws[trace.stem.rsplit(".", 1)[0]].append(figures)
    workloads = {workload: averaged(each) for workload, each in draws.items()}
    print_header("Workload", "Policy", *METRICS, "added")
    for workload, figures in workloads.items():
        for name, own in figures.items():
            print_row(workload, name, *own.values())
    if {OURS, "leastwork"} <= set(given.policy.split(",")):
        print_lead(workloads)


if __name__ == "__main__":
    main()
