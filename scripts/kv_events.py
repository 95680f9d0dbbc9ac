#!/usr/bin/env python3
"""Compares predicted with reported cached tokens on one worker, without and with KV events.

The worker needs a small KV pool, --enable-prompt-tokens-details and --kv-events-config, and must
get no other traffic. Each arm has a router and prompts of its own.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from typing import Any

from harness import Router, post, router, soon

PROMPT_TOKENS = 256
# Events take a path of their own, so may come just after the reply.
SETTLE_SECONDS = 0.2


def ask(url: str, prompt: list[int]) -> Any:
    with post(url, {"prompt": prompt, "max_tokens": 1}) as reply:
        return json.load(reply)


def fresh(tokens: int) -> list[int]:
    return random.choices(range(1000, 30000), k=tokens)


def compare(proxy: Router, prompt: list[int]) -> tuple[int, int]:
    """Sends a prompt, and returns its predicted and its reported cached tokens."""
    time.sleep(SETTLE_SECONDS)
    predicted = ask(f"{proxy.admin}/explain", prompt)["workers"][0]["hit"]
    usage = ask(f"{proxy.url}/v1/completions", prompt)["usage"]
    return predicted, usage["prompt_tokens_details"]["cached_tokens"]


def mixed(worker: str, proxy: Router) -> Iterator[tuple[int, int]]:
    """Turns of 8 conversations in a fixed random order. A third go straight to the worker."""
    order = random.Random(0)
    conversations: list[list[int]] = [[] for _ in range(8)]
    for turn in range(60):
        prompt = order.choice(conversations)
        if len(prompt) > PROMPT_TOKENS:
            prompt.clear()
        prompt += fresh(order.randrange(40, 160))
        if turn % 3:
            yield compare(proxy, prompt)
        else:
            ask(f"{worker}/v1/completions", prompt)


def cases(worker: str, proxy: Router, pool: int) -> Iterator[tuple[str, list[int]]]:
    """Prepares each case, and yields a prompt that goes on from the one that it is about."""

    def sent(url: str, tokens: int = PROMPT_TOKENS) -> list[int]:
        prompt = fresh(tokens)
        ask(f"{url}/v1/completions", prompt)
        return prompt

    def crowd(tokens: int) -> None:
        for done in range(0, tokens, PROMPT_TOKENS):
            sent(worker, min(PROMPT_TOKENS, tokens - done))

    yield "sent through the router", sent(proxy.url) + fresh(8)
    yield "sent straight to the worker", sent(worker) + fresh(8)
    prompt = sent(proxy.url)
    crowd(pool - PROMPT_TOKENS // 2)
    yield "partly evicted by other traffic", prompt + fresh(8)
    crowd(pool)
    yield "wholly evicted by other traffic", prompt + fresh(8)


def arm(worker: str, events: bool) -> None:
    with router([worker], *["--kv-events"] * events, log_level="warn") as proxy:
        if events:
            soon(lambda: proxy.metric("kv_events_connected") > 0, "the worker's events are heard")
        print("With events" if events else "Without events")
        print("predicted reported")
        for case, prompt in cases(worker, proxy, int(proxy.metric("kv_tokens"))):
            print("{:9} {:8} ".format(*compare(proxy, prompt)), case, flush=True)
        pairs = list(mixed(worker, proxy))
        errors = [predicted - reported for predicted, reported in pairs]
        print(
            "{:9} {:8} ".format(*map(sum, zip(*pairs, strict=True))),
            f"{len(pairs)} mixed requests: errors from {min(errors)} to {max(errors)},",
            f"mean size {sum(map(abs, errors)) / len(errors):.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worker", help="its URL, such as http://127.0.0.1:8000")
    worker = parser.parse_args().worker.rstrip("/")
    for events in (False, True):
        arm(worker, events)


if __name__ == "__main__":
    main()
