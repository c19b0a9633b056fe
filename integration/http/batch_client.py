"""The official client's two halves of a batch. The server is killed and restarted between them.

Usage: batch_client.py upload|download BASE_URL
"""

import json
import sys
import time
from typing import Any

import openai
from openai.types.chat import ChatCompletion

LINES = 24


def body(index: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"Say {index} 🦀"}]
    return {"model": "tiny", "messages": messages, "max_tokens": 6, "seed": index, "top_p": 0.9}


def upload(client: openai.OpenAI) -> None:
    bodies = {f"q{index}": body(index) for index in range(LINES)}
    bodies["bad"] = body(0) | {"top_p": 7}
    line = {"method": "POST", "url": "/v1/chat/completions"}
    text = "".join(
        json.dumps(line | {"custom_id": name, "body": own}) + "\n" for name, own in bodies.items()
    )
    file = client.files.create(file=("in.jsonl", text.encode()), purpose="batch")
    assert client.files.wait_for_processing(file.id).bytes == len(text)
    batch = client.batches.create(
        input_file_id=file.id,
        endpoint="/v1/chat/completions",
        completion_window="24h",
        metadata={"run": "7"},
    )
    assert batch.status == "validating"
    assert client.files.delete(file.id).deleted


def download(client: openai.OpenAI) -> None:
    (batch,) = client.batches.list()
    deadline = time.monotonic() + 120
    while batch.status != "completed":
        assert batch.status in ("in_progress", "finalizing") and time.monotonic() < deadline, batch
        time.sleep(0.05)
        batch = client.batches.retrieve(batch.id)
    assert batch.request_counts.to_dict() == {"total": LINES + 1, "completed": LINES, "failed": 1}
    assert batch.metadata == {"run": "7"}

    records = [json.loads(line) for line in client.files.content(batch.output_file_id).iter_lines()]
    assert sorted(it["custom_id"] for it in records) == sorted(f"q{n}" for n in range(LINES))
    tokens = 0
    for record in records:
        answer = ChatCompletion.model_validate(record["response"]["body"])
        alone = client.chat.completions.create(**body(int(record["custom_id"][1:])))
        assert answer.choices[0].to_dict() == alone.choices[0].to_dict()
        tokens += alone.usage.total_tokens
    assert batch.usage.total_tokens == tokens

    error = client.files.content(batch.error_file_id).json()
    assert (error["custom_id"], error["error"]["param"]) == ("bad", "top_p")
    listed = {file.id for file in client.files.list(purpose="batch_output", limit=1)}
    assert listed == {batch.output_file_id, batch.error_file_id}


if __name__ == "__main__":
    step = {"upload": upload, "download": download}[sys.argv[1]]
    step(openai.OpenAI(base_url=sys.argv[2], api_key="any", _strict_response_validation=True))
