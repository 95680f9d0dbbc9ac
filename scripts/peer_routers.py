"""Compares leastdelay with real vllm-router and smg, as outside arms over one mock fleet.

The first argument is the folder where they are, or are to be installed. The others go to
`warmlane compare`.
"""

import contextlib
import sys
from pathlib import Path

from harness import Word, free_port, mocks, warmlane
from peers import PEERS, peer_router

WORKERS = 8
# The outside routers keep real time, so the workers and the schedule are each sped up alike.
SPEED = 10


def main() -> None:
    peers, flags = Path(sys.argv[1]), sys.argv[2:]
    with contextlib.ExitStack() as stack:
        urls = stack.enter_context(mocks(WORKERS, "--speed", SPEED))
        arms: list[Word] = []
        for name in PEERS:
            port = free_port()
            stack.enter_context(peer_router(name, peers, port, urls))
            arms += ["--router", f"{name}=http://127.0.0.1:{port}"]
        # smg refuses token ids.
        ours = "--policy leastdelay,cache_aware --prompt-format text --dispatch-mode thinktime"
        given: list[Word] = [*ours.split(), *arms, "--speed", SPEED, *flags]
        print(warmlane("compare", *given, "--worker-urls", *urls))


if __name__ == "__main__":
    main()
