"""Records the KV events of vLLM's own scheduler for each layout of layers, in tests/vllm_events.

It needs vLLM 0.36, but no GPU. Each file is a gzipped msgpack list of requests, served one at a
time. A request is its messages (a token id, and how often that is repeated), its session id, its
cached tokens and the payloads that it caused.
"""

import gzip
import math
import random
from collections.abc import Iterator
from types import SimpleNamespace

import msgspec
import numpy as np

from harness import ROOT
from scheduler_accuracy import MODELS, Model
from timed_vllm import Worker

# Pools that keep some of the conversations, and not all.
POOL_TOKENS = {
    "qwen3-30b": 24_000,
    "gpt-oss-120b": 32_000,
    "gemma-4-26b": 150_000,
    "qwen3.5-27b": 56_000,
}
PROFILE = {"max_model_len": 12_000, "step_tokens": 2048, "max_sequences": 8}
NO_TIME = {"front": 0, "front_per_token": 0}
SYSTEM_PROMPT = (1, 2600)
REQUESTS = 70

Message = tuple[int, int]


def turns(draw: random.Random) -> Iterator[tuple[list[Message], str | None]]:
    """Six conversations, of which two have no tags. One turn in eight replaces its last message."""
    conversations: list[list[Message]] = [[] for _ in range(6)]
    for turn in range(REQUESTS):
        which = draw.randrange(len(conversations))
        messages = conversations[which]
        if not messages or sum(length for _, length in messages) > 9000:
            messages[:] = [SYSTEM_PROMPT]
        elif draw.random() < 1 / 8:
            messages.pop()
        messages.append((2 + turn, draw.randrange(100, 2400)))
        yield list(messages), f"warmlane-{turn:016x}" if which >= 2 else None


def serve(model: Model, pool_tokens: int) -> Iterator[object]:
    worker = Worker(PROFILE | NO_TIME | {"kv_tokens": pool_tokens}, model.layers, kv_events=True)
    payloads: list[bytes] = []
    worker.scheduler.kv_event_publisher = SimpleNamespace(
        publish=lambda batch: payloads.append(msgspec.msgpack.encode(batch))
    )
    draw = random.Random(0)
    for messages, session in turns(draw):
        ids, lengths = zip(*messages, strict=True)
        prompt = np.array(ids, np.int32).repeat(lengths)
        reply = worker.submit(worker.gpu_free_s, prompt, draw.randrange(1, 200), session)
        worker.advance(math.inf)
        yield messages, session, reply.cached_tokens, list(payloads)
        payloads.clear()


def main() -> None:
    for name, pool_tokens in POOL_TOKENS.items():
        packed = msgspec.msgpack.encode(list(serve(MODELS[name], pool_tokens)))
        (ROOT / f"tests/vllm_events/{name}.msgpack.gz").write_bytes(gzip.compress(packed, mtime=0))


if __name__ == "__main__":
    main()
