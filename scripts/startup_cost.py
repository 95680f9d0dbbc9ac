"""The CPU time until every worker is ready, which should grow in step with their number."""

import json

from harness import cpu_seconds, get, mocks, print_table, router, soon

RANKS = 125


def cost_of_starting(servers: int) -> float:
    with mocks(servers) as urls, router(urls, "--intra-node-data-parallel-size", RANKS) as proxy:

        def ready() -> int:
            return int(json.loads(get(f"{proxy.url}/readiness"))["ready_workers"])

        soon(lambda: ready() == servers * RANKS, f"{servers * RANKS} workers are ready")
        return cpu_seconds(proxy.process.pid)


def main() -> None:
    costs = {servers * RANKS: cost_of_starting(servers) for servers in (8, 32, 80)}
    rows = ([str(n), f"{cpu:.2f}", f"{cpu / n * 1e3:.2f}"] for n, cpu in costs.items())
    print_table(["Workers", "CPU, s", "Per worker, ms"], rows)


if __name__ == "__main__":
    main()
