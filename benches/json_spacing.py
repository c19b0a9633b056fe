"""How a schema's white space changes a model's answers, and their length.

`python3 benches/json_spacing.py QUEUELLM MODEL`. The questions in json_spacing.jsonl are
model-written and model-labelled.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

TYPES: dict[type, dict[str, Any]] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    list: {"type": "array", "items": {"type": "string"}},
}


def request(number: int, question: dict[str, Any], spacing: str) -> str:
    fields = question["fields"]
    schema = {
        "type": "object",
        "properties": {name: TYPES[type(value)] for name, value in fields.items()},
        "required": list(fields),
        "additionalProperties": False,
        "x-whitespace": spacing,
    }
    # The schema has no descriptions, so the prompt is the same for every spacing.
    prompt = f"Extract {', '.join(fields)} from the text as JSON.\n\nText: {question['text']}"
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "max_tokens": 90,
        "temperature": 0,
    }
    return json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body})


def main(binary: str, model: str) -> None:
    lines = Path(__file__).with_suffix(".jsonl").read_text().splitlines()
    questions = [json.loads(line) for line in lines]
    print(f"| White space | Right of {len(questions)} | Tokens |\n|---|---|---|")
    for spacing in ["spaced", "compact", "flexible"]:
        requests = "\n".join(request(n, it, spacing) for n, it in enumerate(questions))
        command = [binary, "batch", "--quiet", "--model", model, "--input=-", "--output=-"]
        output = subprocess.check_output(command, input=requests, text=True)
        right = tokens = 0
        for record in map(json.loads, output.splitlines()):
            body = record["response"]["body"]
            tokens += body["usage"]["completion_tokens"]
            if body["choices"][0]["finish_reason"] == "stop":
                answer = json.loads(body["choices"][0]["message"]["content"])
                expected = questions[int(record["custom_id"])]["fields"]
                right += json.dumps(answer).lower() == json.dumps(expected).lower()
        print(f"| {spacing} | {right} | {tokens} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
