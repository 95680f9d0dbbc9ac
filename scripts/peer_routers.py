"""Compares leastdelay with real vllm-router and smg, as outside arms over one mock fleet.

Give the folder that holds a virtual environment for each, named after it. Other arguments go to
`warmlane compare`.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from harness import Word, free_port, mocks, running, wait_for, warmlane

WORKERS = 8
# The outside routers keep real time, so the workers and the schedule are each sped up alike.
SPEED = 10
LAUNCH = {"vllm-router": "", "smg": "launch --backend vllm --disable-tokenizer-autoload"}


def main() -> None:
    peers, flags = Path(sys.argv[1]), sys.argv[2:]
    with contextlib.ExitStack() as stack:
        urls = stack.enter_context(mocks(WORKERS, "--speed", SPEED))
        arms: list[Word] = []
        for name, launch in LAUNCH.items():
            port = free_port()
            settings = f"""{launch} --policy cache_aware --log-level error --host 127.0.0.1
                --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"""
            words: list[Word] = [peers / name / "bin" / name, *settings.split()]
            quiet = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}, "stdout": subprocess.DEVNULL}
            stack.enter_context(running([*words, "--worker-urls", *urls], **quiet))
            wait_for(f"http://127.0.0.1:{port}/readiness")
            arms += ["--router", f"{name}=http://127.0.0.1:{port}"]
        # smg refuses token ids.
        ours = "--policy leastdelay,cache_aware --prompt-format text --dispatch-mode thinktime"
        given: list[Word] = [*ours.split(), *arms, "--speed", SPEED, *flags]
        print(warmlane("compare", *given, "--worker-urls", *urls))


if __name__ == "__main__":
    main()
