"""Decoding and 64-row prefill with the model in memory, here and in llama.cpp, taking turns."""

import json
import subprocess
from pathlib import Path
from statistics import median

import harness

ROWS = 64
PASSES = 3
TOKENS = 16


def theirs(llama_bench: Path, model: Path, threads: int) -> dict[str, float]:
    """Tokens a second, after llama-bench's own warm-up."""
    options = ("-m", model, "-p", ROWS, "-n", TOKENS, "-t", threads, "-r", 1, "-o", "json")
    command = [str(llama_bench), *map(str, options)]
    tests = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}


def ours(binary: Path, model: Path, threads: int, more: list[str]) -> dict[str, float]:
    """Tokens a second. The first pass loads the model, so a run of that pass alone is taken off."""
    options = ["--model", model, "--threads", threads, "--prefill-chunk", ROWS, "--raw", *more]
    options += ["--no-speculation", "--temperature", 0, "--ignore-eos"]
    short = harness.run(binary, " the" * ROWS, *options, "--max-tokens", TOKENS + 1)
    long = harness.run(binary, " the" * ROWS * (1 + PASSES), *options, "--max-tokens", 1)
    assert long["passes"] == 1 + PASSES, 'the tokenizer must make one token of " the", and no BOS'
    assert short["decode_bytes_read"] == 0, "the model must fit in memory"

    def computing(run: harness.Run) -> float:
        return run["prefill_seconds"] - run["stall_seconds"]

    return {
        "prefill": ROWS * PASSES / (computing(long) - computing(short)),
        "decode": short.decoded / short["decode_seconds"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama-bench, from a native build")
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-kernels", default="auto")
    args = parser.parse_args()

    more = ["--cpu-kernels", args.cpu_kernels]
    for model in args.gguf:
        rounds = [
            (
                ours(args.binary, model, args.threads, more),
                theirs(args.llama_bench, model, args.threads),
            )
            for _ in range(args.rounds)
        ]
        for work in ("decode", "prefill"):
            here, peer = ([pair[side][work] for pair in rounds] for side in (0, 1))
            ratios = [a / b for a, b in zip(here, peer, strict=True)]
            print(
                f"{model.name} {work}: {median(here):.1f} against {median(peer):.1f} tokens/s, "
                f"{median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
