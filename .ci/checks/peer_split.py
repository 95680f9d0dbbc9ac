"""Real vllm-router splits prefill from decode over our mock, which is a check on the mock."""

import json
import os
from pathlib import Path

from harness import expect, free_port, get, mocks, post, soon
from peers import peer_router


def gauge(worker: str, name: str) -> float:
    lines = get(f"{worker}/metrics").splitlines()
    return float(next(line for line in lines if line.startswith(f"vllm:{name}")).split()[-1])


def main() -> None:
    port = free_port()
    with mocks(2, "--speed", 10) as (prefill, decode):
        split = ["--vllm-pd-disaggregation", "--prefill", prefill, "--decode", decode]
        with peer_router("vllm-router", Path(os.environ["TOOLS"]), port, [], split):
            for streamed in (False, True):
                text = f"{streamed} " * 500
                for route, prompt in (
                    ("completions", {"prompt": text}),
                    ("chat/completions", {"messages": [{"role": "user", "content": text}]}),
                ):
                    body = {"model": "mock", "max_tokens": 5, "stream": streamed, **prompt}
                    with post(f"http://127.0.0.1:{port}/v1/{route}", body) as reply:
                        answer = reply.read().decode()
                    expect(answer.count(" tok") == 5, f"{route}, stream={json.dumps(streamed)}")
        expect(gauge(prefill, "generation_tokens") == 4, "the prefill worker made a token for each")
        pulled = gauge(decode, "prefix_cache_hits") / gauge(decode, "prompt_tokens_total")
        expect(pulled > 0.95, f"the decode worker pulled {pulled:.0%} of the prompts")
        soon(lambda: gauge(prefill, "kv_cache_usage") == 0, "no block stays pinned")
        expect(gauge(prefill, "nixl_num_kv_expired") == 0, "no lease ran out")


if __name__ == "__main__":
    main()
