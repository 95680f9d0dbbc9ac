"""Takes the four steps of docs/trial.md, with real LiteLLM and vllm-router over mock workers.

The argument is the bin folder of an environment with `litellm[proxy]` and `vllm-router` in it.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import (
    ROOT,
    WARMLANE,
    Word,
    expect,
    free_port,
    mocks,
    post,
    router,
    running,
    wait_for,
    warmlane,
)

MODEL, KEY = "m", "sk-trial"
WORKERS, SESSIONS, AT_ONCE, TURNS = 8, 96, 24, 6
# A small, slow worker, so that a gateway in Python can keep eight of them busy.
PROFILE = """kv_tokens = 24000
max_model_len = 12000
step_tokens = 2048
max_sequences = 64
front = 0.005
front_per_token = 0
step = 0.03
decode_per_request = 0.002
decode_per_context_token = 0
prefill_per_token = 4e-4
prefill_per_token_squared = 0
"""
TENANTS = "[tenants.code]\n[tenants.search]\n"
CHANGING_NOTHING = """--policy round_robin --max-hold-secs 0 --disable-retries
--disable-circuit-breaker --forward-unknown-models --retry-window-secs 0"""
# LiteLLM would otherwise fetch these at its start.
BUNDLED = "ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS MODEL_COST_MAP POLICY_TEMPLATES"


@contextlib.contextmanager
def server(words: Sequence[Word], ready: str) -> Iterator[str]:
    port, local = free_port(), {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED.split()}
    words = [Path(sys.argv[1]) / str(words[0]), *words[1:], "--host", "127.0.0.1", "--port", port]
    environment = os.environ | local | {"LITELLM_MASTER_KEY": KEY}
    with running(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(f"http://127.0.0.1:{port}{ready}", 300)
        yield f"http://127.0.0.1:{port}"


def vllm_router(workers: Sequence[str]) -> contextlib.AbstractContextManager[str]:
    flags: list[Word] = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return server(["vllm-router", "--worker-urls", *workers, *flags], "/health")


def litellm(before: str, after: str) -> contextlib.AbstractContextManager[str]:
    text = (ROOT / "deploy/litellm.yaml").read_text().replace("MODEL", MODEL).replace("KEY", KEY)
    text = text.replace("http://127.0.0.1:30000", before).replace("http://127.0.0.1:30001", after)
    Path("litellm.yaml").write_text(text)
    return server(["litellm", "--config", "litellm.yaml"], "/health/liveliness")


def converse(gateway: str, number: int) -> None:
    """An agent, which shares a long system prompt with the others of its team."""
    draw, team = random.Random(number), ("code", "search")[number % 2]
    headers = {"x-litellm-session-id": f"session-{number:08}", "x-team": team}
    headers["authorization"] = f"Bearer {KEY}"
    messages = [{"role": "system", "content": f"{team:8}" * 750}]
    for _ in range(TURNS):
        time.sleep(draw.uniform(0, 4))
        text = f"{draw.randrange(10**7):07} " * draw.randrange(100, 700)
        messages.append({"role": "user", "content": text})
        body = {"model": MODEL, "messages": messages, "max_tokens": 16, "stream": True}
        post(f"{gateway}/v1/chat/completions", body, headers).read()
        messages.append({"role": "assistant", "content": "Go on."})


def send_traffic(gateway: str) -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda number: converse(gateway, number), range(SESSIONS)))


def sessions_in(log: str) -> set[str]:
    return {json.loads(line)["session"] for line in Path(log).read_text().splitlines()} - {None}


def run_steps() -> None:
    Path("worker.toml").write_text(PROFILE)
    Path("tenants.toml").write_text(TENANTS)
    named = f"--client-api-keys {KEY} --tenants tenants.toml --tenant-header x-team".split()
    watching = [*CHANGING_NOTHING.split(), *named]
    fleet = ["--profile", "worker.toml", "--model", MODEL]

    print("1. Record", flush=True)
    with (
        mocks(WORKERS, *fleet) as workers,
        vllm_router(workers) as present,
        router([present], *watching, "--record", "traffic.jsonl") as watcher,
        litellm(watcher.url, watcher.url) as gateway,
    ):
        send_traffic(gateway)
    stats = json.loads(warmlane("trace", "stats", "traffic.jsonl", "--json"))
    found = (stats["sessions"], stats["requests"])
    expect(found == (SESSIONS, SESSIONS * TURNS), f"every session and turn is recorded: {found}")

    print("2. Simulate", flush=True)
    flags = "--profile worker.toml --policy leastdelay,cache_aware --dispatch-mode thinktime"
    print(warmlane("compare", "--trace", "traffic.jsonl", "--workers", WORKERS, *flags.split()))

    print("3. Share", flush=True)
    with (
        mocks(WORKERS, *fleet) as workers,
        vllm_router(workers[: WORKERS // 2]) as present,
        router([present], *watching, "--access-log", "before.jsonl") as watcher,
        router(workers[WORKERS // 2 :], *named, "--access-log", "after.jsonl") as ours,
        litellm(watcher.url, ours.url) as gateway,
    ):
        send_traffic(gateway)
    before, after = sessions_in("before.jsonl"), sessions_in("after.jsonl")
    expect(not before & after, f"sessions kept to their sides: {len(before)} and {len(after)}")

    print("4. Compare", flush=True)
    subprocess.run([WARMLANE, "report", "before.jsonl", "after.jsonl"], check=True)


if __name__ == "__main__":
    sys.argv[1] = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_steps()
