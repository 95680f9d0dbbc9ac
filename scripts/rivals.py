"""leastdelay's rivals, some of them tuned, and how a set of policies fares in simulation."""

import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness import ROOT, WARMLANE, Word, read_json

OURS, BATCH = "leastdelay", "leastdelay_batch"
# Those that never hold.
PLAIN = [
    *("leastwork", "unified_ab", "unified_def", "sticky", "lmetric_paper", "cache_aware"),
    *("dynamo", "llmd", "llmd_affinity", "sticky_least_loaded"),
]
# NAME-VALUE is that built-in policy with this parameter set to the value.
TUNED_BY = {
    OURS: "patience",
    "llmd_gate": "spare_after_secs",
    "dynamo_queue": "queue_threshold",
    "thunderagent": "idle_half_life_secs",
}
HOLDING = [
    *("llmd_gate", "llmd_gate-3", "llmd_gate-10", "llmd_gate-90"),
    *("dynamo_queue", "dynamo_queue-1", "thunderagent", "thunderagent-20"),
]
METRICS = ["e2e_mean", "e2e_p99", "ttft_p99", "time_to_finish_s"]

# By policy, then by metric.
Figures = dict[str, dict[str, float]]


def name_or_file(policy: str, folder: Path) -> str:
    name, _, value = policy.partition("-")
    if not value:
        return name
    lines = (ROOT / f"policies/{name}.toml").read_text().splitlines()
    others = [line for line in lines if not line.startswith(f"{TUNED_BY[name]} =")]
    path = folder / f"{policy}.toml"
    path.write_text("\n".join([*others, f"{TUNED_BY[name]} = {value}\n"]))
    return str(path)


def measure(trace: Path, policies: Sequence[str], flags: Sequence[Word]) -> Figures:
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        listed = ",".join(name_or_file(policy, Path(scratch)) for policy in policies)
        given: list[Word] = ["--policy", listed, "--dispatch-mode", "thinktime", "--skip-figures"]
        words = [WARMLANE, "compare", "--trace", trace, "--out", out, *given, *flags]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        # It also exits with an error if requests fail, which is a result here.
        if not (out / "verdict.json").exists():
            raise SystemExit(done.stderr)
        verdict = read_json(out / "verdict.json")["thinktime"]
        for name, report in read_json(out / "thinktime.json").items():
            own = {key: verdict[key]["policies"][name]["mean"] for key in METRICS}
            own["added"] = own["e2e_mean"] - report["floor"]["e2e_ms"]["mean"]
            own["failed"] = 1 - report["n_ok"] / report["n_total"]
            figures[name] = own
    return figures


def averaged(draws: Sequence[Figures]) -> Figures:
    return {
        name: {key: statistics.fmean(draw[name][key] for draw in draws) for key in keys}
        for name, keys in draws[0].items()
    }


def best_of(names: Sequence[str], figures: Figures) -> str:
    return min((name for name in names if name in figures), key=lambda n: figures[n]["e2e_mean"])
