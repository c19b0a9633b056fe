"""A fact planted early in a long prompt, asked for with the KV cache in memory and spilled.

Every run must give the same bits. Spilled decoding is compared with the longer of its compute and its
reads at the disk's best rate.
"""

import json
import random
import subprocess
import tempfile
from array import array
from pathlib import Path
from statistics import median

import harness
from streaming import bare_rate

FACT = "The access code for the north archive is 48213."
QUESTION = "What is the access code for the north archive?"


def document(sentences: int) -> str:
    dice = random.Random(1)
    who = ["The clerk", "A visitor", "The night guard", "An engineer", "The gardener", "A courier"]
    did = ["inspected", "repainted", "measured", "walked past", "photographed", "cleaned"]
    what = ["the east stairs", "a storage room", "the old boiler", "the main gate", "a skylight"]
    when = ["on Monday", "before lunch", "after the storm", "in the spring", "at dusk"]
    log = [" ".join(map(dice.choice, (who, did, what, when))) + "." for _ in range(sentences)]
    log.insert(8, FACT)
    return " ".join(log) + "\n\n" + QUESTION


def in_a_batch(binary: Path, prompt: str, expected: harness.Run, *options: object) -> None:
    """Sends the prompt beside another question about the same text, and a short one."""
    contents = [prompt, prompt.replace(QUESTION, "Who inspected the gate?"), "Why is the sky blue?"]
    settings = {"max_tokens": 16, "temperature": 0, "logprobs": True, "return_token_ids": True}
    bodies = [{"messages": [{"role": "user", "content": text}], **settings} for text in contents]
    lines = (
        json.dumps({"custom_id": str(index), "url": "/v1/chat/completions", "body": body})
        for index, body in enumerate(bodies)
    )
    command = [str(binary), "batch", "--quiet", "-i", "-", "-o", "-", *map(str, options)]
    output = subprocess.check_output(command, input="\n".join(lines), text=True)
    records = {record["custom_id"]: record for record in map(json.loads, output.splitlines())}
    choice = records["0"]["response"]["body"]["choices"][0]
    assert choice["token_ids"] == expected.answer["token_ids"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert array("f", logprobs) == array("f", expected.answer["logprobs"])
    print(f"in a batch of {len(records)}: {choice['message']['content']!r}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.TARGET, help="a safetensors model's hub id")
    parser.add_argument("--draft", default=harness.DRAFT)
    parser.add_argument("--sentences", type=int, default=690, help="of about ten tokens each")
    parser.add_argument("--state-dir", type=Path, default=Path.home(), help="on the disk to test")
    args = parser.parse_args()
    model = harness.pull(args.binary, args.model)
    weights = max(model.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    prompt, runs = document(args.sentences), list[harness.Run]()

    def ask(name: str, state: str, *options: object) -> harness.Run:
        common = ("--model", model, "--state-dir", state, "--temperature", 0, "--max-tokens", 16)
        run = harness.run(args.binary, prompt, *common, *options)
        runs.append(run)
        for field in ("token_ids", "logprobs"):
            assert run.answer[field] == runs[0].answer[field], f"{name}: {field}"
        print(
            f"{name}: {len(run.answer['prompt_token_ids'])} tokens, {run['cached_tokens']:.0f} "
            f"cached, in {run['prefill_seconds']:.1f} s; {run.decoded} more in "
            f"{run['decode_seconds']:.2f} s; {run['peak_memory_bytes'] / 2**20:.0f} MiB; "
            f"{run.answer['text']!r}",
            flush=True,
        )
        return run

    def best_rate() -> float:
        return max(bare_rate(weights, threads) for threads in (2, 4))

    with tempfile.TemporaryDirectory(dir=args.state_dir) as state:
        plain = ("--no-speculation", "--memory")
        resident = ask("in memory", state, *plain, "8GiB", "--keep-prefix")
        rates = [best_rate()]
        spilled = [ask("spilled", state, *plain, "256MiB", "--no-prefix-reuse")]
        for _ in range(2):
            rates.append(best_rate())
            spilled.append(ask("from a kept prefix", state, *plain, "256MiB"))
        ask("with a draft", state, "--memory", "384MiB", "--draft", args.draft)
        options = ("--model", model, "--state-dir", state, "--memory", "256MiB")
        in_a_batch(args.binary, prompt, resident, *options)

    for run in spilled:
        reads, compute = run["decode_bytes_read"] / median(rates), resident["decode_seconds"]
        print(
            f"decoding: {run['decode_seconds'] / max(reads, compute):.2f} times the longer of "
            f"{reads:.2f} s of reads at {median(rates) / 1e9:.2f} GB/s and {compute:.2f} s of compute"
        )


if __name__ == "__main__":
    main()
