#!/usr/bin/env bash
# Remakes results/bundled and figs/ from the default comparison. Its records are left out of git.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ -n "${WARMLANE:-}" ] || cargo build --release
"${WARMLANE:-target/release/warmlane}" compare --out "$scratch"

rm -rf results/bundled
mkdir -p results/bundled figs
cp "$scratch"/*.json "$scratch"/summary.* "$scratch"/index.html results/bundled/
cp "$scratch"/figs/{comparison,distributions,classes,limits}.svg "$scratch"/figs/comparison.png figs/
