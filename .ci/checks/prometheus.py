"""promtool accepts our metrics and deploy files, and a real Prometheus scrapes the proxy."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from harness import (
    ROOT,
    WARMLANE,
    Word,
    expect,
    free_port,
    get,
    mocks,
    post,
    read_json,
    running,
    soon,
    wait_for,
)

DEPLOY = ROOT / "deploy"


def promtool(*words: Word, page: str = "") -> None:
    command = ["promtool", *map(str, words)]
    done = subprocess.run(command, input=page, text=True, check=False)
    expect(done.returncode == 0, " ".join(command[:3]))


def stream_once(proxy: str) -> None:
    body = {"prompt": "word " * 1000, "stream": True, "stream_options": {"include_usage": True}}
    post(f"{proxy}/v1/completions", body).read()


def write_config(folder: Path, target: str) -> Path:
    """The shipped config, pointed at our proxy and made quicker."""
    shutil.copy(DEPLOY / "alerts.yml", folder)
    config = (DEPLOY / "prometheus.yml").read_text()
    assert "127.0.0.1:29000" in config
    path = folder / "prometheus.yml"
    path.write_text(config.replace("127.0.0.1:29000", target).replace("15s", "1s"))
    return path


def check_server(server: str, proxy: str, admin: str, settings: Path) -> None:
    def api(path: str) -> Any:
        return json.loads(get(f"{server}/api/v1/{path}"))["data"]

    def query(text: str) -> list[float]:
        text = text.replace("$instance", ".*").replace("$__rate_interval", "1m")
        found = api(f"query?query={urllib.parse.quote(text)}")["result"]
        return [float(series["value"][1]) for series in found]

    soon(lambda: query('up{job="warmlane"}') == [1], "Prometheus scrapes the proxy")
    stream_once(proxy)
    settings.write_text("not TOML")
    for refused in (f"{proxy}/nowhere", f"{admin}/reload"):
        with contextlib.suppress(urllib.error.HTTPError):
            post(refused, {})
    soon(lambda: query('sum(warmlane_requests_total{outcome="ok"})') == [2], "it counts requests")
    soon(lambda: "WarmlaneReloadFailed" in str(api("alerts")), "a failed reload raises its alert")
    expect(len(api("alerts")["alerts"]) == 1, "nothing else raises one")
    soon(
        lambda: {rule["health"] for rule in api("rules")["groups"][0]["rules"]} == {"ok"},
        "every rule runs",
    )
    for panel in read_json(DEPLOY / "grafana-dashboard.json")["panels"]:
        answered = all(query(target["expr"]) for target in panel["targets"])
        expect(answered, f"the dashboard has data for: {panel['title']}")


def main() -> None:
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("test", "rules", DEPLOY / "alerts.test.yml")
    with tempfile.TemporaryDirectory() as name, mocks(2, "--speed", 10) as urls:
        folder = Path(name)
        nvml, settings = folder / "nvml.so", folder / "warmlane.toml"
        stand_in = ROOT / "tests/nvml_stand_in.c"
        subprocess.run(["cc", "-shared", "-fPIC", stand_in, "-o", nvml], check=True)
        settings.write_text(f"worker_urls = {json.dumps(urls)}\ngpus = [0, 1]")
        port, admin_port, server_port = free_port(), free_port(), free_port()
        proxy, admin, server = (f"http://127.0.0.1:{p}" for p in (port, admin_port, server_port))
        serve: list[Word] = [WARMLANE, "serve", "--config", settings, "--nvml-library", nvml]
        serve += ["--port", port, "--prometheus-port", admin_port, "--record", folder / "trace"]
        prometheus = [
            "prometheus",
            f"--config.file={write_config(folder, f'127.0.0.1:{admin_port}')}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{server_port}",
            "--log.level=error",
        ]
        with running(serve), running(prometheus):
            wait_for(f"{proxy}/readiness")
            stream_once(proxy)
            promtool("check", "metrics", page=get(f"{admin}/metrics"))
            wait_for(f"{server}/-/ready")
            check_server(server, proxy, admin, settings)


if __name__ == "__main__":
    main()
