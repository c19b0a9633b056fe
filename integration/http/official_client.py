"""Drives the HTTP door with the official `openai` package, which checks every response's shape.

Usage: official_client.py BASE_URL TOKEN
"""

import sys
from collections.abc import Callable
from typing import Any, Literal

import openai
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel

HELLO: list[ChatCompletionMessageParam] = [{"role": "user", "content": "Hello"}]


class Verdict(BaseModel):
    colour: Literal["blue", "red"]
    certain: bool


def check_chat(client: openai.OpenAI, model: str) -> None:
    options: dict[str, Any] = {"model": model, "max_completion_tokens": 9, "n": 2, "seed": 3}
    options |= {"temperature": 0.8, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(messages=HELLO, **options)
    scores = [choice.logprobs.content for choice in whole.choices]
    assert sum(map(len, scores)) == whole.usage.completion_tokens > 0
    assert len(scores[0][0].top_logprobs) == 3

    texts = ["", ""]
    usage: Any = {"include_usage": True}
    stream = client.chat.completions.create(
        messages=HELLO, stream=True, stream_options=usage, **options
    )
    for chunk in stream:
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content
    assert texts == [choice.message.content for choice in whole.choices]
    assert chunk.usage.total_tokens == whole.usage.total_tokens

    with client.chat.completions.stream(messages=HELLO, **options) as stream:
        assembled = stream.until_done().current_completion_snapshot
        assert [one.logprobs.content for one in assembled.choices] == scores

    inert = {"metadata": {"run": "7"}, "store": True, "service_tier": "flex"}
    inert |= {"prompt_cache_key": "key", "safety_identifier": "someone"}
    assert (
        client.chat.completions.create(messages=HELLO, **options, **inert).choices == whole.choices
    )

    # A reply goes back into the conversation as it came.
    history = [*HELLO, whole.choices[0].message.model_dump(), *HELLO]
    later = client.chat.completions.create(messages=history, **options)
    assert later.usage.prompt_tokens > whole.usage.prompt_tokens


def check_structured_output(client: openai.OpenAI, model: str) -> None:
    options: dict[str, Any] = {"model": model, "messages": HELLO, "response_format": Verdict}
    reply = client.chat.completions.parse(**options).choices[0].message
    verdict = reply.parsed
    assert isinstance(verdict, Verdict)
    for sent in (reply, reply.model_dump()):
        client.chat.completions.parse(**options | {"messages": [*HELLO, sent, *HELLO]})
    with client.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == verdict


def check_completions(client: openai.OpenAI, lenient: openai.OpenAI, model: str) -> None:
    options: dict[str, Any] = {"model": model, "prompt": ["the sky", "the sea"], "max_tokens": 5}
    whole = client.completions.create(logprobs=2, **options)
    assert [len(choice.logprobs.tokens) for choice in whole.choices] == [5, 5]
    # The package's types lack the nulls that OpenAI itself sends in these two cases.
    chunks = lenient.completions.create(stream=True, **options)
    parts = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(part.text for part in parts if part.index == 1) == whole.choices[1].text
    scored = lenient.completions.create(**options | {"max_tokens": 0}, echo=True, logprobs=0)
    assert scored.choices[0].text == "the sky"
    assert scored.choices[0].logprobs.token_logprobs[0] is None


def refusal(call: Callable[[], object]) -> tuple[type, str | None, str | None]:
    try:
        call()
    except openai.APIStatusError as error:
        return type(error), error.code, error.param
    raise AssertionError("the call succeeded")


def check_errors(client: openai.OpenAI, model: str) -> None:
    def chat(**more: Any) -> Callable[[], object]:
        options: dict[str, Any] = {"model": model, "messages": HELLO} | more
        return lambda: client.chat.completions.create(**options)

    bad, tools = openai.BadRequestError, [{"type": "custom", "custom": {"name": "f"}}]
    assert refusal(chat(top_p=7)) == (bad, "invalid_value", "top_p")
    unsupported = (bad, "unsupported_parameter", "tools[0].type")
    assert refusal(chat(tools=tools, stream=True)) == unsupported
    assert refusal(chat(max_tokens=10**6)) == (bad, "context_length_exceeded", "max_tokens")
    assert refusal(chat(model="gpt-4o")) == (openai.NotFoundError, "model_not_found", "model")
    stranger = client.with_options(api_key="wrong")
    assert refusal(stranger.models.list) == (openai.AuthenticationError, "invalid_api_key", None)
    assert refusal(client.vector_stores.list) == (openai.NotFoundError, "unknown_url", None)


def main(base_url: str, token: str) -> None:
    lenient = openai.OpenAI(base_url=base_url, api_key=token, max_retries=0)
    client = openai.OpenAI(
        base_url=base_url, api_key=token, max_retries=0, _strict_response_validation=True
    )
    [model] = client.models.list().data
    assert client.models.retrieve(model.id) == model
    check_chat(client, model.id)
    check_structured_output(client, model.id)
    check_completions(client, lenient, model.id)
    check_errors(client, model.id)


if __name__ == "__main__":
    main(*sys.argv[1:])
