"""The official OpenAI and Anthropic clients work through the proxy, streamed and not."""

import contextlib
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator

import anthropic
import openai

from harness import WARMLANE, Word, expect, router, running

KEY = "client-key"
MODEL = "mock"
THREE_TOKENS = " tok tok tok"
QUESTION = "Why is the sky blue? " * 200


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


if __name__ == "__main__":
    main()
