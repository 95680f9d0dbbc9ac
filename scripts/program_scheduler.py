"""Compares leastdelay with real vllm-router's program scheduler, on agents that outgrow the pools.

Both routers stand before one mock fleet, and get chat text with no usage. The first argument is the
folder where vllm-router is, or is to be installed. The others go to `warmlane compare`.
"""

import contextlib
import json
import sys
import tomllib
from pathlib import Path

from harness import ROOT, Word, free_port, get, mocks, warmlane
from peers import peer_router

PROFILE = ROOT / "profiles/qwen3-32b-2xh100.toml"
WORKERS = 2
# vllm-router keeps real time, so the workers, the schedule and the routers' limits are all scaled.
SPEED = 20
MAX_HOLD_SECONDS = 180
# The scheduler's own defaults.
SCHEDULER_SECONDS = {
    "metrics_interval_seconds": 1,
    "queue_timeout_seconds": 600,
    "force_resume_timeout_seconds": 300,
    "paused_retention_ttl_seconds": 1800,
    "shared_prefix_freshness_warmup_seconds": 100,
    "max_acting_ttl_seconds": 10,
}


def scheduler_flags() -> list[str]:
    """It is told the workers' pools and true costs, which leastdelay has to learn."""
    profile = tomllib.loads(PROFILE.read_text())
    prefill = {
        "intercept_seconds": profile["front"] + profile["step"],
        "linear_seconds_per_1k_tokens": profile["prefill_per_token"] * 1e3,
        "quadratic_seconds_per_1k_tokens_squared": profile["prefill_per_token_squared"] * 1e6,
    }
    decode = {
        "fixed_step_seconds": profile["step"],
        "batch_step_seconds_per_request": profile["decode_per_request"],
        "context_step_seconds_per_token": profile["decode_per_context_token"],
    }

    def scaled(times: dict[str, float] | dict[str, int]) -> dict[str, float]:
        return {name: seconds / SPEED for name, seconds in times.items()}

    settings = {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": profile["kv_tokens"],
        "global_queue": True,
        "binding_strategy": "least_program_count",
        "prefill_cost_model": scaled(prefill),
        "decode_throughput_model": scaled(decode),
        **scaled(SCHEDULER_SECONDS),
    }
    flags = "--policy consistent_hash --enable-program-scheduling --program-scheduling-config-json"
    return [*flags.split(), json.dumps(settings)]


def main() -> None:
    peers, flags = Path(sys.argv[1]), sys.argv[2:]
    with contextlib.ExitStack() as stack:
        urls = stack.enter_context(mocks(WORKERS, "--profile", PROFILE, "--speed", SPEED))
        port = free_port()
        stack.enter_context(peer_router("vllm-router", peers, port, urls, scheduler_flags()))
        ours = f"""--policy leastdelay --max-hold-secs {MAX_HOLD_SECONDS / SPEED} --speed {SPEED}
            --prompt-format text --withhold usage --dispatch-mode thinktime"""
        given: list[Word] = [*ours.split(), "--router", f"vllm-router=http://127.0.0.1:{port}"]
        print(warmlane("compare", *given, *flags, "--worker-urls", *urls))
        print(get(f"http://127.0.0.1:{port}/scheduling/diagnostics"))


if __name__ == "__main__":
    main()
