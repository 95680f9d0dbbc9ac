"""Looks for traffic and fleets on which leastdelay loses, among cells drawn at random.

A cell has its own profile, fleet, pools, cost of prefill, pauses and load. The first trace is also
run at the edge of overload on every built-in profile.
"""

import argparse
import math
import random
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

from harness import ROOT, Word, print_table
from rivals import OURS, best_of, measure
from sweeps import profile_text

PLAIN = ["unified_ab", "sticky", "cache_aware", "llmd", "llmd_affinity"]
HOLDING = ["llmd_gate", "dynamo_queue"]
# These bound the time that a cell takes.
MOST_SESSIONS = 48
LARGEST_POOL = 1_000_000
# A load is the sessions' contexts over the pools. They grow unevenly, so evictions begin below 1.
TYPICAL_CONTEXT = 50_000
EDGE_LOAD = 0.7


class Cell(NamedTuple):
    trace: Path
    profile: Path
    workers: int
    pool: int
    prefill: float
    pauses: float
    load: float


def random_cell(seed: int, traces: list[Path], profiles: list[Path]) -> Cell:
    draw = random.Random(seed)
    return Cell(
        trace=draw.choice(traces),
        profile=draw.choice(profiles),
        workers=draw.randint(1, 4),
        pool=draw.choice([300_000, 450_000, 600_000, 900_000]),
        prefill=draw.choice([0.3, 1, 1, 3]),
        pauses=draw.choice([0.2, 1, 1, 4]),
        load=math.exp(draw.uniform(math.log(0.6), math.log(2.5))),
    )


def edge_cell(trace: Path, profile: Path) -> Cell:
    pool = min(tomllib.loads(profile.read_text())["kv_tokens"], LARGEST_POOL)
    return Cell(trace, profile, workers=3, pool=pool, prefill=1, pauses=1, load=EDGE_LOAD)


def row(cell: Cell) -> list[str]:
    trace, profile, workers, pool, prefill, pauses, load = cell
    sessions = min(math.ceil(load * workers * pool / TYPICAL_CONTEXT), MOST_SESSIONS)
    keys = tomllib.loads(profile.read_text())
    for key in ("prefill_per_token", "prefill_per_token_squared"):
        keys[key] *= prefill
    with tempfile.TemporaryDirectory() as scratch:
        changed = Path(scratch, profile.name)
        changed.write_text(profile_text(keys))
        flags: list[Word] = ["--profile", changed, "--workers", workers, "--kv-tokens", pool]
        flags += ["--concurrent-sessions", sessions, "--sessions", 4 * sessions]
        flags += ["--think-scale", pauses, "--repeats", 1]
        figures = measure(trace, [OURS, *PLAIN, *HOLDING], flags)
    ours, plain = figures[OURS], figures[best_of(PLAIN, figures)]
    best = figures[best_of([*PLAIN, *HOLDING], figures)]
    return [
        f"{sessions} of {trace.stem} on {workers} {profile.stem}, pools of {pool:,}, "
        f"prefill × {prefill}, pauses × {pauses}",
        *(f"{ours['e2e_mean'] / rival['e2e_mean']:.2f}" for rival in (plain, best)),
        *(f"{own['ttft_p99'] / 1000:.1f}" for own in (ours, plain)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--profile", nargs="*", type=Path, default=[], help="beside the built-in")
    parser.add_argument("--cells", type=int, default=60)
    given = parser.parse_args()
    built_in = sorted(ROOT.glob("profiles/*.toml"))
    profiles = [*built_in, *given.profile]
    for title, cells in [
        ("At the edge", [edge_cell(given.traces[0], profile) for profile in built_in]),
        ("At random", [random_cell(seed, given.traces, profiles) for seed in range(given.cells)]),
    ]:
        names = [title, "Mean E2E to the plain rival's", "To the best", "TTFT p99, s", "Its"]
        print_table(names, sorted(map(row, cells), key=lambda cells: cells[1], reverse=True))


if __name__ == "__main__":
    main()
