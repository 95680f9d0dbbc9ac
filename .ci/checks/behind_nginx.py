"""The official clients complete streams that wait for several of a real nginx's read timeouts."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai

from harness import ROOT, expect, free_port, metric, mocks, router, running, soon, wait_for

READ_TIMEOUT = 2
THREE_TOKENS = " tok tok tok"
# Everything else is nginx's default, its buffering included.
NGINX = """daemon off; pid nginx.pid; events {{}}
http {{ access_log off; client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path cgi;
  uwsgi_temp_path uwsgi; scgi_temp_path scgi; client_body_buffer_size 1m;
  server {{ listen 127.0.0.1:{port};
    location / {{ proxy_pass {upstream}; proxy_read_timeout {timeout}s; }} }} }}"""


@contextlib.contextmanager
def nginx(upstream: str) -> Iterator[str]:
    program, port = shutil.which("nginx") or "/usr/sbin/nginx", free_port()
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "nginx.conf")
        settings.write_text(NGINX.format(port=port, upstream=upstream, timeout=READ_TIMEOUT))
        with running([program, "-e", "/dev/null", "-p", folder, "-c", settings]):
            wait_for(f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}"


def openai_at(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def chat(url: str, text: str, tokens: int = 3) -> str:
    chunks = openai_at(url).chat.completions.create(
        model="mock", messages=[{"role": "user", "content": text}], max_tokens=tokens, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def response(url: str, text: str) -> str:
    with openai_at(url).responses.stream(model="mock", input=text, max_output_tokens=3) as stream:
        return stream.get_final_response().output_text


def message(url: str, text: str) -> str:
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=120)
    asked: list[anthropic.types.MessageParam] = [{"role": "user", "content": text}]
    with client.messages.stream(model="mock", messages=asked, max_tokens=3) as stream:
        return "".join(stream.text_stream)


APIS: list[Callable[[str, str], str]] = [chat, response, message]


def long_prompt(name: str) -> str:
    """About 8 s of prefill."""
    return f"{name:>15} " * 13_000


def timed(api: Callable[[str, str], str], url: str) -> tuple[str, float]:
    started = time.monotonic()
    return api(url, long_prompt(api.__name__)), time.monotonic() - started


def error_of(api: Callable[[str, str], str], url: str, text: str) -> str:
    try:
        return f"no error, but {api(url, text)!r}"
    except (openai.APIError, anthropic.APIError) as error:
        return str(error)


def main() -> None:
    window = ("--retry-window-secs", READ_TIMEOUT / 2)
    with (
        mocks(1, "--profile", ROOT / "profiles/h20.toml") as workers,
        ThreadPoolExecutor(4) as pool,
    ):
        with router(workers, *window) as proxy, nginx(proxy.url) as url:
            streams = [pool.submit(timed, api, url) for api in APIS]
            soon(lambda: metric(f"{proxy.admin}/metrics", "held_requests") > 0, "some are held")
            for api, stream in zip(APIS, streams, strict=True):
                text, waited = stream.result()
                holds = text == THREE_TOKENS and waited > 3 * READ_TIMEOUT
                expect(holds, f"a {api.__name__} stream completes after {waited:.0f} s")

        impatient = router(workers, *window, "--first-token-timeout-secs", 5)
        with impatient as proxy, nginx(proxy.url) as url:
            errors = [
                pool.submit(error_of, api, url, long_prompt(f"late {n}"))
                for n, api in enumerate(APIS)
            ]
            for api, error in zip(APIS, errors, strict=True):
                cause = "--first-token-timeout-secs"
                expect(cause in error.result(), f"a late error is raised by a {api.__name__}")

        with router(workers, "--retry-window-secs", 50) as proxy, nginx(proxy.url) as url:
            expect("504" in error_of(chat, url, long_prompt("silent")), "nginx does cut a silence")


if __name__ == "__main__":
    main()
