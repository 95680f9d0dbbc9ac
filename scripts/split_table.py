"""When a split of prefill from decode wins and loses, in simulation, as Markdown.

Traces named WORKLOAD.DRAW.jsonl are averaged by workload. Other flags go to `warmlane compare`.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import ROOT, Word, print_table
from rivals import OURS, Figures, averaged, best_of, measure

PROFILE = ROOT / "profiles/qwen3-32b-2xh100.toml"
KV_BYTES_PER_TOKEN_AND_GPU = 131_072
GIGABYTES_PER_SECOND = [10, 1]
PREFILL_WORKERS = [2, 4]
ALWAYS = ["dynamo", "llmd", "cache_aware"]
CONDITIONAL = "dynamo_conditional"
CLOSED_LOOPS: dict[str, list[Word]] = {"agents": ["--concurrent-sessions", 24]}


def cell(figures: Figures, policy: str) -> str:
    failed = figures[policy]["failed"]
    note = f" ({failed:.0%} failed)" if failed >= 0.005 else ""
    return f"{figures[policy]['e2e_mean'] / 1000:.1f}{note}"


def rows_of(workload: str, traces: list[Path], flags: list[Word], folder: Path) -> list[list[str]]:
    def run(policies: list[str], *fleet: Word) -> Figures:
        given = [*CLOSED_LOOPS.get(workload, []), *fleet, *flags]
        return averaged([measure(trace, policies, given) for trace in traces])

    whole = cell(run([OURS], "--profile", PROFILE), OURS)
    rows = []
    for speed in GIGABYTES_PER_SECOND:
        profile = folder / f"{speed}.toml"
        seconds = KV_BYTES_PER_TOKEN_AND_GPU / (speed * 1e9)
        profile.write_text(f"{PROFILE.read_text()}transfer_per_token = {seconds}\n")
        for workers in PREFILL_WORKERS:
            fleet: list[Word] = ["--profile", profile, "--prefill-workers", workers]
            figures = run([OURS, CONDITIONAL, *ALWAYS], *fleet)
            split = [cell(figures, one) for one in (OURS, best_of(ALWAYS, figures), CONDITIONAL)]
            rows.append([workload, str(speed), str(workers), whole, *split])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    arguments, flags = parser.parse_known_args()
    by_workload: dict[str, list[Path]] = defaultdict(list)
    for trace in arguments.traces:
        by_workload[trace.name.split(".")[0]].append(trace)
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            row
            for workload, traces in by_workload.items()
            for row in rows_of(workload, traces, [*flags], Path(folder))
        ]
    names = [
        "Traffic",
        "Link, GB/s",
        "Prefill workers",
        "No split",
        OURS,
        "Always",
        "Dynamo's rule",
    ]
    print_table(names, rows)


if __name__ == "__main__":
    main()
