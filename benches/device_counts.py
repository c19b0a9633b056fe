"""Counts what the GPU backends ask of their devices, at the true shapes of large models.

It needs no GPU, and runs no kernel: x86-64 Linux with g++, and a disk that has holes. It exits with 1
if a count is over its target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import giants
import harness
import metal_counts
from giant_shapes import MODELS

Count = tuple[str, float, float | None]

CUDA_MODELS = ["llama-70b", "qwen3-235b", "deepseek-671b", "qwen3.5-397b", "gpt-oss-120b"]
# By the work that `cuda_counts.rs` counts, and what it counts of it.
CUDA_COUNTS = {
    ("token", "launches"): "launches for a token",
    ("token", "copied_bytes"): "bytes over the bus for a token",
    ("prompt", "launches"): "launches for a prompt of 4,096",
    ("kv", "allocations"): "allocations for 60 GB of KV",
}
CUDA_TARGETS = {("qwen3-235b", "token", "launches"): 1500} | {
    (model, "kv", "allocations"): 4000 for model in CUDA_MODELS
}


def cuda_counts() -> list[Count]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, model) for model in CUDA_MODELS]
        for folder in folders:
            folder.mkdir()
            giants.write_model(folder, MODELS[folder.name])
        device = {"TEST_GPU_DRY": "1", "TEST_GPU_BYTES": str(1 << 40), "TEST_REAL_GPU": ""}
        environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | device
        command = ["cargo", "bench", "--quiet", "--locked", "--bench", "cuda_counts", "--"]
        lines = subprocess.check_output([*command, *folders], cwd=harness.ROOT, env=environment)
    return [
        (f"CUDA {words}, {model}", counts[work][name], CUDA_TARGETS.get((model, work, name)))
        for model, counts in zip(CUDA_MODELS, map(json.loads, lines.splitlines()), strict=True)
        for (work, name), words in CUDA_COUNTS.items()
    ]


def main() -> None:
    backends = {"cuda": cuda_counts, "metal": metal_counts.counts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=backends)
    only, misses = parser.parse_args().only, 0
    for count in [backends[only]] if only else backends.values():
        for description, value, target in count():
            is_over = target is not None and value >= target
            misses += is_over
            verdict = "" if target is None else f" ({'NOT ' * is_over}under {target:,})"
            print(f"{description}: {round(value, 2):,}{verdict}", flush=True)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
