"""Writes a GGUF file with the layers of Qwen3-30B-A3B at Q4_K_M, and random weights."""

import json
import math
import os
import random
import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 2048, 32, 4, 128
EXPERTS, USED, WIDTH = 128, 8, 768
# What a layer adds to the residual's variance. It decides how well the next layer's routing can be
# guessed: this gets about three experts in four right, as is reported of trained models.
NOVELTY = 0.1
# The RMS of a feed-forward's output, if its matrices keep the RMS of their inputs.
FEED_FORWARD_GAIN = 0.23
ALIGNMENT = 32
Metadata = dict[str, float | str | list[int] | list[str]]


@dataclass(frozen=True)
class Type:
    id: int
    block_values: int
    block_bytes: int


F32, Q4_K, Q6_K = Type(0, 1, 4), Type(12, 256, 144), Type(14, 256, 210)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: Type
    # The RMS of a product over that of its input. Norms have none.
    gain: float | None = None
    # Every value of a tensor with no gain.
    constant: float = 1
    suffix: str = ".weight"

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes


def tensors(layers: int, vocab: int) -> list[Tensor]:
    result = [Tensor("token_embd", (vocab, HIDDEN), Q4_K, math.sqrt(HIDDEN))]
    for layer in range(layers):
        added = math.sqrt(NOVELTY * (1 + NOVELTY) ** layer)
        finer = Q4_K if layer % 2 else Q6_K
        block = f"blk.{layer}."
        result += [
            Tensor(block + "attn_norm", (HIDDEN,), F32),
            Tensor(block + "attn_q", (HEADS * HEAD_DIM, HIDDEN), Q4_K, 1),
            Tensor(block + "attn_q_norm", (HEAD_DIM,), F32),
            Tensor(block + "attn_k", (KV_HEADS * HEAD_DIM, HIDDEN), Q4_K, 1),
            Tensor(block + "attn_k_norm", (HEAD_DIM,), F32),
            Tensor(block + "attn_v", (KV_HEADS * HEAD_DIM, HIDDEN), finer, 1),
            Tensor(block + "attn_output", (HIDDEN, HEADS * HEAD_DIM), Q4_K, added / 2),
            Tensor(block + "ffn_norm", (HIDDEN,), F32),
            Tensor(block + "ffn_gate_inp", (EXPERTS, HIDDEN), F32, 1),
            Tensor(block + "ffn_gate_exps", (EXPERTS, WIDTH, HIDDEN), Q4_K, 1),
            Tensor(block + "ffn_up_exps", (EXPERTS, WIDTH, HIDDEN), Q4_K, 1),
            Tensor(
                block + "ffn_down_exps", (EXPERTS, HIDDEN, WIDTH), finer, added / FEED_FORWARD_GAIN
            ),
        ]
    head = [Tensor("output_norm", (HIDDEN,), F32), Tensor("output", (vocab, HIDDEN), Q6_K, 1)]
    return result + head


def pattern(tensor: Tensor, rng: random.Random) -> bytes:
    """Random weights to repeat. Their count is prime, so that no two experts are alike."""
    if tensor.gain is None:
        return struct.pack("<f", tensor.constant) * tensor.shape[0]
    deviation = tensor.gain / math.sqrt(tensor.shape[-1])
    if tensor.type == F32:
        return array("f", (rng.gauss(0, deviation) for _ in range(20_011))).tobytes()
    count, size = 20_011, tensor.type.block_bytes
    blocks = bytearray(rng.randbytes(count * size))
    if tensor.type == Q4_K:
        step = deviation / 4.61
        at, scales = 0, struct.pack("<ee", step, 7.5 * step) + b"\x01" * 8 + b"\x11" * 4
    else:
        at, scales = 192, b"\x01\xff" * 8 + struct.pack("<e", deviation / 18.5)
    for offset, byte in enumerate(scales, at):
        blocks[offset::size] = bytes([byte]) * count
    return bytes(blocks)


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value: float | str | list[int] | list[str]) -> bytes:
    if isinstance(value, list):
        items = [typed(item) for item in value]
        kind = struct.pack("<I", 5) if isinstance(value[0], int) else items[0][:4]
        return struct.pack("<I4sQ", 9, kind, len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def write(path: Path, layers: int, tokenizer: Path) -> None:
    settings: Metadata = {
        "general.architecture": "qwen3moe",
        "qwen3moe.block_count": layers,
        "qwen3moe.context_length": 8192,
        "qwen3moe.embedding_length": HIDDEN,
        "qwen3moe.feed_forward_length": USED * WIDTH,
        "qwen3moe.expert_feed_forward_length": WIDTH,
        "qwen3moe.expert_count": EXPERTS,
        "qwen3moe.expert_used_count": USED,
        "qwen3moe.attention.head_count": HEADS,
        "qwen3moe.attention.head_count_kv": KV_HEADS,
        "qwen3moe.attention.key_length": HEAD_DIM,
        "qwen3moe.attention.value_length": HEAD_DIM,
        "qwen3moe.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3moe.rope.freq_base": 1e6,
    }
    write_gguf(path, settings, lambda vocab: tensors(layers, vocab), tokenizer)


def write_gguf(
    path: Path, settings: Metadata, tensors_for: Callable[[int], list[Tensor]], tokenizer: Path
) -> None:
    """`tokenizer` is SmolLM2's tokenizer.json, so that the model can have a draft."""
    definition = json.loads(tokenizer.read_text())
    ids: dict[str, int] = definition["model"]["vocab"]
    special = {token["id"] for token in definition["added_tokens"]}
    merges: list[str] = [
        merge if isinstance(merge, str) else " ".join(merge)
        for merge in definition["model"]["merges"]
    ]
    metadata: Metadata = {
        **settings,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.__getitem__),
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in range(len(ids))],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    listed = tensors_for(len(ids))
    header = b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(metadata))
    header += b"".join(text(key) + typed(value) for key, value in metadata.items())
    offset = 0
    for tensor in listed:
        rank, shape = len(tensor.shape), reversed(tensor.shape)
        header += text(tensor.name + tensor.suffix)
        header += struct.pack(f"<I{rank}QIQ", rank, *shape, tensor.type.id, offset)
        offset += tensor.size

    rng = random.Random(1)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for tensor in listed:
            weights = pattern(tensor, rng)
            for start in range(0, tensor.size, len(weights)):
                file.write(weights[: tensor.size - start])
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    partial.rename(path)
