"""Holds /v1/responses and /v1/messages to the types of the official clients, on a random model.

Usage: agent_apis.py ADDRESS TOKEN
"""

import json
import sys
from collections.abc import Callable
from typing import Any, Literal

import anthropic
import openai
from pydantic import BaseModel

HELLO: Any = [{"role": "user", "content": "Hello"}]
COMMON: dict[str, Any] = {"model": "tiny", "extra_body": {"temperature": 0}}


class Verdict(BaseModel, extra="forbid"):
    colour: Literal["blue", "red"]
    certain: bool


def raised(kind: type[Exception], call: Callable[[], object]) -> Any:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def check_responses(client: openai.OpenAI) -> None:
    tool = {"type": "function", "name": "judge", "parameters": Verdict.model_json_schema()}
    calling = {"tools": [tool], "tool_choice": {"type": "function", "name": "judge"}}
    scored = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    plain = {"reasoning": {"effort": "none"}, "max_output_tokens": 200}
    for more, kinds, status in [
        ({"max_output_tokens": 6}, ["reasoning"], "incomplete"),
        (plain | scored | {"max_output_tokens": 6}, ["message"], "incomplete"),
        (plain | calling, ["function_call"], "completed"),
    ]:
        whole = client.responses.create(input=HELLO, **COMMON, **more)
        assert ([item.type for item in whole.output], whole.status) == (kinds, status), whole
        events = list(client.responses.create(input=HELLO, stream=True, **COMMON, **more))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
        (item,) = events[-1].response.output
        assert item == events[-2].item
        assert item.model_dump(exclude={"id", "call_id"}) == whole.output[0].model_dump(
            exclude={"id", "call_id"}
        )
        text = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
        if item.type == "message":
            assert [len(it.top_logprobs) for it in item.content[0].logprobs] == [2] * 6
    Verdict.model_validate_json(item.arguments)
    counted = client.responses.input_tokens.count(
        model="tiny", input=HELLO, reasoning={"effort": "none"}, **calling
    )
    assert counted.input_tokens == whole.usage.input_tokens

    options = {"model": "tiny", "input": "Hello", "text_format": Verdict}
    parsed = client.responses.parse(extra_body={"thinking_budget": 4, "temperature": 0}, **options)
    assert [item.type for item in parsed.output] == ["reasoning", "message"], parsed
    with client.responses.stream(
        extra_body={"thinking_budget": 4, "temperature": 0}, **options
    ) as s:
        assert s.get_final_response().output_parsed == parsed.output_parsed is not None
    client.responses.create(input=HELLO + parsed.output + HELLO, max_output_tokens=1, **COMMON)

    stateful = {"input": "a", "previous_response_id": parsed.id}
    error = raised(openai.BadRequestError, lambda: client.responses.create(**stateful, **COMMON))
    assert error.param == "previous_response_id"


def check_messages(client: anthropic.Anthropic) -> None:
    tool = {"name": "judge", "input_schema": Verdict.model_json_schema()}
    calling = {"tools": [tool], "tool_choice": {"type": "tool", "name": "judge"}}
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 4}}
    schema = {"format": {"type": "json_schema", "schema": Verdict.model_json_schema()}}
    for more, kinds, reason in [
        ({"max_tokens": 6}, ["text"], "max_tokens"),
        (thinking | {"max_tokens": 6}, ["thinking"], "max_tokens"),
        (thinking | {"output_config": schema}, ["thinking", "text"], "end_turn"),
        ({"output_config": schema, "stop_sequences": ["!", "cert"]}, ["text"], "stop_sequence"),
        (calling, ["tool_use"], "tool_use"),
    ]:
        options = {"messages": HELLO, "max_tokens": 200} | COMMON | more
        whole = client.messages.create(**options)
        assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason), (
            whole
        )
        assert whole.stop_sequence == ("cert" if reason == "stop_sequence" else None)
        with client.messages.stream(**options) as stream:
            final = stream.get_final_message()
        assert (final.stop_reason, final.usage.output_tokens) == (reason, whole.usage.output_tokens)
        for own, other in zip(final.content, whole.content, strict=True):
            assert all(
                getattr(own, key) == it for key, it in other.to_dict().items() if key != "id"
            )
    Verdict.model_validate(whole.content[0].input)
    cut = client.messages.create(**options | {"max_tokens": whole.usage.output_tokens * 2 // 3})
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    counted = client.messages.count_tokens(model="tiny", messages=HELLO, **calling)
    assert counted.input_tokens == final.usage.input_tokens + final.usage.cache_read_input_tokens

    parsed = client.messages.parse(messages=HELLO, max_tokens=200, output_format=Verdict, **COMMON)
    assert isinstance(parsed.parsed_output, Verdict)
    reply = [{"role": "assistant", "content": parsed.content}]
    client.messages.create(messages=HELLO + reply + HELLO, max_tokens=1, **COMMON)
    assert [model.id for model in client.models.list()] == ["tiny"]

    def ask(client: anthropic.Anthropic = client, **more: Any) -> Callable[[], object]:
        return lambda: client.messages.create(
            **{"messages": HELLO, "max_tokens": 1} | COMMON | more
        )

    for kind, call, name in [
        (anthropic.AuthenticationError, ask(client.copy(api_key="no")), "authentication_error"),
        (anthropic.NotFoundError, ask(model="claude"), "not_found_error"),
        (anthropic.BadRequestError, ask(max_tokens=9000), "invalid_request_error"),
    ]:
        body = raised(kind, call).body
        error = anthropic.types.ErrorResponse.model_validate_json(json.dumps(body))
        assert error.error.type == name


if __name__ == "__main__":
    url, key = f"http://{sys.argv[1]}", sys.argv[2]
    strict: dict[str, Any] = {"api_key": key, "_strict_response_validation": True}
    check_responses(openai.OpenAI(base_url=f"{url}/v1", **strict))
    check_messages(anthropic.Anthropic(base_url=url, **strict))
