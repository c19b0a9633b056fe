"""Makes many calls at once with default clients, and fails unless each gets an answer.

Usage: crowd.py HTTP_ADDRESS GRPC_ADDRESS CALLS. It makes CALLS calls over each protocol.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

import openai

import grpc


async def main(http_address: str, grpc_address: str, calls: int) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
    modules: Any = grpc.protos_and_services("queuellm/v1/inference.proto")
    api, services = modules
    client = openai.AsyncOpenAI(base_url=f"http://{http_address}/v1", api_key="none")
    model = (await client.models.list()).data[0].id
    channel = grpc.aio.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)])
    stub = services.InferenceServiceStub(channel)

    async def over_http(messages: Any) -> str | None:
        answer = await client.chat.completions.create(
            model=model, messages=messages, max_completion_tokens=2, temperature=0
        )
        return answer.choices[0].message.content

    async def over_grpc(messages: Any) -> str | None:
        request = api.GenerateRequest(messages=messages, max_tokens=2, sampling={"temperature": 0})
        return "".join([event.delta.text async for event in stub.Generate(request)])

    chats = [[{"role": "user", "content": str(number)}] for number in range(calls)]
    asks = [ask(chat) for ask in (over_http, over_grpc) for chat in chats]
    answers = await asyncio.gather(*asks)
    assert any(answers) and answers[:calls] == answers[calls:]
    await channel.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
