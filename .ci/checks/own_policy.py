"""A rule added in Rust works in every command, and its Python twin gives the same records."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from harness import expect

BINARY = Path(os.environ["WARMLANE"]).parent / "examples/own_rule"
PROGRAM = Path(__file__).resolve().parents[2] / "policies/examples/program.toml"
RULE = "one_long_prefill"


def run(folder: Path, flags: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([BINARY, *flags.split()], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr)
    return done


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = "--sessions 120 --workers 2 --repeats 2 --dispatch-mode thinktime"
        done = run(folder, f"compare {small} --policy leastdelay,{RULE},{PROGRAM} --out out")
        expect(done.returncode == 0, "both run beside leastdelay")
        for repeat in range(2):
            rust, python = (
                (folder / f"out/runs/thinktime/{policy}/{repeat}/requests.jsonl").read_text()
                for policy in (RULE, "program")
            )
            held = sum(json.loads(line)["held_ms"] > 0 for line in rust.splitlines())
            expect(rust == python and held > 0, f"repeat {repeat} is the same, with {held} held")
        page = (folder / "out/index.html").read_text()
        expect("own_rule compare" in page, "the page's command names the binary with the rule")

        done = run(folder, f"compare {small} --policy {RULE} --sweep long_tokens=9 --skip-figures")
        expect(done.returncode == 0, "a parameter that is a whole number is swept")
        done = run(folder, f"plan --sessions 20 --profile h20 --slo-ttft-ms 90000 --policy {RULE}")
        expect(f"own_rule serve --policy {RULE}" in done.stdout, "a plan says how to serve it")
        done = run(folder, f"compare --fleet mock --speed 500 --sessions 5 --policy {RULE}")
        expect(done.returncode == 0, "it routes real requests")
        done = run(folder, "serve --policy other")
        expect(RULE in done.stderr, "serve lists it among its policies")


if __name__ == "__main__":
    main()
