"""Streamed decoding against the disk's own limit, and how well reads and compute overlap."""

import itertools
import json
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import harness
from harness import Sample

BLOCK = 4 << 20
PLAIN = ("--no-speculation", "--temperature", 0, "--ignore-eos")


def bare_rate(path: Path, threads: int, most_bytes: int | None = None, blocks: int = 1) -> float:
    """Bytes a second that a loop of direct reads into huge pages gets from the file.

    Each thread fills so many blocks in turn. A virtual disk is faster if they stay in a cache.
    """
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)
    size = path.stat().st_size
    stride = BLOCK * max(1, size // (most_bytes or size))
    offsets = iter(range(0, size - BLOCK, stride))
    buffers = []
    for _ in range(threads):
        # A length of whole huge pages makes Linux align the mapping to one.
        buffer = mmap.mmap(-1, blocks * BLOCK, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(blocks * BLOCK))
        buffers.append(buffer)

    def read(buffer: mmap.mmap) -> int:
        view = memoryview(buffer)
        places = itertools.cycle(view[at : at + BLOCK] for at in range(0, len(view), BLOCK))
        return sum(os.preadv(file, [next(places)], offset) for offset in offsets)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(read, buffers))
    os.close(file)
    return total / (time.perf_counter() - start)


def read_rates(binary: Path, model: Path, rounds: int) -> list[tuple[Sample, Sample]]:
    """GB/s of decoding and of the bare loop, with the number of threads that suits it best."""
    weights = max(model.glob("*.safetensors"), key=lambda file: file.stat().st_size)
    bare: dict[int, list[Sample]] = {threads: [] for threads in (2, 4, 8)}
    ours = []
    for _ in range(rounds):
        for threads, samples in bare.items():
            rate = bare_rate(weights, threads) / 1e9
            samples.append(Sample(rate, threads * BLOCK, weights.stat().st_size))
        options = ("--model", model, "--memory", "256MiB", "--max-tokens", 4, *PLAIN)
        done = harness.watch(binary, "run", "--json", "--quiet", *options, "Why is the sky blue?")
        run = harness.Run(json.loads(done.output))
        ours.append(done.sample(run["decode_bytes_read"] / run["decode_seconds"] / 1e9))
    medians = {threads: median(it.rate for it in samples) for threads, samples in bare.items()}
    harness.log(f"  the bare loop, by threads: {medians}")
    return list(zip(ours, bare[max(medians, key=medians.__getitem__)], strict=True))


def overlap(binary: Path, model: Path, rounds: int) -> None:
    """Times passes of 64 rows, with reads capped to take as long as resident compute does."""
    passes = 4
    options = ("--model", model, "--raw", "--max-tokens", 1, "--prefill-chunk", 64, *PLAIN)

    def prefill(*more: object) -> harness.Run:
        run = harness.run(binary, " the" * 64 * passes, *options, *more)
        assert run["passes"] == passes
        return run

    ratios = []
    for _ in range(rounds):
        # The model loads during the first pass, so waiting is taken out.
        resident = prefill("--memory", "8GiB")
        compute = resident["prefill_seconds"] - resident["stall_seconds"]
        streamed_bytes = prefill("--memory", "256MiB")["bytes_read"]
        cap = int(streamed_bytes / compute)
        capped = prefill("--memory", "256MiB", "--max-read-rate", f"{cap}B/s")
        ratios.append(capped["prefill_seconds"] / compute)
        print(
            f"64 rows: {compute / passes:.2f} s of compute, cap {cap / 1e9:.2f} GB/s, "
            f"together {ratios[-1]:.2f} times"
        )
    print(f"overlap: {median(ratios):.2f} times either")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.TARGET, help="a safetensors model's hub id")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = harness.pull(args.binary, args.model)
    ratios = [ours.rate / bare.rate for ours, bare in read_rates(args.binary, model, args.rounds)]
    print(f"decoding reads at {median(ratios):.2f} of the bare loop's rate")
    overlap(args.binary, model, args.rounds)


if __name__ == "__main__":
    main()
