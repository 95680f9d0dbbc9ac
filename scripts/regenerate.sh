#!/usr/bin/env bash
# Remakes results/bundled and figs/ but for the live page's screenshot. Records are left out of git.
# It needs matplotlib.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ -n "${WARMLANE:-}" ] || cargo build --release
warmlane=${WARMLANE:-target/release/warmlane}
"$warmlane" compare --out "$scratch"

rm -rf results/bundled
mkdir -p results/bundled figs
cp "$scratch"/*.json "$scratch"/summary.* "$scratch"/index.html results/bundled/
cp "$scratch"/figs/{comparison,distributions,classes,limits}.svg "$scratch"/figs/comparison.png figs/

"$warmlane" trace synth --kind agents --out "$scratch/agents.jsonl"
"$warmlane" compare --trace "$scratch/agents.jsonl" --profile qwen3-32b-2xh100 \
    --sweep concurrent_sessions=20,30,40,60,80,120,160 --dispatch-mode thinktime --repeats 3 \
    --policy leastdelay,llmd_gate,thunderagent,dynamo_queue,llmd,cache_aware --out "$scratch/agents"
cp "$scratch/agents/figs/sweep-thinktime.svg" figs/agents.svg

python3 scripts/mean_and_tail.py "$scratch/agents.jsonl" figs/mean-and-tail.svg \
    --profile qwen3-32b-2xh100 --concurrent-sessions 60 --repeats 3
