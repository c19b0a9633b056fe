"""QueueLLM beside llama.cpp, AirLLM and a bare read loop, taking turns on the same files.

Needs Linux, grpcurl, micromamba and a C++ compiler.
The first run builds the peers, and the full one writes a 32 GB model.
"""

import argparse
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import chart
import contenders
import harness
import peer_setup
import resident
import streaming
from harness import DRAFT, TARGET, Sample

GIB = 1 << 30
REQUESTS = 16
LLAMA_DEPTHS = (4, 8, 16, 32)
BUDGETS_MIB = (256, 512, 1024, 2048, 3072, 4096)
HEADING = (
    "| Work | Peer | Ours | Theirs | Ratio | Peak GiB, ours / theirs | GB read, ours / theirs |\n"
    "|---|---|---|---|---|---|---|"
)


@dataclass
class Bench:
    binary: Path
    prompts: list[str]
    tokens: int
    chart: Path

    def gguf(self, kind: str, model: str = TARGET) -> Path:
        return peer_setup.gguf(self.binary, model, kind)

    def ours(self, prompt: str, *options: object) -> Sample:
        return contenders.ours(self.binary, prompt, self.tokens, *options)

    def best_chain(self, model: Path, draft: Path, prompt: str, depths: Iterable[int]) -> Sample:
        """llama.cpp's speculation, at whichever depth turns out to suit this prompt."""
        tried = [
            contenders.llama_speculative(model, draft, depth, prompt, self.tokens)
            for depth in depths
        ]
        return max(tried, key=lambda sample: sample.rate)


def row(work: str, peer: str, pairs: list[tuple[Sample, Sample]]) -> str:
    """Medians over the rounds, with the lowest and highest ratio."""
    sides = list(zip(*pairs, strict=True))
    ratios = [ours.rate / theirs.rate for ours, theirs in pairs]
    rates = " | ".join(f"{median(it.rate for it in side):.3g}" for side in sides)
    peaks = " / ".join(f"{max(it.peak_bytes for it in side) / GIB:.2f}" for side in sides)
    reads = " / ".join(f"{median(it.disk_bytes for it in side) / 1e9:.0f}" for side in sides)
    spread = f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {work} | {peer} | {rates} | {spread} | {peaks} | {reads} |"


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def deepened(bench: Bench) -> Path:
    model = peer_setup.deepened(bench.binary, copies=9)
    if model.stat().st_size < machine_memory():
        raise SystemExit("the deepened model fits in this machine's memory, so it shows nothing")
    return model


def deep_alone(bench: Bench) -> Iterator[str]:
    model, draft = deepened(bench), bench.gguf("Q8_0", DRAFT)
    plain, speculative = [], []
    for prompt in bench.prompts:
        harness.drop_cache(model)
        ours = bench.ours(prompt, "--model", model, "--draft", draft, "--memory", "2GiB")
        plain.append((ours, contenders.llama_plain(model, prompt, 3)))
        speculative.append((ours, bench.best_chain(model, draft, prompt, LLAMA_DEPTHS)))
    work = "32 GB, one request, a draft, in 2 GiB"
    yield row(work, "llama.cpp", plain)
    yield row(work, "llama.cpp with the draft", speculative)


def deep_together(bench: Bench) -> Iterator[str]:
    model, budget, pairs = deepened(bench), machine_memory() // 4, []
    for _ in bench.prompts[:2]:
        harness.drop_cache(model)
        options = ("--model", model, "--memory", budget)
        ours = contenders.ours_together(bench.binary, REQUESTS, 3, *options)
        pairs.append((ours, contenders.llama_together(model, REQUESTS, 3)))
    yield row(f"32 GB, {REQUESTS} requests, in a quarter of the memory", "llama.cpp", pairs)


def cold(bench: Bench) -> Iterator[str]:
    model, pairs = harness.pull(bench.binary, TARGET), []
    for prompt in bench.prompts:
        harness.drop_cache(*model.glob("*.safetensors"))
        ours = bench.ours(prompt, "--model", model, "--draft", DRAFT, "--memory", "512MiB")
        pairs.append((ours, contenders.airllm(model, prompt, 3)))
    yield row("1.7B from a cold cache, a draft, in 512 MiB", "AirLLM", pairs)


def streamed(bench: Bench) -> Iterator[str]:
    model = harness.pull(bench.binary, TARGET)
    pairs = streaming.read_rates(bench.binary, model, 2 * len(bench.prompts) + 1)
    yield row("1.7B streamed, no speculation, GB/s", "a bare read loop", pairs)


def in_memory(bench: Bench) -> Iterator[str]:
    for kind in resident.KINDS:
        rounds = resident.compare(bench.binary, bench.gguf(kind), len(bench.prompts))
        for work, pairs in rounds.items():
            yield row(f"1.7B resident, {kind}, {work}", "llama.cpp", pairs)


def start(bench: Bench) -> Iterator[str]:
    model = harness.pull(bench.binary, TARGET)
    seconds = median(contenders.seconds_to_first_read(bench.binary, model) for _ in range(5))
    yield f"| 1.7B, start to first read, seconds | | {seconds:.2f} | | | | |"


def budgets(bench: Bench) -> Iterator[str]:
    """Draws the chart, for the first prompt."""
    model, draft, prompt = bench.gguf("BF16"), bench.gguf("Q8_0", DRAFT), bench.prompts[0]
    lines: dict[str, list[tuple[float, float]]] = {"QueueLLM with a draft": [], "QueueLLM": []}
    for budget in BUDGETS_MIB:
        options = ("--model", model, "--memory", f"{budget}MiB")
        plain = contenders.ours(bench.binary, prompt, 8, *options, "--no-speculation")
        lines["QueueLLM"].append((budget, plain.rate))
        if budget >= 512:
            drafted = bench.ours(prompt, *options, "--draft", draft)
            lines["QueueLLM with a draft"].append((budget, drafted.rate))
    for name, sample in {
        "llama.cpp with a draft": bench.best_chain(model, draft, prompt, (2, 4, 8)),
        "llama.cpp": contenders.llama_plain(model, prompt, bench.tokens),
        "AirLLM": contenders.airllm(harness.pull(bench.binary, TARGET), prompt, 3),
    }.items():
        lines[name] = [(sample.peak_bytes / 2**20, sample.rate)]
    bench.chart.write_text(chart.draw(lines))
    harness.log(f"wrote {bench.chart}: {json.dumps(lines)}")
    yield from ()


CASES: dict[str, Callable[[Bench], Iterator[str]]] = {
    case.__name__: case
    for case in (deep_alone, deep_together, cold, streamed, in_memory, start, budgets)
}
QUICK = ["cold", "streamed", "in_memory", "start"]


def arguments() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="one round, on the small model only")
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3, help="each has its own prompt")
    parser.add_argument("--tokens", type=int, default=32, help="for runs with a draft")
    parser.add_argument("--chart", type=Path, default=Path("speed-by-memory.svg"))
    return parser.parse_args()


def main() -> None:
    args = arguments()
    questions = list(harness.prompts().values())[: 1 if args.quick else args.rounds]
    bench = Bench(args.binary, list(map(contenders.chat, questions)), args.tokens, args.chart)
    peer_setup.llama("bench")
    harness.pull(args.binary, DRAFT)
    print(HEADING)
    for name in args.only or (QUICK if args.quick else CASES):
        for line in CASES[name](bench):
            print(line, flush=True)


if __name__ == "__main__":
    main()
