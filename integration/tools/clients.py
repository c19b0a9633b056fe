"""A two-step tool loop through each client. Usage: clients.py BASE_URL MODEL [CLIENT...]

The model must call `get_weather` for Paris, and then answer with the 17 of its result.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import openai
from pydantic import BaseModel, Field

# SmolLM3 would otherwise think for minutes on a small machine.
SYSTEM = "Be brief. /no_think"
QUESTION = "Use the tool to get the weather in Paris."
DESCRIPTION = "Gets the weather in a city."
RESULT = "17 degrees"


@dataclass(frozen=True)
class Target:
    base_url: str
    model: str


class Weather(BaseModel):
    city: str = Field(description="The city")


def get_weather(city: str) -> str:
    """Gets the weather in a city."""
    assert "Paris" in city, city
    return RESULT


def check_answer(text: str | None) -> None:
    assert text and "17" in text, text


def openai_chat(target: Target) -> None:
    client = openai.OpenAI(base_url=target.base_url, api_key="none")
    tools = [openai.pydantic_function_tool(Weather, name="get_weather", description=DESCRIPTION)]
    messages: list[Any] = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
    ]
    with client.chat.completions.stream(model=target.model, messages=messages, tools=tools) as it:
        first = it.get_final_completion()
    assert first.choices[0].finish_reason == "tool_calls", first
    messages.append(first.choices[0].message)
    for call in first.choices[0].message.tool_calls or []:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    second = client.chat.completions.create(model=target.model, messages=messages, tools=tools)
    check_answer(second.choices[0].message.content)
    assert second.usage and second.usage.prompt_tokens_details
    assert (second.usage.prompt_tokens_details.cached_tokens or 0) > 100, second.usage


def openai_responses(target: Target) -> None:
    client = openai.OpenAI(base_url=target.base_url, api_key="none")
    tools = [openai.pydantic_function_tool(Weather, name="get_weather", description=DESCRIPTION)]
    options: dict[str, Any] = {"model": target.model, "instructions": SYSTEM, "tools": tools}
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    with client.responses.stream(input=items, **options) as stream:
        first = stream.get_final_response()
    assert first.status == "completed" and first.output[-1].type == "function_call", first
    items += first.output
    for call in (item for item in first.output if item.type == "function_call"):
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    second = client.responses.parse(input=items, **options)
    check_answer(second.output_text)
    assert second.usage and second.usage.input_tokens_details.cached_tokens > 100, second.usage


def anthropic_messages(target: Target) -> None:
    import anthropic

    client = anthropic.Anthropic(base_url=target.base_url.removesuffix("/v1"), api_key="none")
    schema = Weather.model_json_schema()
    tools = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": schema}]
    options: dict[str, Any] = {"model": target.model, "system": SYSTEM, "tools": tools}
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    with client.messages.stream(messages=messages, max_tokens=1024, **options) as stream:
        first = stream.get_final_message()
    assert first.stop_reason == "tool_use", first
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
        for call in first.content
        if call.type == "tool_use"
    ]
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = client.messages.create(messages=messages, max_tokens=1024, **options)
    assert second.stop_reason == "end_turn", second
    check_answer(second.content[0].text)
    assert (second.usage.cache_read_input_tokens or 0) > 100, second.usage


def langchain(target: Target) -> None:
    from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather = tool(get_weather)
    model = ChatOpenAI(base_url=target.base_url, api_key="none", model=target.model)
    bound = model.bind_tools([weather])
    messages: list[BaseMessage] = [SystemMessage(SYSTEM), HumanMessage(QUESTION)]
    first = bound.invoke(messages)
    assert first.tool_calls and not first.invalid_tool_calls, first
    messages += [first, *(weather.invoke(call) for call in first.tool_calls)]
    check_answer(bound.invoke(messages).text)


def run_inspect(target: Target, model_args: dict[str, Any]) -> None:
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, system_message, use_tools
    from inspect_ai.tool import ToolDef

    async def execute(city: str) -> str:
        return get_weather(city)

    tool = ToolDef(execute, "get_weather", DESCRIPTION, parameters={"city": "The city"})
    task = Task(
        dataset=[Sample(input=QUESTION, target="17")],
        solver=[system_message(SYSTEM), use_tools(tool), generate()],
        scorer=includes(),
        message_limit=8,
    )
    with tempfile.TemporaryDirectory() as logs:
        model = f"openai/{target.model}"
        (log,) = eval(task, model=model, model_args=model_args, log_dir=logs, display="none")
        assert log.status == "success" and log.samples, log.error
        (sample,) = log.samples
    assert RESULT in [it.text for it in sample.messages if it.role == "tool"], sample.messages
    check_answer(sample.output.completion)


def inspect_chat(target: Target) -> None:
    run_inspect(target, {"responses_api": False})


def inspect_default(target: Target) -> None:
    run_inspect(target, {})


CLIENTS: list[Callable[[Target], None]] = [
    openai_chat,
    openai_responses,
    anthropic_messages,
    langchain,
    inspect_chat,
    inspect_default,
]


def main() -> None:
    base_url, model, *names = sys.argv[1:]
    os.environ |= {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": "none"}
    for client in CLIENTS:
        if not names or client.__name__ in names:
            client(Target(base_url, model))
            print(f"{client.__name__}: ok", flush=True)


if __name__ == "__main__":
    main()
