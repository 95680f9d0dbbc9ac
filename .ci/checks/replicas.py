"""Replicas share one picture through a real Redis, and survive its death and one another's."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import (
    Router,
    Word,
    expect,
    free_port,
    get,
    mocks,
    post,
    router,
    running,
    soon,
    warmlane,
)

PASSWORD = "not-for-logs"
SECRET = "xylophone"
CHATS = 8


class Replica(Router):
    def open(self, path: str, body: dict[str, Any]) -> Any:
        return post(self.url + path, body)

    def worker_of(self, reply: Any) -> str:
        """By its URL, since each replica has the workers in an order of its own."""
        workers = json.loads(get(f"{self.admin}/workers"))["workers"]
        return str(workers[int(reply.headers["x-warmlane-worker"])]["url"])

    def chat(self, number: int, turns: int, tokens: int = 3) -> Any:
        texts = [f"{SECRET} {number} {turn} " * 200 for turn in range(turns)]
        messages = [{"role": "user", "content": text} for text in texts]
        body = {"messages": messages, "stream": True, "max_tokens": tokens}
        return self.open("/v1/chat/completions", body)

    def finish(self, reply: Any) -> str:
        with reply:
            assert reply.read().endswith(b"[DONE]\n\n")
        return self.worker_of(reply)

    def serves(self, turns: int) -> list[str]:
        return [self.finish(self.chat(number, turns)) for number in range(CHATS)]


@contextlib.contextmanager
def replica(workers: list[str], redis_port: int) -> Iterator[Replica]:
    url = f"redis://:{PASSWORD}@127.0.0.1:{redis_port}"
    with router(workers, "--redis-url", url, log_level="info", stderr=subprocess.PIPE) as started:
        yield Replica(*started)
    assert started.process.stderr
    log = started.process.stderr.read()
    expect("redis=" in log and PASSWORD not in log, "the log names Redis without its password")


def redis_cli(port: int, *words: str) -> "subprocess.CompletedProcess[bytes]":
    client = ["redis-cli", "-p", str(port), "--no-auth-warning", "-a", PASSWORD]
    return subprocess.run([*client, *words], capture_output=True, check=False)


@contextlib.contextmanager
def redis(port: int) -> Iterator["subprocess.Popen[str]"]:
    """Once it listens, so that no later server is given its port."""
    words: list[Word] = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running([*words, "--requirepass", PASSWORD], stdout=subprocess.DEVNULL) as server:
        soon(lambda: redis_cli(port, "PING").returncode == 0, "Redis answers")
        yield server


def await_sharing(first: Replica, second: Replica) -> None:
    states = [(each, name) for each in (first, second) for name in ("sharing_up", "sharing_peers")]
    soon(lambda: all(each.metric(name) == 1 for each, name in states), "both replicas share")


def conversations_continue(first: Replica, second: Replica) -> list[str]:
    # They overlap, so that load spreads them.
    opened = [first.chat(number, 1, tokens=60) for number in range(CHATS)]
    homes = [first.finish(reply) for reply in opened]
    expect(len(set(homes)) > 1, "the first turns went to several workers")
    soon(lambda: second.metric("in_flight_requests") == 0, "the other replica saw them end")
    expect(second.serves(2) == homes, "each conversation went on there, through the other replica")
    return homes


def responses_continue(first: Replica, second: Replica) -> None:
    made = []
    for number in range(4):
        with first.open("/v1/responses", {"input": f"{number}", "max_output_tokens": 2}) as reply:
            made.append((json.load(reply)["id"], first.worker_of(reply)))
    # Updates are read in order, so a replica that knows of later requests knows of these.
    with first.chat(CHATS, 1, tokens=5000), first.chat(CHATS + 1, 1, tokens=5000):
        soon(lambda: second.metric("in_flight_requests") == 2, "the other replica caught up")
    for response, worker in made:
        follow_up = {"input": "more", "previous_response_id": response, "max_output_tokens": 2}
        with second.open("/v1/responses", follow_up) as later:
            expect(second.worker_of(later) == worker, "a follow-up found its worker")


@contextlib.contextmanager
def under_load(survivor: Replica) -> Iterator[None]:
    stop, numbers, outcomes = threading.Event(), itertools.count(100), Counter[str]()

    def client() -> None:
        while not stop.is_set():
            try:
                survivor.finish(survivor.chat(next(numbers), 1, tokens=10))
                outcomes["served"] += 1
            except (OSError, AssertionError) as error:
                outcomes[repr(error)] += 1

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            yield
        finally:
            stop.set()
    for each in clients:
        each.result()
    expect(list(outcomes) == ["served"], f"no request failed on the survivor: {dict(outcomes)}")


def held_requests_take_turns() -> None:
    """One worker, busy with a prefill of some seconds, and another held at each replica."""
    port = free_port()
    with (
        redis(port),
        # It must come free before the longest wait for a prefill, at which both would rightly go.
        mocks(1, "--speed", 2) as workers,
        replica(workers, port) as first,
        replica(workers, port) as second,
        ThreadPoolExecutor(3) as pool,
    ):
        await_sharing(first, second)

        def prefill(through: Replica, token: int) -> None:
            body = {"prompt": [token] * 50_000, "stream": True, "max_tokens": 1}
            through.finish(through.open("/v1/completions", body))

        sent = [pool.submit(prefill, first, 1000)]
        soon(lambda: second.metric("in_flight_requests") == 1, "both replicas see the prefill")
        sent += [pool.submit(prefill, first, 1001), pool.submit(prefill, second, 1002)]

        def holding() -> float:
            return first.metric("held_requests") + second.metric("held_requests")

        soon(lambda: holding() == 2, "each replica holds a request")
        soon(lambda: holding() < 2, "one is released")
        time.sleep(0.5)
        expect(holding() == 1, "the other stays held, though it saw the same worker come free")
        for each in sent:
            each.result()


def sharing_recovers_from_a_flush() -> None:
    """After a flush, entries may be numbered from before the last one that a replica has read."""
    port = free_port()
    with (
        redis(port),
        mocks(1) as workers,
        replica(workers, port) as first,
        replica(workers, port) as second,
    ):
        await_sharing(first, second)
        in_an_hour = f"{int(time.time() + 3600) * 1000}-0"
        junk = ["v5", "junk", "responses", "junk"]
        redis_cli(port, "XADD", "warmlane:facts", in_an_hour, *junk).check_returncode()
        soon(lambda: second.metric("sharing_errors_total") == 1, "an entry from the future is read")
        redis_cli(port, "FLUSHALL").check_returncode()
        with first.chat(0, 1, tokens=5000):
            soon(lambda: second.metric("in_flight_requests") == 1, "facts pass after a flush")
        await_sharing(first, second)


def recordings_join() -> None:
    """Each replica has a key of its own to begin with, as on separate hosts."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redis(port))
        workers = stack.enter_context(mocks(1, "--speed", 20))

        def recording(name: str) -> Replica:
            flags = ["--redis-url", f"redis://:{PASSWORD}@127.0.0.1:{port}"]
            flags += ["--record", f"{folder}/{name}.jsonl"]
            state = os.environ | {"XDG_STATE_HOME": f"{folder}/.{name}"}
            return Replica(*stack.enter_context(router(workers, *flags, env=state)))

        both = [recording("first")]
        redis_cli(port, "FLUSHALL").check_returncode()
        soon(
            lambda: redis_cli(port, "EXISTS", "warmlane:record-key").stdout.strip() == b"1",
            "a Redis that has lost the recordings' key is given it again",
        )
        both.append(recording("second"))
        for turn in range(6):
            both[turn % 2].serves(turn + 1)
        soon(
            lambda: sum(each.metric("recorded_requests_total") for each in both) == 6 * CHATS,
            "every turn is recorded",
        )
        stats = json.loads(warmlane("trace", "stats", folder, "--json"))
        expect(stats["sessions"] == CHATS, f"they read as {stats['sessions']} conversations")
        expect(stats["apc_ceiling"] > 0.69, f"{stats['apc_ceiling']:.3f} is reused, of 15 in 21")


def main() -> None:
    recordings_join()
    held_requests_take_turns()
    sharing_recovers_from_a_flush()
    port = free_port()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(redis(port))
        workers = stack.enter_context(mocks(4))
        first = stack.enter_context(replica(workers, port))
        with replica(workers[::-1], port) as second:
            await_sharing(first, second)
            homes = conversations_continue(first, second)
            responses_continue(first, second)

        second = stack.enter_context(replica(workers[::-1], port))
        expect(second.serves(3) == homes, "a restarted replica caught up before it served")
        stored = redis_cli(port, "XRANGE", "warmlane:facts", "-", "+").stdout
        expect(len(stored) > 1000 and SECRET.encode() not in stored, "Redis holds no prompt text")

        with under_load(first):
            server.send_signal(signal.SIGSTOP)
            soon(lambda: first.metric("sharing_up") == 0, "a hung Redis shows in the metrics")
            server.send_signal(signal.SIGCONT)
            await_sharing(first, second)
            server.kill()
            soon(lambda: first.metric("sharing_up") == 0, "a dead Redis shows in the metrics")
            stack.enter_context(redis(port))
            await_sharing(first, second)

            stack.enter_context(second.chat(99, 1, tokens=5000))
            # Time for the survivor to hear of it, which its own clients' load hides.
            time.sleep(0.5)
            second.process.kill()
            soon(lambda: first.metric("sharing_peers") == 0, "a killed replica is missed")
        soon(lambda: first.metric("in_flight_requests") == 0, "the dead replica's load expired")


if __name__ == "__main__":
    main()
