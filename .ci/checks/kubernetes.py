"""The chart and discovery by Pods, against a real API server and its controllers on loopback.

There is no kubelet, so this plays its part, with a mock worker for each Pod.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import (
    ROOT,
    WARMLANE,
    Router,
    Word,
    expect,
    free_port,
    get,
    post,
    router,
    running,
    soon,
    spawn,
    wait_for,
)

BIN = Path(os.environ["TOOLS"], "k8s/bin")
API_PORT, WORKER_PORT = free_port(), free_port()
WORKERS = "app.kubernetes.io/component=workers"


def run(program: str, *words: Word, given: str | None = None) -> str:
    command = [str(word) for word in (BIN / program, *words)]
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def kubectl(*words: Word, given: str | None = None) -> str:
    return run("kubectl", "--cache-dir", "cache", "--namespace", "llm", *words, given=given)


def render(*values: str) -> str:
    chart = ROOT / "deploy/chart"
    return run(
        "helm",
        "template",
        "lane",
        chart,
        "-n",
        "llm",
        "--kube-version",
        "1.34.0",
        "--set",
        ",".join(values),
    )


def is_ready() -> bool:
    command = [str(BIN / "kubectl"), "get", "--raw", "/readyz"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


@contextlib.contextmanager
def control_plane() -> Iterator["subprocess.Popen[str]"]:
    """In the current folder. Gives the API server's process."""
    token, etcd = secrets.token_hex(16), f"http://127.0.0.1:{free_port()}"
    Path("tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "sa.key", "2048"], capture_output=True, check=True)
    cluster = {
        "server": f"https://127.0.0.1:{API_PORT}",
        "certificate-authority": "certs/apiserver.crt",
    }
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    Path("kubeconfig").write_text(json.dumps(config))
    os.environ["KUBECONFIG"] = str(Path("kubeconfig").resolve())
    with contextlib.ExitStack() as stack:

        def start(program: str, flags: str) -> "subprocess.Popen[str]":
            process = spawn([BIN / program, *flags.split()], stderr=subprocess.DEVNULL)
            # An API server takes many seconds to stop in good order.
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            f"--data-dir etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} "
            f"--listen-peer-urls http://127.0.0.1:{free_port()}",
        )
        server = start(
            "kube-apiserver",
            f"--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            f"--secure-port {API_PORT} --endpoint-reconciler-type none --cert-dir certs "
            "--service-cluster-ip-range 198.51.100.0/24 --token-auth-file tokens.csv "
            "--authorization-mode RBAC --service-account-issuer https://test.invalid "
            "--service-account-key-file sa.key --service-account-signing-key-file sa.key",
        )
        soon(is_ready, "the API server is ready")
        start(
            "kube-controller-manager",
            "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false "
            "--controllers serviceaccount,deployment,replicaset",
        )
        yield server


class Kubelet:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        self.pods: dict[str, tuple[str, subprocess.Popen[str]]] = {}
        self.stopped = 0

    def start(self, name: str) -> None:
        address = next(self.addresses)
        words: list[Word] = [
            WARMLANE,
            "mock",
            "--workers",
            1,
            "--host",
            address,
            "--port",
            WORKER_PORT,
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = self.stack.enter_context(
            running([*words, "--shutdown-timeout-secs", 30], **quiet)
        )
        self.pods[name] = (f"http://{address}:{WORKER_PORT}", process)
        wait_for(f"{self.pods[name][0]}/health")
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": name},
            "target": {"name": "node"},
        }
        kubectl("create", "--validate=false", "-f", "-", given=json.dumps(binding))
        ready = [{"type": "Ready", "status": "True"}]
        status = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": ready,
        }
        kubectl(
            "patch",
            "pod",
            name,
            "--subresource=status",
            "--type=merge",
            "-p",
            json.dumps({"status": status}),
        )

    def stop(self, name: str, served: Router) -> None:
        """Waiting for the router stands in for the preStop sleep."""
        url, process = self.pods.pop(name)
        soon(lambda: url not in serving(served), "a terminating Pod is drained")
        process.terminate()
        process.wait(30)
        kubectl("delete", "--raw", f"/api/v1/namespaces/llm/pods/{name}?gracePeriodSeconds=0")
        self.stopped += 1

    def has_settled(self, served: Router | None, stopped: int) -> bool:
        """Brings its workers into line with the Pods."""
        for pod in json.loads(kubectl("get", "pods", "-l", WORKERS, "-o", "json"))["items"]:
            name, is_terminating = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
            if is_terminating and served and name in self.pods:
                self.stop(name, served)
            elif not is_terminating and name not in self.pods:
                self.start(name)
        return len(self.pods) == 2 and self.stopped == stopped


def serving(served: Router) -> set[str]:
    workers = json.loads(get(f"{served.admin}/status"))["workers"]
    return {worker["url"] for worker in workers if worker["state"] == "serving"}


def failed_lookups(served: Router) -> int:
    lines = get(f"{served.admin}/metrics").splitlines()
    return sum(
        int(line.split()[-1]) for line in lines if "discovery_lookups" in line and '"error"' in line
    )


def stream_until(done: threading.Event, url: str) -> int:
    """Raises an error if any request is lost."""
    sent = 0
    while not done.is_set():
        sent += 1
        body = {"model": "mock", "prompt": secrets.token_hex(50), "max_tokens": 40, "stream": True}
        with post(f"{url}/v1/completions", body) as reply:
            text = reply.read().decode()
        assert text.endswith("data: [DONE]\n\n") and '"error"' not in text, text
    return sent


def check_chart() -> None:
    kubectl("create", "namespace", "llm")
    level = "pod-security.kubernetes.io/warn"
    dry_run = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    kubectl("label", "namespace", "llm", f"{level}=restricted")
    kubectl(*dry_run, given=render("discovery.selector.app=vllm"))
    print("ok   the router and Redis pass a strict dry run at the restricted level")
    own = render("discovery.selector.app=vllm", "redis.url=redis://own:1")
    expect("redis://own:1" in own and "lane-redis" not in own, "a Redis URL replaces the chart's")
    kubectl("label", "namespace", "llm", f"{level}=baseline", "--overwrite")
    scaled = render(
        "workers.enabled=true",
        "podMonitor.enabled=true",
        "autoscaling.enabled=true",
        "autoscaling.prometheusUrl=http://prometheus:9090",
    )
    expect(
        "kind: PodMonitor" in scaled and "max(warmlane_workers_wanted{" in scaled,
        "the PodMonitor and the ScaledObject render",
    )


def install() -> Any:
    """Gives the router's container."""
    chart = render(
        "workers.enabled=true",
        "workers.replicas=2",
        "router.host=127.0.0.1",
        f"discovery.port={WORKER_PORT}",
        # No look-up comes of the interval, so only the watch can keep up with the update.
        "discovery.intervalSecs=3600",
    )
    kubectl("create", "--validate=strict", "--warnings-as-errors", "-f", "-", given=chart)
    Path("token").write_text(kubectl("create", "token", "lane"))
    shutil.copy("certs/apiserver.crt", "ca.crt")
    deployment = json.loads(kubectl("get", "deployment", "lane", "-o", "json"))
    return deployment["spec"]["template"]["spec"]["containers"][0]


def check_router(server: "subprocess.Popen[str]", stack: contextlib.ExitStack) -> None:
    container, kubelet = install(), Kubelet(stack)
    soon(lambda: kubelet.has_settled(None, stopped=0), "the chart's workers run")
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(API_PORT)}
    flags = [*container["args"], "--kubernetes-token-file", "token"]
    served = stack.enter_context(
        router([], *flags, env=os.environ | in_a_pod, stdout=subprocess.DEVNULL)
    )
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        get(served.url + container[probe]["httpGet"]["path"])
    usage = subprocess.check_output([WARMLANE, "help", "serve"], text=True)
    settings = [f"{variable['name']}]" for variable in container["env"]]
    settings += [f" {port['containerPort']}]" for port in container["ports"]]
    expect(
        all(setting in usage for setting in settings), "its variables and ports are the router's"
    )

    done, clients = threading.Event(), stack.enter_context(ThreadPoolExecutor())
    stack.callback(done.set)
    streams = [clients.submit(stream_until, done, served.url) for _ in range(4)]
    kubectl("rollout", "restart", "deployment/lane-workers")
    soon(lambda: kubelet.has_settled(served, stopped=2), "a rolling update replaces both workers")
    new = {url for url, _ in kubelet.pods.values()}
    soon(lambda: serving(served) == new, "the router serves on the new ones")
    expect(failed_lookups(served) == 0, "the chart's Role is enough")
    server.kill()
    for _ in range(5):
        post(f"{served.admin}/reload", {}).close()
    expect(failed_lookups(served) == 5, "look-ups fail without the API server")
    expect(serving(served) == new, "the last list stays")
    done.set()
    sent = sum(stream.result() for stream in streams)
    expect(
        sent > 4 and served.metric("retries_total") == 0,
        f"none of {sent} streams is lost or retried",
    )


def main() -> None:
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(f"127.0.0.{n}" for n in range(1, 10))
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        server = stack.enter_context(control_plane())
        check_chart()
        check_router(server, stack)


main()
