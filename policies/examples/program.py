"""Lets each worker run one long prefill at a time, and holds the others. See docs/own-policy.md."""

import json
import sys
from typing import NotRequired, TypedDict


class Worker(TypedDict):
    id: int
    uncached: int
    pending_prefill: int


class Answer(TypedDict):
    request: int
    scores: list[int]
    send: NotRequired[int]
    decision: NotRequired[str]
    hold: NotRequired[str]


def choose(request: int, workers: list[Worker], long_tokens: int, busy: set[int]) -> Answer:
    scores = [worker["pending_prefill"] + worker["uncached"] for worker in workers]
    best = workers[scores.index(min(scores))]
    is_long = best["uncached"] >= long_tokens
    if is_long and best["id"] in busy:
        return {"request": request, "scores": scores, "hold": "prefill"}
    decision = "long" if is_long else "short"
    return {"request": request, "scores": scores, "send": best["id"], "decision": decision}


def main() -> None:
    long_tokens: int = json.loads(sys.stdin.readline())["parameters"]["long_tokens"]
    long_prefills: dict[int, int] = {}  # The worker of each, by request.
    for message in map(json.loads, sys.stdin):
        match message["type"]:
            case "scene":
                busy = set(long_prefills.values())
                answer = choose(message["request"], message["workers"], long_tokens, busy)
                print(json.dumps(answer), flush=True)
            case "dispatched" if message["uncached"] >= long_tokens:
                long_prefills[message["request"]] = message["worker"]
            case "first_token" | "ended":
                long_prefills.pop(message["request"], None)


if __name__ == "__main__":
    main()
