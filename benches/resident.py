"""Decoding and prefill with the model in memory, here and in llama.cpp, taking turns.

Our side is a server, so that it is warm as llama-bench is. Needs grpcurl on the PATH.
llama.cpp runs with each of the attention settings that are given, and its best counts.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
import peer_setup
from harness import Sample

KINDS = ["BF16", "Q8_0", "Q4_K_M"]
TOKENS = 16
# Each is one token. A different one opens each prompt, so that no prefix can be reused.
OPENINGS = [" a", " of", " to", " in", " is", " it", " on", " at", " by", " as", " or", " an"]
FILLERS = {"decode": " and", "prefill": " the"}


@dataclass(frozen=True)
class Setting:
    work: tuple[str, ...] = tuple(FILLERS)
    threads: int = os.cpu_count() or 1
    cpu_kernels: str = "auto"
    prompt: int = 64
    context: int = 0
    flash_attention: str = "on,off"


USUAL = Setting()


def theirs(setting: Setting, model: Path, work: str) -> Sample:
    sizes = (setting.prompt, 0, 0) if work == "prefill" else (0, TOKENS, setting.context)
    prompt, tokens, depth = sizes
    options = ["-m", model, "-p", prompt, "-n", tokens, "-d", depth, "-t", setting.threads]
    options += ["-fa", setting.flash_attention, "-r", 1, "-o", "json"]
    # Its warm-up repeats the whole prompt, which a long one does not need.
    options += ["--no-warmup"] * (prompt > 512)
    done = harness.watch(peer_setup.llama("bench"), *options)
    return done.sample(max(test["avg_ts"] for test in json.loads(done.output)))


def ours(setting: Setting, server: harness.Server, work: str, opening: str) -> Sample:
    prompt, tokens = (setting.prompt, 1) if work == "prefill" else (setting.context + 1, TOKENS + 1)
    finished = server.generate(opening + FILLERS[work] * (prompt - 1), tokens)
    stats = finished["stats"]
    assert "bytesRead" not in stats, "the model must fit in memory"
    if work == "prefill":
        return server.sample(finished["promptTokens"] / stats["prefillSeconds"])
    return server.sample(TOKENS / stats["decodeSeconds"])


def compare(
    binary: Path, model: Path, rounds: int, setting: Setting = USUAL
) -> dict[str, list[tuple[Sample, Sample]]]:
    options = ("--threads", setting.threads, "--cpu-kernels", setting.cpu_kernels)
    with harness.serve(binary, "--model", model, "--no-speculation", *options) as server:
        server.generate(" the" * 64, 2)
        return {
            work: [
                (ours(setting, server, work, opening), theirs(setting, model, work))
                for opening in OPENINGS[:rounds]
            ]
            for work in setting.work
        }


def report(kind: str, results: dict[str, list[tuple[Sample, Sample]]]) -> None:
    for work, pairs in results.items():
        here, peer = (median(it.rate for it in side) for side in zip(*pairs, strict=True))
        ratios = [a.rate / b.rate for a, b in pairs]
        print(
            f"{kind} {work}: {here:.1f} against {peer:.1f} tokens/s, "
            f"{median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("kind", nargs="*", default=KINDS, help="of quantisation")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, len(OPENINGS) + 1))
    parser.add_argument("--work", nargs="+", choices=FILLERS, default=USUAL.work)
    parser.add_argument("--threads", type=int, default=USUAL.threads)
    parser.add_argument("--cpu-kernels", default=USUAL.cpu_kernels)
    parser.add_argument("--prompt", type=int, default=USUAL.prompt, help="tokens to prefill")
    parser.add_argument("--context", type=int, default=0, help="tokens that decoding follows")
    parser.add_argument("--flash-attention", default=USUAL.flash_attention, help="its -fa")
    args = parser.parse_args()

    setting = Setting(**{name: getattr(args, name) for name in vars(USUAL)})
    for kind in args.kind:
        model = peer_setup.gguf(args.binary, harness.TARGET, kind)
        report(kind, compare(args.binary, model, args.rounds, setting))


if __name__ == "__main__":
    main()
