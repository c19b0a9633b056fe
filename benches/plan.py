"""What `queuellm plan` predicts for a job, beside what `queuellm batch` then takes."""

import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import harness


def printed(command: list[object]) -> Any:
    done = subprocess.run([*map(str, command), "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def write_job(path: Path, requests: int, prompt_tokens: int, output_tokens: int) -> None:
    """Random prompts, which share no prefix."""
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for index in range(requests):
            prompt = [generator.randrange(20, 400) for _ in range(prompt_tokens)]
            body = {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": body | {"temperature": 1}}), file=file)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.epilog = "Other options, such as --memory, go to both commands."
    parser.add_argument("--model", default=harness.TARGET)
    parser.add_argument("--job", action="append", help="REQUESTSxPROMPT+OUTPUT, as in 16x32+16")
    parser.add_argument("--rounds", type=int, default=3)
    args, options = parser.parse_known_args()
    engine = ["--model", args.model, "--no-speculation", *options]
    for job in args.job or ["1x1+24", "16x16+16"]:
        requests, prompt, output = map(int, job.replace("+", "x").split("x"))
        counts = ["--requests", requests, "--prompt-tokens", prompt, "--output-tokens", output]
        predicted, taken = [], []
        for _ in range(args.rounds):
            plan = printed([args.binary, "plan", *engine, *counts])
            with tempfile.TemporaryDirectory() as folder:
                files = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
                write_job(files[0], requests, prompt, output)
                batch = [args.binary, "batch", "--quiet", "-i", files[0], "-o", files[1]]
                summary = printed([*batch, *engine])
            predicted.append(plan["job"]["seconds"])
            taken.append(summary["seconds"])
            print(
                f"  predicted {predicted[-1]:.2f} s, {plan['job']['passes']} passes, "
                f"{plan['job']['read_bytes'] / 1e9:.1f} GB at {plan['read_rate'] / 1e9:.2f} GB/s; "
                f"took {taken[-1]:.2f} s, {summary['passes']} passes, "
                f"{summary['bytes_read'] / 1e9:.1f} GB"
            )
        ours, real = statistics.median(predicted), statistics.median(taken)
        print(f"{job}: predicted {ours:.1f} s, took {real:.1f} s, error {ours / real - 1:+.0%}")


if __name__ == "__main__":
    main()
