"""Peak memory of prefill and decoding on sparse files with the shapes of the largest open models.

Almost every weight is a hole, so this shows memory only: neither speed nor answers.
"""

import itertools
import json
import math
import random
import re
import string
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness

Config = dict[str, Any]

LLAMA_405B: Config = {
    "model_type": "llama",
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
DEEPSEEK_V3: Config = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
GROUP, BLOCK = 64, 128
MLX: Config = {"quantization": {"group_size": GROUP, "bits": 4}}
FP8: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
MODELS = {
    "llama-405b": LLAMA_405B | MLX,
    "deepseek-671b": DEEPSEEK_V3 | MLX,
    "deepseek-671b-fp8": DEEPSEEK_V3 | FP8,
}
ITEM_BYTES = {"U32": 4, "F32": 4, "BF16": 2, "F8_E4M3": 1}
SHARD_BYTES = 5 << 30
BYTE_TOKENS = 256


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: list[int]
    # How many of its first rows are really written.
    random_rows: int = 0

    @property
    def size(self) -> int:
        return ITEM_BYTES[self.dtype] * math.prod(self.shape)


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", "BF16", [width], width)


def matrix(config: Config, name: str, *shape: int, random_rows: int = 0) -> Iterator[Tensor]:
    *rows, cols = shape
    if "quantization" in config:
        yield Tensor(f"{name}.weight", "U32", [*rows, cols // 8], random_rows)
        for part in ["scales", "biases"]:
            yield Tensor(f"{name}.{part}", "BF16", [*rows, cols // GROUP], random_rows)
    elif "_proj" in name:
        yield Tensor(f"{name}.weight", "F8_E4M3", [*shape])
        yield Tensor(f"{name}.weight_scale_inv", "F32", [math.ceil(n / BLOCK) for n in shape])
    else:
        yield Tensor(f"{name}.weight", "BF16", [*shape], random_rows)


def feed_forward(config: Config, name: str, width: int, *stack: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield from matrix(config, f"{name}.gate_proj", *stack, width, hidden)
    yield from matrix(config, f"{name}.up_proj", *stack, width, hidden)
    yield from matrix(config, f"{name}.down_proj", *stack, hidden, width)


def experts(config: Config, name: str) -> Iterator[Tensor]:
    """The router is real, or every row would pick the same experts."""
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    yield Tensor(f"{name}.gate.weight", "BF16", [count, config["hidden_size"]], count)
    yield Tensor(f"{name}.gate.e_score_correction_bias", "F32", [count])
    yield from feed_forward(config, f"{name}.shared_experts", width)
    if "quantization" in config:
        yield from feed_forward(config, f"{name}.switch_mlp", width, count)
    else:
        for index in range(count):
            yield from feed_forward(config, f"{name}.experts.{index}", width)


def attention(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        keys = hidden // heads * config["num_key_value_heads"]
        for part, rows in [("q", hidden), ("k", keys), ("v", keys), ("o", hidden)]:
            yield from matrix(config, f"{name}.{part}_proj", rows, hidden)
        return
    q_rank, kv_rank, value = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield from matrix(config, f"{name}.q_a_proj", q_rank, hidden)
    yield norm(f"{name}.q_a_layernorm", q_rank)
    yield from matrix(config, f"{name}.q_b_proj", heads * (plain + rotary), q_rank)
    yield from matrix(config, f"{name}.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
    yield norm(f"{name}.kv_a_layernorm", kv_rank)
    yield from matrix(config, f"{name}.kv_b_proj", heads * (plain + value), kv_rank)
    yield from matrix(config, f"{name}.o_proj", hidden, heads * value)


def tensors(config: Config) -> Iterator[Tensor]:
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    yield from matrix(config, "model.embed_tokens", vocab, hidden, random_rows=BYTE_TOKENS)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield norm(f"{layer}.input_layernorm", hidden)
        yield from attention(config, f"{layer}.self_attn")
        yield norm(f"{layer}.post_attention_layernorm", hidden)
        if index < config.get("first_k_dense_replace", math.inf):
            yield from feed_forward(config, f"{layer}.mlp", config["intermediate_size"])
        else:
            yield from experts(config, f"{layer}.mlp")
    yield norm("model.norm", hidden)
    yield from matrix(config, "lm_head", vocab, hidden)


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
            file.write(noise)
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
    room = 0
    for tensor in tensors(config):
        if tensor.size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(tensor)
        room -= tensor.size
    places: dict[str, str] = {}
    generator = random.Random(0)
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / name, shard, generator)
        places |= {tensor.name: name for tensor in shard}
    for name, content in [
        ("config.json", config | {"eos_token_id": config["vocab_size"] - 1}),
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
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--prompt-tokens", type=int, default=4)
    parser.add_argument("--layers", type=int, help="keep only so many layers")
    parser.add_argument("--folder", type=Path, default=Path(), help="on a disk that has holes")
    parser.add_argument("--write-only", action="store_true", help="leave the model in FOLDER/MODEL")
    args, options = parser.parse_known_args()
    config = MODELS[args.model] | ({"num_hidden_layers": args.layers} if args.layers else {})
    if args.write_only:
        (args.folder / args.model).mkdir()
        write_model(args.folder / args.model, config)
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        size = write_model(Path(folder), config)
        options = ["--memory", args.memory, *options]
        outcome = measure(args.binary, Path(folder), args.prompt_tokens, options)
    print(f"{args.model}, {size / 1e9:.1f} GB, --memory {args.memory}: {outcome}")


if __name__ == "__main__":
    main()
