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
from typing import Any, NamedTuple

from harness import Router, post, router, soon

PROMPT_TOKENS = 256
# Events take a path of their own, so may come just after the reply.
SETTLE_SECONDS = 0.2
# Each is one token in most vocabularies.
WORDS = ["the", "and", "for", "with", "that", "from", "have", "this", "are", "not", "but", "all"]

# A prompt is a list of parts, each with about this many tokens: ids, or the words of a message.
Prompt = list[list[int]]


def next_turn(conversations: list[Prompt], order: random.Random) -> Prompt:
    """Of one of them, which starts afresh if it has grown too long."""
    prompt = order.choice(conversations)
    if sum(map(len, prompt)) > PROMPT_TOKENS:
        prompt.clear()
    prompt.append(fresh(order.randrange(40, 160)))
    return prompt


class Arm(NamedTuple):
    worker: str
    proxy: Router
    is_text: bool

    def ask(self, url: str, prompt: Prompt, route: str = "") -> Any:
        body: dict[str, Any] = {"prompt": [token for part in prompt for token in part]}
        if self.is_text:
            texts = (" ".join(WORDS[token % len(WORDS)] for token in part) for part in prompt)
            body = {"messages": [{"role": "user", "content": text} for text in texts]}
        route = route or ("/v1/chat/completions" if self.is_text else "/v1/completions")
        with post(url + route, body | {"max_tokens": 1}) as reply:
            return json.load(reply)

    def compare(self, prompt: Prompt) -> tuple[int, int]:
        """Sends a prompt, and returns its predicted and its reported cached tokens."""
        time.sleep(SETTLE_SECONDS)
        explained = self.ask(self.proxy.admin, prompt, "/explain")
        usage = self.ask(self.proxy.url, prompt)["usage"]
        # The router's count of a text is an estimate, so its hit is taken as a share.
        share = explained["workers"][0]["hit"] / explained["prompt_tokens"]
        predicted = round(share * usage["prompt_tokens"])
        return predicted, usage["prompt_tokens_details"]["cached_tokens"]

    def mixed(self) -> Iterator[tuple[int, int]]:
        """Turns of 8 conversations in a fixed random order. A third go straight to the worker."""
        order = random.Random(0)
        conversations: list[Prompt] = [[] for _ in range(8)]
        for turn in range(60):
            prompt = next_turn(conversations, order)
            if turn % 3:
                yield self.compare(prompt)
            else:
                self.ask(self.worker, prompt)

    def crowded(self) -> Iterator[tuple[int, int]]:
        """Turns of 3 conversations through the router, between other clients' prompts."""
        order = random.Random(0)
        conversations: list[Prompt] = [[] for _ in range(3)]
        for _ in range(30):
            yield self.compare(next_turn(conversations, order))
            self.crowd(order.randrange(PROMPT_TOKENS))

    def sent(self, url: str, tokens: int = PROMPT_TOKENS) -> Prompt:
        prompt = [fresh(tokens)]
        self.ask(url, prompt)
        return prompt

    def crowd(self, tokens: int) -> None:
        for done in range(0, tokens, PROMPT_TOKENS):
            self.sent(self.worker, min(PROMPT_TOKENS, tokens - done))

    def cases(self) -> Iterator[tuple[str, Prompt]]:
        """Prepares each case, and yields the prompt that it is about."""
        pool = int(self.proxy.metric("kv_tokens"))
        yield "sent through the router", self.sent(self.proxy.url)
        yield "sent straight to the worker", self.sent(self.worker)
        prompt = self.sent(self.proxy.url)
        self.crowd(pool - PROMPT_TOKENS // 2)
        yield "partly evicted by other traffic", prompt
        self.crowd(pool)
        yield "wholly evicted by other traffic", prompt


def fresh(tokens: int) -> list[int]:
    return random.choices(range(1000, 30000), k=tokens)


def run(worker: str, events: bool, is_text: bool) -> None:
    with router([worker], *["--kv-events"] * events, log_level="warn") as proxy:
        if events:
            soon(lambda: proxy.metric("kv_events_connected") > 0, "the worker's events are heard")
        print("With events" if events else "Without events")
        print("predicted reported")
        arm = Arm(worker, proxy, is_text)
        for case, prompt in arm.cases():
            print("{:9} {:8} ".format(*arm.compare([*prompt, fresh(8)])), case, flush=True)
        for name, turns in (("mixed", arm.mixed()), ("crowded", arm.crowded())):
            pairs = list(turns)
            errors = [predicted - reported for predicted, reported in pairs]
            print(
                "{:9} {:8} ".format(*map(sum, zip(*pairs, strict=True))),
                f"{len(pairs)} {name} requests: errors from {min(errors)} to {max(errors)},",
                f"mean size {sum(map(abs, errors)) / len(errors):.1f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worker", help="its URL, such as http://127.0.0.1:8000")
    parser.add_argument("--text", action="store_true", help="send chats in place of token ids")
    given = parser.parse_args()
    for events in (False, True):
        run(given.worker.rstrip("/"), events, given.text)


if __name__ == "__main__":
    main()
