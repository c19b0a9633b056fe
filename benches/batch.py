"""What sixteen lines of a batch read on a streamed model, against one line alone."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import harness

TOKENS = 16
TOPICS = "rain salt owls iron maps tides bees glass jazz chess rust moss wind tea clocks bridges"
PROMPTS = [f"Tell me about {topic}." for topic in TOPICS.split()]


def batch(
    binary: Path, prompts: list[str], options: list[str], tokens: int = TOKENS
) -> tuple[Any, dict[str, Any]]:
    """The summary, and each prompt's choice."""
    body = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True, "temperature": 0}
    lines = ""
    for prompt in prompts:
        own = body | {"messages": [{"role": "user", "content": prompt}]}
        line = {"custom_id": prompt, "method": "POST", "url": "/v1/chat/completions", "body": own}
        lines += json.dumps(line) + "\n"
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.jsonl"
        command = [str(binary), "batch", "--json", "-q", "-i", "-", "-o", str(output), *options]
        summary = json.loads(subprocess.check_output(command, input=lines, text=True))
        records = [json.loads(record) for record in output.read_text().split("\n")[:-1]]
    return summary, {r["custom_id"]: r["response"]["body"]["choices"][0] for r in records}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.TARGET)
    parser.add_argument("--memory", default="512MiB")
    parser.add_argument("--compare", type=int, default=16, help="answers to check against `run`")
    args = parser.parse_args()

    options = ["--model", args.model, "--no-speculation", "--memory", args.memory]
    alone, _ = batch(args.binary, PROMPTS[:1], options)
    together, choices = batch(args.binary, PROMPTS, options)
    for summary in (alone, together):
        print(
            f"{summary['lines']:2} lines: {summary['bytes_read'] / 1e9:.1f} GB in "
            f"{summary['passes']} passes, {summary['seconds']:.1f} s, "
            f"peak {summary['peak_memory_bytes'] / 2**20:.0f} MiB"
        )
    print(f"ratio of bytes: {together['bytes_read'] / alone['bytes_read']:.2f}", flush=True)

    # The budget changes no answer, so `run` gets its default, which is quicker.
    request = ["--model", args.model, "--max-tokens", TOKENS, "--ignore-eos", "--temperature", 0]
    for prompt in PROMPTS[: args.compare]:
        run, choice = harness.run(args.binary, prompt, *request).answer, choices[prompt]
        scores = [score["logprob"] for score in choice["logprobs"]["content"]]
        if (choice["message"]["content"], scores) != (run["text"], run["logprobs"]):
            sys.exit(f"{prompt!r} has another answer than `run` gives")
    print(f"{args.compare} answers have the text and the log-probabilities that `run` gives")


if __name__ == "__main__":
    main()
