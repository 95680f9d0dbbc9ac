"""Codex and the official OpenAI and Anthropic clients work through the proxy, streamed and not."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import anthropic
import openai

from harness import ROOT, WARMLANE, ScriptedWorker, Word, expect, router, running

KEY = "client-key"
MODEL = "mock"
THREE_TOKENS = " tok tok tok"
QUESTION = "Why is the sky blue? " * 200
NODE_MODULES = Path(os.environ["TOOLS"], "node/node_modules")
CAPTURED_TEXT = "Hello! How"
TOO_LONG = "This model's maximum context length is 8192 tokens."
# Its idle limit is shorter than the worker's wait, and it is kept from calling any other host.
CODEX = """model = "m"
model_provider = "warmlane"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}
[model_providers.warmlane]
name = "warmlane"
base_url = "{url}/v1"
wire_api = "responses"
stream_idle_timeout_ms = 1500
stream_max_retries = 1
"""


def raises(kind: type[Exception], call: Callable[[], object], cause: str) -> None:
    try:
        call()
    except kind as error:
        expect(cause in str(error), f"{kind.__module__}.{kind.__name__} says: {cause}")
    else:
        expect(False, f"{kind.__name__} is raised")


@contextlib.contextmanager
def fleet(workers: int) -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    """The proxy's URL, and the process of its workers."""
    words: list[Word] = [WARMLANE, "mock", "--port", 0, "--workers", workers]
    with running(words, stdout=subprocess.PIPE) as mock:
        assert mock.stdout
        urls = [mock.stdout.readline().strip() for _ in range(workers)]
        with router(urls, "--client-api-keys", KEY) as proxy:
            yield proxy.url, mock


def openai_at(url: str, key: str = KEY) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=30)


def anthropic_at(url: str, key: str = KEY) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=30)


def check_completions(client: openai.OpenAI) -> None:
    whole = client.completions.create(model=MODEL, prompt="Hi", max_tokens=3)
    expect(whole.choices[0].text == THREE_TOKENS, "a completion")
    chunks = client.completions.create(model=MODEL, prompt=[1, 2, 3], max_tokens=3, stream=True)
    expect("".join(c.choices[0].text for c in chunks) == THREE_TOKENS, "a streamed completion")


def check_chat(client: openai.OpenAI) -> None:
    chat = client.chat.completions
    whole = chat.create(model=MODEL, messages=[{"role": "user", "content": QUESTION}], max_tokens=3)
    expect(whole.choices[0].message.content == THREE_TOKENS, "a chat")
    *chunks, last = chat.create(
        model=MODEL,
        messages=[{"role": "user", "content": QUESTION}],
        max_tokens=3,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    expect(text == THREE_TOKENS, "a streamed chat")
    details = last.usage and last.usage.prompt_tokens_details
    expect(bool(details and details.cached_tokens), "its repeat found the worker's cache")


def check_responses(client: openai.OpenAI) -> None:
    whole = client.responses.create(model=MODEL, input="Hi", max_output_tokens=3)
    expect(whole.output_text == THREE_TOKENS, "a response")
    with client.responses.stream(model=MODEL, input="Hi", max_output_tokens=3) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        final = stream.get_final_response().output_text
    expect(text == final == THREE_TOKENS, "a streamed response")


def check_messages(client: anthropic.Anthropic) -> None:
    asked: list[anthropic.types.MessageParam] = [{"role": "user", "content": QUESTION}]
    whole = client.messages.create(model=MODEL, system="Be brief", messages=asked, max_tokens=3)
    expect([b.text for b in whole.content if b.type == "text"] == [THREE_TOKENS], "a message")
    with client.messages.stream(model=MODEL, system="Be brief", messages=asked, max_tokens=3) as s:
        expect("".join(s.text_stream) == THREE_TOKENS, "a streamed message")
        cached = s.get_final_message().usage.cache_read_input_tokens
    expect(bool(cached), "its repeat found the worker's cache")


def check_refusals(url: str) -> None:
    raises(openai.AuthenticationError, openai_at(url, "wrong").models.list, "API key")
    completions = openai_at(url).completions
    raises(openai.NotFoundError, lambda: completions.create(model="x", prompt="Hi"), "`x`")
    raises(openai.BadRequestError, lambda: completions.create(model=MODEL, prompt=""), "prompt")
    messages = anthropic_at(url, "wrong").messages
    raises(
        anthropic.AuthenticationError,
        lambda: messages.create(model=MODEL, messages=[], max_tokens=1),
        "API key",
    )


def check_broken_streams() -> None:
    """A reply cut short must raise, or a program would take it for the whole answer."""
    with fleet(1) as (url, mock):
        client, long = openai_at(url), 100_000
        chat = client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": "Hi"}], max_tokens=long, stream=True
        )
        response = client.responses.create(
            model=MODEL, input="Hi", max_output_tokens=long, stream=True
        )
        message = anthropic_at(url).messages.create(
            model=MODEL, messages=[{"role": "user", "content": "Hi"}], max_tokens=long, stream=True
        )
        mock.kill()

        def breaks(kind: type[Exception], stream: Iterable[object]) -> None:
            raises(kind, lambda: list(stream), "broke off")

        breaks(openai.APIError, chat)
        breaks(openai.APIError, response)
        breaks(anthropic.APIStatusError, message)


class LateWorker(ScriptedWorker):
    """It answers after the router's own 200, with a real vLLM's stream or the error asked for."""

    bodies: ClassVar[list[bytes]] = []

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.bodies.append(body)
        for status, message in [
            (400, TOO_LONG),
            (422, "Unknown tool"),
            (429, "Wait"),
            (503, "No room"),
        ]:
            if f"fail-{status}".encode() in body:
                time.sleep(0.6)
                return self.answer(status, json.dumps({"error": {"message": message}}).encode())
        time.sleep(3)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write((ROOT / "tests/captures/responses-stream.sse").read_bytes())


def output_of(words: list[str | Path], **environment: str) -> str:
    done = subprocess.run(
        words,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    return done.stdout + done.stderr


def python_helper(url: str, text: str) -> str:
    try:
        with openai_at(url).responses.stream(model="m", input=text) as stream:
            return stream.get_final_response().output_text
    except openai.APIError as error:
        return f"APIError: {error.message}"


def node_helper(url: str, text: str) -> str:
    script = Path(__file__).with_name("stream_helper.cjs")
    return output_of(["node", script, f"{url}/v1", text], NODE_PATH=str(NODE_MODULES))


def codex(url: str, text: str) -> str:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(CODEX.format(url=url))
        program = NODE_MODULES / ".bin/codex"
        return output_of(
            [program, "exec", "--skip-git-repo-check", "-C", home, text], CODEX_HOME=home
        )


def check_late_responses() -> None:
    """A Responses stream that waits past the router's own 200, and then ends well or badly."""
    flags = ["--retry-window-secs", "0.2", "--disable-retries"]
    with LateWorker.serving() as worker, router([worker], *flags) as proxy:
        for client, text, words, sends in [
            (python_helper, "Hi", CAPTURED_TEXT, 1),
            (python_helper, "fail-400", f"APIError: {TOO_LONG}", 1),
            (node_helper, "Hi", CAPTURED_TEXT, 1),
            (node_helper, "fail-400", f"APIError: {TOO_LONG}", 1),
            (codex, "Hi", CAPTURED_TEXT, 1),
            (codex, "fail-400", "context window", 1),
            (codex, "fail-422", "Unknown tool", 1),
            (codex, "fail-429", "Wait", 2),
            (codex, "fail-503", "No room", 2),
        ]:
            LateWorker.bodies.clear()
            said = client(proxy.url, text)
            holds = words in said and len(LateWorker.bodies) == sends
            seen = "" if holds else f", but sent {len(LateWorker.bodies)} and said {said}"
            expect(
                holds, f"{client.__name__} sends {text!r} {sends} times and says {words!r}{seen}"
            )


def main() -> None:
    # OpenAI has deprecated plain completions, which vLLM still serves.
    warnings.simplefilter("ignore", DeprecationWarning)
    print(f"openai {openai.__version__}, anthropic {anthropic.__version__}")
    with fleet(4) as (url, _):
        client = openai_at(url)
        expect([model.id for model in client.models.list()] == [MODEL], "one list of models")
        check_completions(client)
        check_chat(client)
        check_responses(client)
        check_messages(anthropic_at(url))
        check_refusals(url)
    check_broken_streams()
    check_late_responses()


if __name__ == "__main__":
    main()
