"""The simulator's errors on real GPUs' published runs are no worse than the manual says."""

import os
from pathlib import Path

from accuracy import replay
from harness import expect
from sweeps import Worker, estimate, mean_percent

RUNS = Path(os.environ["SHARED"]) / "data/gpu-runs"


def main() -> None:
    nvidia, llmd, single, sweeps = replay(RUNS)
    for outcome, most in ((nvidia, 10), (single, 13), (sweeps, 18)):
        error = mean_percent(outcome.errors)
        expect(error <= most, f"{outcome.name}: the mean error is {error:.1f}%, of at most {most}%")
    for outcome, least in ((nvidia, 1), (llmd, 0.85)):
        share = sum(outcome.pairs_in_order) / len(outcome.pairs_in_order)
        expect(share >= least, f"{outcome.name}: {share:.0%} of the pairs of policies are in order")
    configs = [path.stem for path in (RUNS / "sweeps/configs").glob("*.json")]
    # The largest model needs more than a node.
    refused = [name for name in configs if not estimate(RUNS, Worker(name, "b300", 16, "fp8"))]
    expect(bool(configs) and not refused, f"{len(configs)} configs are estimated, but {refused}")


if __name__ == "__main__":
    main()
