"""The public traces in $SHARED/data load with their published figures, and can be compared on."""

import json
import lzma
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from harness import Word, expect, read_json, warmlane

DATA = Path(os.environ["SHARED"]) / "data"
MOONCAKE = DATA / "mooncake/conversation_trace.jsonl"
AZURE = DATA / "azure/AzureLLMInferenceTrace_code.csv"
BAILIAN = DATA / "bailian/traceA_24_rows.jsonl"
DYNAMO = DATA / "dynamo/pi_request_trace.jsonl.gz"
TRACELAB = DATA / "tracelab/round_trace.jsonl"


def stats(path: Path) -> Any:
    return json.loads(warmlane("trace", "stats", path, "--json"))


def loads(path: Path, ceiling: float, **figures: int | str) -> None:
    found = stats(path)
    for name, value in figures.items():
        expect(found[name] == value, f"{path.name}: {name} is {found[name]}, and should be {value}")
    expect(
        abs(found["apc_ceiling"] - ceiling) < 0.001,
        f"{path.name}: the ceiling is {found['apc_ceiling']:.4f}, and should be {ceiling}",
    )


def converts(path: Path, out: Path) -> None:
    warmlane("trace", "convert", path, "--out", out)
    before, after = stats(path), stats(out)
    changed = [
        key for key in before if key not in ("format", "notes") and before[key] != after[key]
    ]
    expect(not changed, f"{path.name}: a conversion changes {changed or 'no figure'}")


def compares(path: Path, out: Path, least_requests: int, *flags: Word) -> None:
    warmlane("compare", "--trace", path, "--repeats", 1, "--out", out, *flags)
    for mode in ("thinktime", "tracets"):
        reports = read_json(out / f"{mode}.json").values()
        expect(
            len(reports) >= 5
            and all(least_requests <= report["n_ok"] == report["n_total"] for report in reports),
            f"{path.name}: every policy completes every request under {mode}",
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        claude = scratch / "claude-code"
        with tarfile.open(DATA / "claude-code.tar.xz") as archive:
            claude.mkdir()
            for member in archive:
                if member.name.endswith(".json") and (file := archive.extractfile(member)):
                    (claude / Path(member.name).name).write_bytes(file.read())

        loads(MOONCAKE, 0.374, format="mooncake", requests=12_031, block_size=512)
        loads(claude, 0.964, format="claude_code", sessions=360, requests=24_108)
        loads(AZURE, 0, format="azure", requests=8819)
        loads(BAILIAN, 0.646, requests=24, sessions=4, block_size=16)
        loads(DYNAMO, 0.717, format="dynamo", requests=17, sessions=5, block_size=16)
        loads(TRACELAB, 0.880, format="tracelab", requests=19, sessions=2)
        aiperf = scratch / "aiperf.jsonl"
        aiperf.write_bytes(lzma.decompress((DATA / "aiperf/agentic-code.jsonl.xz").read_bytes()))
        loads(aiperf, 0.957, sessions=40)
        mean = stats(aiperf)["input_length"]["mean"]
        expect(abs(mean - 107_400) < 100, f"AIPerf's prompts have {mean:.0f} tokens on average")
        for path in (MOONCAKE, AZURE, BAILIAN, DYNAMO, aiperf):
            converts(path, scratch / "converted.jsonl.zst")
        compares(MOONCAKE, scratch / "mooncake", 12_031)
        compares(claude, scratch / "claude", 500, "--sessions", 36)


if __name__ == "__main__":
    main()
