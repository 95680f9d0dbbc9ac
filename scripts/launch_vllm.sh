#!/usr/bin/env bash
# Runs vLLM workers, one to a GPU, with the flags that warmlane needs. Ctrl-C stops them all.
set -euo pipefail

if (($# < 2)) || [[ ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: [PORT=8000] [LOGS=DIR] [TOOL_PARSER=hermes] $0 MODEL WORKERS [more flags for vllm serve]" >&2
    exit 2
fi
model=$1 workers=$2 first_port=${PORT:-8000} logs=${LOGS:-$(mktemp -d)}
shift 2
mkdir -p "$logs"

pids=() urls=()
trap 'kill "${pids[@]}" 2>/dev/null || true; wait' EXIT
for ((gpu = 0; gpu < workers; gpu++)); do
    port=$((first_port + gpu))
    # NVML numbers GPUs by bus. CUDA must too, or --gpus would read the wrong ones.
    CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=$gpu vllm serve "$model" \
        --host 127.0.0.1 --port "$port" --enable-prefix-caching --enable-prompt-tokens-details \
        --enable-auto-tool-choice --tool-call-parser "${TOOL_PARSER:-hermes}" \
        "$@" >"$logs/worker-$gpu.log" 2>&1 &
    pids+=($!) urls+=("http://127.0.0.1:$port")
done

for gpu in "${!urls[@]}"; do
    until curl --silent --fail --noproxy '*' --output /dev/null "${urls[gpu]}/health"; do
        if ! kill -0 "${pids[gpu]}" 2>/dev/null; then
            echo "worker $gpu stopped: see $logs/worker-$gpu.log" >&2
            exit 1
        fi
        sleep 2
    done
done
echo "Ready, with logs in $logs. Run:"
echo "warmlane compare --worker-urls ${urls[*]} --gpus $(seq -s, 0 $((workers - 1)))"
wait
