"""Peak memory of prefill and decoding on sparse files with the shapes of the largest open models.

Almost every weight is a hole, so this shows memory only: neither speed nor answers.
"""

import itertools
import json
import random
import re
import string
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from giant_hybrids import HYBRIDS, LAYOUTS
from giant_shapes import BYTE_TOKENS, MODELS, Config, Tensor, tensors, wrapped

SHARD_BYTES = 5 << 30


def write_shard(path: Path, shard: list[Tensor], generator: random.Random) -> None:
    starts = [0, *itertools.accumulate(tensor.size for tensor in shard)]
    entries = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        for tensor, offsets in zip(shard, itertools.pairwise(starts), strict=True)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    # Whatever the other bits, these high bytes make a bf16 of either sign near 0.02.
    small = bytes(byte & 0x80 | 0x3C for byte in range(256))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor, start in zip(shard, starts, strict=False):
            noise = bytearray(
                generator.randbytes(tensor.size // tensor.shape[0] * tensor.random_rows)
            )
            noise[1::2] = noise[1::2].translate(small)
            file.seek(8 + len(header) + start)
            file.write(tensor.content or noise)
        file.truncate(8 + len(header) + starts[-1])


def tokenizer(size: int) -> Config:
    """A byte-level BPE of the true size, with at least as many merges as the real one."""
    shown = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    tokens = [chr(code) for code in [*shown, *range(256, 512 - len(shown))]]
    letters = string.ascii_lowercase
    words = (word for n in [2, 3, 4] for word in itertools.product(letters, repeat=n))
    tokens += map("".join, itertools.islice(words, size - BYTE_TOKENS))
    merges = [[token[:at], token[at:]] for token in tokens for at in range(1, len(token))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "vocab": dict(zip(tokens, itertools.count())), "merges": merges}
    return {"added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def write_model(folder: Path, config: Config) -> int:
    """Returns the size of its weights."""
    shards: list[list[Tensor]] = []
    space = 0
    for tensor in LAYOUTS.get(config["model_type"], tensors)(config):
        if tensor.size > space:
            shards.append([])
            space = SHARD_BYTES
        shards[-1].append(tensor)
        space -= tensor.size
    places: dict[str, str] = {}
    generator = random.Random(0)
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / name, shard, generator)
        places |= {tensor.name: name for tensor in shard}
    for name, content in [
        ("config.json", wrapped(config) | {"eos_token_id": config["vocab_size"] - 1}),
        ("model.safetensors.index.json", {"weight_map": places}),
        ("tokenizer.json", tokenizer(config["vocab_size"])),
    ]:
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return sum(tensor.size for shard in shards for tensor in shard)


def measure(binary: Path, folder: Path, prompt_tokens: int, options: list[str]) -> str:
    """One prefill and one decoding pass. Each capital letter is a token."""
    prompt = "".join(itertools.islice(itertools.cycle(string.ascii_uppercase), prompt_tokens))
    command = ["/usr/bin/time", "-l" if sys.platform == "darwin" else "-v", str(binary), "run"]
    command += ["--model", str(folder), "--json", "--quiet", "--raw", "--no-speculation"]
    command += ["--temperature=0", "--ignore-eos", "--max-tokens=2", *options, prompt]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    peak = re.search(r"Maximum resident.*: (\d+)|(\d+) +peak memory footprint", done.stderr)
    if done.returncode != 0 or peak is None:
        sys.exit(done.stderr)
    peak_bytes = 1024 * int(peak[1]) if peak[1] else int(peak[2])
    run = harness.Run(json.loads(done.stdout))
    return (
        f"{len(run.answer['prompt_token_ids'])} + {len(run.answer['token_ids'])} tokens in "
        f"{run['passes']:.0f} passes, {run['bytes_read'] / 1e9:.1f} GB read, "
        f"peak resident set {peak_bytes / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.epilog = "Other options go to `queuellm run`."
    parser.add_argument("model", choices=MODELS | HYBRIDS)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--prompt-tokens", type=int, default=4)
    parser.add_argument("--layers", type=int, help="keep only so many layers")
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk that has holes")
    parser.add_argument("--write-only", action="store_true", help="leave the model in FOLDER/MODEL")
    args, options = parser.parse_known_args()
    config = (MODELS | HYBRIDS)[args.model] | (
        {"num_hidden_layers": args.layers} if args.layers else {}
    )
    if args.write_only:
        (args.folder / args.model).mkdir()
        write_model(args.folder / args.model, config)
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        size = write_model(Path(folder), config)
        plan = [args.binary, "plan", "--model", folder, "--memory", args.memory]
        subprocess.run(plan, check=True)
        options = ["--memory", args.memory, *options]
        outcome = measure(args.binary, Path(folder), args.prompt_tokens, options)
    print(f"{args.model}, {size / 1e9:.1f} GB, --memory {args.memory}: {outcome}")


if __name__ == "__main__":
    main()
