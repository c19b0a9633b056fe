"""Decoding and prefill with the model in memory, here and in llama.cpp, taking turns.

Our side is a server, so that it is warm as llama-bench is. Needs grpcurl on the PATH.
llama.cpp runs with each of the attention settings that are given, and its best counts.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import harness

TOKENS = 16
# Each is one token. A different one opens each prompt, so that no prefix can be reused.
OPENINGS = [" a", " of", " to", " in", " is", " it", " on", " at", " by", " as", " or", " an"]
FILLERS = {"decode": " and", "prefill": " the"}


def theirs(args: argparse.Namespace, model: Path, work: str) -> float:
    """Tokens a second."""
    prompt, tokens, depth = (args.prompt, 0, 0) if work == "prefill" else (0, TOKENS, args.context)
    options = ("-m", model, "-p", prompt, "-n", tokens, "-d", depth, "-t", args.threads)
    command = [args.llama_bench, *options, "-fa", args.flash_attention, "-r", 1, "-o", "json"]
    # Its warm-up repeats the whole prompt, which a long one does not need.
    command += ["--no-warmup"] * (prompt > 512)
    tests = json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))
    best = max(tests, key=lambda test: test["avg_ts"])
    print(
        f"  llama.cpp {work}:", {test["flash_attn"]: test["avg_ts"] for test in tests}, flush=True
    )
    return float(best["avg_ts"])


@contextmanager
def serve(binary: Path, *options: object) -> Iterator[str]:
    """Yields the address of a server that is ready."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        options += ("--listen", f"unix:{socket}", "--state-dir", folder, "--log-format", "json")
        command = [str(binary), "serve", *map(str, options)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                log = []
                for line in server.stderr or ():
                    log.append(line)
                    if '"ready"' in line:
                        break
                else:
                    raise SystemExit("".join(log))
                yield f"unix://{socket}"
            finally:
                server.terminate()


def generate(address: str, prompt: str, tokens: int) -> Any:
    """The event that ends the answer."""
    request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    body = json.dumps({**request, "sampling": {"temperature": 0}})
    method = "queuellm.v1.InferenceService/Generate"
    events = subprocess.check_output(["grpcurl", "-plaintext", "-d", body, address, method])
    return json.loads(events[events.rindex(b"\n{") :])["finished"]


def ours(args: argparse.Namespace, address: str, work: str, opening: str) -> float:
    """Tokens a second."""
    prompt, tokens = (args.prompt, 1) if work == "prefill" else (args.context + 1, TOKENS + 1)
    finished = generate(address, opening + FILLERS[work] * (prompt - 1), tokens)
    stats = finished["stats"]
    assert "bytesRead" not in stats, "the model must fit in memory"
    if work == "prefill":
        return float(finished["promptTokens"] / stats["prefillSeconds"])
    return float(TOKENS / stats["decodeSeconds"])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama-bench, from a native build")
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, len(OPENINGS) + 1))
    parser.add_argument("--cpu-kernels", default="auto")
    parser.add_argument("--work", nargs="+", choices=FILLERS, default=list(FILLERS))
    parser.add_argument("--prompt", type=int, default=64, help="tokens to prefill")
    parser.add_argument("--context", type=int, default=0, help="tokens that decoding follows")
    parser.add_argument("--flash-attention", default="on,off", help="llama-bench's -fa")
    args = parser.parse_args()

    options = ("--threads", args.threads, "--cpu-kernels", args.cpu_kernels, "--no-speculation")
    for model in args.gguf:
        with serve(args.binary, "--model", model, *options) as address:
            generate(address, " the" * 64, 2)
            rounds = {
                work: [
                    (ours(args, address, work, opening), theirs(args, model, work))
                    for opening in OPENINGS[: args.rounds]
                ]
                for work in args.work
            }
        for work, pairs in rounds.items():
            here, peer = zip(*pairs, strict=True)
            ratios = [a / b for a, b in zip(here, peer, strict=True)]
            print(
                f"{model.name} {work}: {median(here):.1f} against {median(peer):.1f} tokens/s, "
                f"{median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
