"""The router's spans, decoded with OpenTelemetry's own messages, explain a wait and a retry."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from harness import ScriptedWorker, expect, post, router, soon

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SECRET = "xylophone"

exports: list[bytes] = []
# Each attempt's traceparent, and the statuses that the workers are to answer with.
heard: "queue.Queue[str]" = queue.Queue()
statuses: "queue.Queue[int]" = queue.Queue()


class WorkerAndCollector(ScriptedWorker):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            exports.append(body)
            self.answer(200, b"")
            return
        heard.put(self.headers["traceparent"])
        usage = {"prompt_tokens": 9, "completion_tokens": 2}
        self.answer(statuses.get(timeout=60), json.dumps({"choices": [], "usage": usage}).encode())


def values(attributes: Any) -> dict[str, Any]:
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def send_one_that_waits_and_is_retried() -> list[str]:
    """Returns the traceparent of each of its attempts."""
    server = WorkerAndCollector.serving
    with server() as one, server() as other, server() as collector, ThreadPoolExecutor(2) as pool:
        flags = ["--enable-trace", "--otlp-traces-endpoint", collector]
        with router([one, other], *flags, "--max-concurrent-requests", 1) as proxy:
            url, body = f"{proxy.url}/v1/completions", {"model": "m", "prompt": SECRET}
            sent = [pool.submit(post, url, body)]
            heard.get(timeout=60)
            sent.append(pool.submit(post, url, body, {"traceparent": f"00-{TRACE}-{PARENT}-01"}))
            soon(lambda: proxy.metric("queued_requests") == 1, "the second request waits")
            for status in (200, 503, 200):
                statuses.put(status)
            for each in sent:
                each.result().read()
    return [heard.get_nowait() for _ in range(2)]


def main() -> None:
    parents = send_one_that_waits_and_is_retried()
    batches = [
        b for each in exports for b in ExportTraceServiceRequest.FromString(each).resource_spans
    ]
    expect(values(batches[0].resource.attributes)["service.name"] == "warmlane", "it is named")
    everything = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    spans = [span for span in everything if span.trace_id.hex() == TRACE]
    spans.sort(key=lambda span: span.start_time_unix_nano)
    names = [span.name.removeprefix("warmlane.") for span in spans]
    expect(names == ["request", "wait", "attempt", "attempt"], f"the client's trace has {names}")
    expect(len(everything) == 6, "a request with no traceparent starts a trace of its own")
    request, wait, failed, served = spans
    expect(request.parent_span_id.hex() == PARENT, "the request is a child of the client's span")
    expect(
        all(
            child.parent_span_id == request.span_id
            and child.end_time_unix_nano <= request.end_time_unix_nano
            for child in spans[1:]
        ),
        "its wait and its attempts lie within it",
    )
    expect(
        parents == [f"00-{TRACE}-{span.span_id.hex()}-01" for span in (failed, served)],
        "each worker's traceparent is a child of its attempt",
    )
    expect(list(values(wait.attributes)) == ["warmlane.wait.queue_ms"], "the wait says what for")
    errors = [span.status.code == Status.STATUS_CODE_ERROR for span in spans]
    expect(errors == [False, False, True, False], "only the failed attempt is an error")
    expect(
        (request.kind, served.kind) == (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT),
        "the request is a server's span, and an attempt a client's",
    )
    told = values(request.attributes)
    expect(
        (told["http.response.status_code"], told["gen_ai.usage.output_tokens"]) == (200, 2),
        f"the request has its status and usage: {told}",
    )
    expect(SECRET.encode() not in b"".join(exports), "no span has the prompt")


if __name__ == "__main__":
    main()
