"""The systemd unit verifies, and its command reads its config and key without being root.

No systemd runs here, so this plays its part. /etc and the rest lie under a temporary folder.
"""

import configparser
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

from harness import ROOT, WARMLANE, expect, free_port, get, mocks, running, soon, wait_for

# It stands in for the user `warmlane`, so that none has to be made.
NOBODY = 65534
UNIT = (ROOT / "deploy/warmlane.service").read_text()


def under(root: Path, text: str) -> str:
    for folder in ("/etc/warmlane", "/usr/local/bin", "/var/lib/warmlane"):
        text = text.replace(folder, f"{root}{folder}")
    return text


def install(root: Path, worker: str, port: int, admin_port: int) -> None:
    """With the example settings, their TLS and recording turned on, and a key for root alone."""
    for folder in ("etc/warmlane", "usr/local/bin"):
        (root / folder).mkdir(parents=True)
    shutil.copy(WARMLANE, root / "usr/local/bin/warmlane")
    (root / "warmlane.service").write_text(under(root, UNIT))
    settings = (ROOT / "deploy/warmlane.toml").read_text()
    for old, new in {
        '"http://127.0.0.1:8000", "http://127.0.0.1:8001"': f'"{worker}"',
        "port = 30000": f"port = {port}",
        "port = 29000": f"port = {admin_port}",
        "# tls_": "tls_",
        "# record": "record",
    }.items():
        assert old in settings, old
        settings = settings.replace(old, new)
    (root / "etc/warmlane/warmlane.toml").write_text(under(root, settings))
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=router "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out chain.pem"
    )
    subprocess.run(certify.split(), cwd=root / "etc/warmlane", capture_output=True, check=True)


def follow_the_units_advice(root: Path) -> None:
    advice = next(line for line in UNIT.splitlines() if "useradd" in line)
    for command in under(root, advice).split(" && ")[1:]:
        subprocess.run(command.replace("root:warmlane", f"root:{NOBODY}").split(), check=True)


def as_systemd_would(root: Path) -> tuple[list[str], dict[str, Any]]:
    """The unit's command, and the options to start it with."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(root / "warmlane.service")
    service = unit["Service"]
    expect(service["User"] == "warmlane", "it runs as the user that its advice names")
    state = root / "var/lib" / service["StateDirectory"]
    state.mkdir(parents=True)
    os.chown(state, NOBODY, NOBODY)
    options = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}
    return shlex.split(service["ExecStart"]), {**options, "env": {"STATE_DIRECTORY": str(state)}}


def main() -> None:
    if os.geteuid() != 0:
        print("skipped: only root can start a process as another user")
        return
    with tempfile.TemporaryDirectory() as folder, mocks(1, "--speed", 100) as workers:
        root = Path(folder)
        root.chmod(0o755)
        port = free_port()
        admin_port = free_port()
        admin = f"http://127.0.0.1:{admin_port}"
        install(root, workers[0], port, admin_port)
        verify = ["systemd-analyze", "verify", str(root / "warmlane.service")]
        said = subprocess.run(verify, capture_output=True, text=True, check=False)
        # A misspelt key is only warned of.
        expect(not said.returncode and not said.stderr, f"systemd finds no fault {said.stderr}")

        command, options = as_systemd_would(root)
        said = subprocess.run(command, capture_output=True, text=True, timeout=30, **options)
        expect("key.pem" in said.stderr, "a key that only root can read stops it, and is named")
        follow_the_units_advice(root)
        with running(command, stderr=subprocess.DEVNULL, **options) as process:
            wait_for(f"{admin}/metrics")
            trust = ssl.create_default_context(cafile=root / "etc/warmlane/chain.pem")
            body = b'{"model": "mock", "prompt": "hello", "max_tokens": 2}'
            url = f"https://127.0.0.1:{port}/v1/completions"
            request = urllib.request.Request(url, body, {"content-type": "application/json"})
            with urllib.request.urlopen(request, timeout=30, context=trust) as reply:
                expect(b'"choices"' in reply.read(), "with the unit's modes, it serves over TLS")
            process.send_signal(signal.SIGHUP)
            reloaded = 'warmlane_reloads_total{outcome="ok"} 1'
            soon(lambda: reloaded in get(f"{admin}/metrics"), "a reload reads both files again")
        expect(process.returncode == 0, "SIGTERM ends it in good order")
        state = root / "var/lib/warmlane"
        expect(
            (state / "traffic.jsonl").stat().st_size > 0 and (state / ".keys/record-key").exists(),
            "its recording and that file's key are in its state directory",
        )


if __name__ == "__main__":
    main()
