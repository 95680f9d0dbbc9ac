"""leastdelay beside the best of its rivals on groups of traces, as Markdown.

Traces named WORKLOAD.DRAW.jsonl are averaged by workload. Those of the suite's workloads that need
another fleet than the default get it. Flags after -- go to `warmlane compare`.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from harness import print_table
from rivals import BATCH, HOLDING, OURS, PLAIN, Figures, averaged, best_of, measure

H100 = "--profile qwen3-32b-2xh100"
# The flags of each row that a workload has in the table. A profile's file lies beside the traces.
FLEETS = {
    "agents": [
        *(f"{H100} --concurrent-sessions {sessions}" for sessions in (32, 48, 96)),
        "--profile minimax-m2.5-2xb200 --workers 4 --concurrent-sessions 72",
        "--profile gpt-oss-120b-2xh200 --kv-tokens 1000000 --workers 4 --concurrent-sessions 80",
        *(
            f"--profile {{folder}}/{model}.toml --workers 2 --concurrent-sessions {sessions}"
            for model, sessions in (("gemma", 32), ("qwen3.5", 24), ("nemotron", 48))
        ),
    ],
    **{
        workload: [H100]
        for workload in [
            *("rollouts", "coders", "reasoning", "groups"),
            *("chats", "documents", "coders-and-chats"),
        ]
    },
}


def seconds(milliseconds: float) -> str:
    return f"{milliseconds / 1000:.{0 if milliseconds >= 10_000 else 1}f}"


def default_row(workload: str, figures: Figures) -> list[str]:
    plain, holder = best_of(PLAIN, figures), best_of(HOLDING, figures)
    mean = figures[plain]["e2e_mean"]
    ratios = [f"{figures[name]['e2e_mean'] / mean:.2f}" for name in (OURS, holder)]
    tails = [
        " / ".join(seconds(figures[name][key]) for name in (OURS, plain))
        for key in ("ttft_p99", "e2e_p99")
    ]
    failed = " / ".join(f"{figures[name]['failed']:.2%}" for name in (OURS, plain))
    return [workload, plain, f"{mean / 1000:.1f}", ratios[0], *tails, failed, holder, ratios[1]]


def batch_row(workload: str, figures: Figures) -> list[str]:
    def ratio(key: str) -> str:
        best = min(figures[name][key] for name in HOLDING if name in figures)
        return f"{figures[BATCH][key] / best:.2f}"

    tail = seconds(figures[BATCH]["ttft_p99"])
    return [workload, ratio("e2e_mean"), ratio("time_to_finish_s"), tail]


def print_added_delays(workloads: dict[str, Figures]) -> None:
    untuned = [name for name in HOLDING if "-" not in name]
    groups = {"plain": PLAIN, "untuned": [*PLAIN, *untuned], "tuned": [*PLAIN, *HOLDING]}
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
    print_table(["Added delay", *(f"To the best {group} rival's" for group in groups)], rows)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--policy", default=",".join([OURS, BATCH, *PLAIN, *HOLDING]))
    parser.add_argument("--only", default="", help="only the rows whose name contains this")
    given = parser.parse_args(sys.argv[1:split])

    policies, draws = given.policy.split(","), defaultdict(list)
    for trace in given.traces:
        workload = trace.stem.rsplit(".", 1)[0]
        for fleet in FLEETS.get(workload, [""]):
            name = f"{workload} {fleet}".strip().replace("{folder}/", "")
            flags = [word.format(folder=trace.parent) for word in fleet.split()]
            if given.only in name:
                draws[name].append(measure(trace, policies, [*flags, *sys.argv[split + 1 :]]))
    workloads = {name: averaged(each) for name, each in draws.items()}
    names = ["Workload", "Plain rival", "Its mean E2E", "Ours, ratio", "TTFT p99, ours / its"]
    names += ["E2E p99", "Failed", "Best that holds", "Its ratio"]
    print_table(names, map(default_row, workloads, workloads.values()))
    if BATCH in policies:
        names = [f"{BATCH} to the best that holds", "Mean E2E", "Time to finish", "Its TTFT p99"]
        print_table(names, map(batch_row, workloads, workloads.values()))
    print_added_delays(workloads)


if __name__ == "__main__":
    main()
