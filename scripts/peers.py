"""Installs and starts the other routers that we measure against."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import Word, free_port, running, wait_for

# Each one's release on PyPI, and the words that start it.
PEERS = {
    "vllm-router": ("0.1.17", ""),
    "smg": ("1.13.0", "launch --backend vllm --disable-tokenizer-autoload"),
}
CACHE_AWARE = ("--policy", "cache_aware")


@contextlib.contextmanager
def peer_router(
    name: str, folder: Path, port: int, workers: list[str], policy: Sequence[str] = CACHE_AWARE
) -> Iterator["subprocess.Popen[str]"]:
    """It runs from a virtual environment of its own in the folder."""
    (version, launch), programs = PEERS[name], folder / name / "bin"
    if not (programs / name).exists():
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        subprocess.run([programs / "pip", "install", "-q", f"{name}=={version}"], check=True)
    settings = f"""{launch} --log-level error --host 127.0.0.1
        --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"""
    words: list[Word] = [programs / name, *settings.split(), *policy]
    words += ["--worker-urls", *workers] if workers else []
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    with running(words, env=offline, stdout=subprocess.DEVNULL) as process:
        wait_for(f"http://127.0.0.1:{port}/readiness")
        yield process
