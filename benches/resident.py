"""Decoding and 64-row prefill with the model in memory, here and in llama.cpp, taking turns.

Our side is a server, so that it is warm as llama-bench is. Needs grpcurl on the PATH.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import harness

ROWS = 64
TOKENS = 16
# Each is one token. A different one opens each round's prompt, so that no prefix can be reused.
OPENINGS = [" a", " of", " to", " in", " is", " it", " on", " at", " by", " as", " or", " an"]


def theirs(llama_bench: Path, model: Path, threads: int) -> dict[str, float]:
    """Tokens a second."""
    options = ("-m", model, "-p", ROWS, "-n", TOKENS, "-t", threads, "-r", 1, "-o", "json")
    command = [str(llama_bench), *map(str, options)]
    tests = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}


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


def ours(address: str, opening: str) -> dict[str, float]:
    """Tokens a second."""
    decode = generate(address, opening, TOKENS + 1)["stats"]
    prefill = generate(address, opening + " the" * (ROWS - 1), 1)
    assert "bytesRead" not in prefill["stats"], "the model must fit in memory"
    return {
        "decode": TOKENS / decode["decodeSeconds"],
        "prefill": prefill["promptTokens"] / prefill["stats"]["prefillSeconds"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama-bench, from a native build")
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, len(OPENINGS) + 1))
    parser.add_argument("--cpu-kernels", default="auto")
    args = parser.parse_args()

    options = ("--threads", args.threads, "--cpu-kernels", args.cpu_kernels, "--no-speculation")
    for model in args.gguf:
        with serve(args.binary, "--model", model, *options) as address:
            generate(address, " the" * ROWS, 2)
            rounds = [
                (ours(address, opening), theirs(args.llama_bench, model, args.threads))
                for opening in OPENINGS[: args.rounds]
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
