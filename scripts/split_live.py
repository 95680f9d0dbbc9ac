"""Checks a split on two running workers with vLLM's NixlConnector, and ends by killing the first.

Both need --enable-prompt-tokens-details, and --enable-scale-out for the route that takes token ids.
"""

import argparse
import json
import os
import random
import signal
import time
import urllib.error
from typing import Any

from harness import Router, ScriptedWorker, expect, get, post, router

WORDS = [
    "tree",
    "bird",
    "cloud",
    "fish",
    "old",
    "small",
    "table",
    "river",
    "cat",
    "green",
    "stone",
    "light",
    "road",
    "house",
    "paper",
]
# The fields that hold generated tokens, in any API.
OUTPUT_KEYS = {"text", "content", "delta", "token_ids"}


def bodies() -> dict[str, dict[str, Any]]:
    """Each has a prompt that no worker has seen."""

    def text() -> str:
        return " ".join(random.choices(WORDS, k=120)) + ". The capital of France is"

    sampling = {"max_tokens": 8, "temperature": 0}
    return {
        "/v1/completions": {"prompt": text(), "min_tokens": 4, **sampling},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text()}], **sampling},
        "/v1/responses": {"input": text(), "max_output_tokens": 8, "temperature": 0},
        "/v1/messages": {"messages": [{"role": "user", "content": text()}], **sampling},
        "/inference/v1/generate": {
            "token_ids": random.choices(range(1000, 2000), k=120),
            "sampling_params": sampling,
        },
    }


def output_in(value: Any, key: str = "") -> list[Any]:
    if isinstance(value, dict):
        return [part for name, member in value.items() for part in output_in(member, name)]
    if isinstance(value, list):
        return [part for item in value for part in output_in(item, key)]
    return [value] if key in OUTPUT_KEYS and value else []


def ask(url: str, body: dict[str, Any]) -> tuple[str, bool]:
    """What was generated, and whether the request was split."""
    with post(url, body) as reply:
        lines = [line.removeprefix(b"data: ") for line in reply.read().splitlines()]
        events = [json.loads(line) for line in lines if line.startswith(b"{")]
        return "".join(map(str, output_in(events))), "x-warmlane-prefill-worker" in reply.headers


class Relay(ScriptedWorker):
    """It stands before the prefill worker, so that this can be killed once it has answered."""

    worker = ""
    victim: int | None = None

    def do_GET(self) -> None:
        try:
            self.answer(200, get(self.worker + self.path).encode())
        except OSError as error:
            self.answer(error.code if isinstance(error, urllib.error.HTTPError) else 502, b"")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with post(self.worker + self.path, body) as reply:
            answer = reply.read()
        if self.victim:
            os.killpg(self.victim, signal.SIGKILL)
            time.sleep(1)
        self.answer(200, answer)


def check_routes(proxy: Router, prefill: str, model: str) -> None:
    for streamed in (False, True):
        for route, body in bodies().items():
            body |= {"model": model, "stream": streamed}
            split, was_split = ask(proxy.url + route, body)
            whole, _ = ask(prefill + route, body)
            expect(
                was_split and split == whole != "", f"{route}, stream={streamed}: {split[:40]!r}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefill", help="the prefill worker's URL")
    parser.add_argument("decode", help="the decode worker's URL")
    parser.add_argument("group", type=int, help="the prefill worker's process group, to be killed")
    arguments = parser.parse_args()
    model = json.loads(get(f"{arguments.decode}/v1/models"))["data"][0]["id"]
    split = ["--vllm-pd-disaggregation", "--policy", "round_robin", "--prefill"]
    with router([arguments.decode], *split, arguments.prefill) as proxy:
        check_routes(proxy, arguments.prefill, model)

    Relay.worker, Relay.victim = arguments.prefill, arguments.group
    with Relay.serving() as relay, router([arguments.decode], *split, relay) as proxy:
        route = "/v1/chat/completions"
        body = bodies()[route] | {"model": model, "stream": True}
        started = time.monotonic()
        answer, _ = ask(proxy.url + route, body)
        claim = f"killed between the legs, it is answered in {time.monotonic() - started:.1f} s"
        expect(answer == ask(arguments.decode + route, body)[0] != "", claim)
        expect(proxy.metric("retries_total") == 1, "by one plain retry")


if __name__ == "__main__":
    main()
