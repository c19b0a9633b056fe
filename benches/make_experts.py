"""Writes a mixture of experts that gives real text, as a `qwen3moe` GGUF.

`granite` rewrites granite-3.1-1b-a400m-instruct exactly, so the routing is a trained model's (8 of
32). `--widen N` repeats each expert's neurons N times: the same answers, from 2.4 GB of experts for
each N.

`upcycle` copies each feed-forward of SmolLM2-360M-Instruct into 128 experts, of which 4 are used
(32 GB in Q8_0). The text does not depend on the router, so SmolLM2-135M-Instruct remains a true
draft. Routers are centroids of the layer's real inputs, so routing follows the text and is skewed.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

Config = dict[str, Any]
Tensors = Iterator[tuple[str, Type, Callable[[], np.ndarray]]]
# Qwen3 normalises queries and keys. At this size epsilon dominates, and the norm is linear.
TINY = 2.0**-24


def stored(weight: torch.Tensor, kind: Type) -> np.ndarray:
    if kind == Type.BF16:
        return np.asarray(weight.bfloat16().contiguous().view(torch.uint8))
    return np.asarray(gguf.quantize(weight.float().numpy(), kind))


def fixed(name: str, weight: torch.Tensor) -> tuple[str, Type, Callable[[], np.ndarray]]:
    kind = Type.F32 if weight.dim() == 1 or "gate_inp" in name else Type.BF16
    return name, kind, lambda: stored(weight, kind)


def trunk(weights: dict[str, torch.Tensor], config: Config, layer: int) -> Tensors:
    """A layer's norms and attention, with Granite's multipliers folded in."""

    def part(name: str) -> torch.Tensor:
        return weights[f"model.layers.{layer}.{name}.weight"].float()

    head = config["hidden_size"] // config["num_attention_heads"]
    undo = torch.full((head,), config["rms_norm_eps"] ** 0.5 / TINY)
    parts = {
        "attn_norm": part("input_layernorm"),
        "ffn_norm": part("post_attention_layernorm"),
        "attn_q": part("self_attn.q_proj") * TINY,
        "attn_k": part("self_attn.k_proj") * TINY,
        "attn_q_norm": undo * config.get("attention_multiplier", head**-0.5) * head**0.5,
        "attn_k_norm": undo,
        "attn_v": part("self_attn.v_proj"),
        "attn_output": part("self_attn.o_proj"),
    }
    return (fixed(f"blk.{layer}.{name}", weight) for name, weight in parts.items())


def granite(weights: dict[str, torch.Tensor], layer: int, widen: int) -> Tensors:
    prefix = f"model.layers.{layer}.block_sparse_moe"
    gate, up = weights[f"{prefix}.input_linear.weight"].chunk(2, dim=1)
    down = weights[f"{prefix}.output_linear.weight"]
    yield fixed(f"blk.{layer}.ffn_gate_inp", weights[f"{prefix}.router.layer.weight"])
    yield (
        f"blk.{layer}.ffn_gate_exps",
        Type.BF16,
        lambda: stored(gate.repeat(1, widen, 1), Type.BF16),
    )
    yield f"blk.{layer}.ffn_up_exps", Type.BF16, lambda: stored(up.repeat(1, widen, 1), Type.BF16)
    yield (
        f"blk.{layer}.ffn_down_exps",
        Type.BF16,
        lambda: stored((down.float() / widen).repeat(1, 1, widen), Type.BF16),
    )


def upcycled(weights: dict[str, torch.Tensor], layer: int, router: torch.Tensor) -> Tensors:
    yield fixed(f"blk.{layer}.ffn_gate_inp", router)
    for name in ("gate", "up", "down"):
        one = stored(weights[f"model.layers.{layer}.mlp.{name}_proj.weight"], Type.Q8_0)
        yield f"blk.{layer}.ffn_{name}_exps", Type.Q8_0, partial(np.tile, one, (len(router), 1, 1))


def routers(source: Path, experts: int) -> list[torch.Tensor]:
    """For each layer, centroids of its inputs on prose and code, less their mean direction."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
    )
    seen: list[list[torch.Tensor]] = [[] for _ in model.model.layers]
    for inputs, block in zip(seen, model.model.layers):
        block.mlp.register_forward_pre_hook(
            lambda _, args, inputs=inputs: inputs.append(args[0][0, 1:])
        )
    for text in (
        Path(argparse.__file__).read_text(),
        Path("/usr/share/common-licenses/GPL-3").read_text(),
        torch.nn.LSTM.__doc__,
    ):
        model(torch.tensor([tokenizer(text[:9000]).input_ids[:600]]))
    found = []
    for inputs in seen:
        points = torch.cat(inputs)
        mean = torch.nn.functional.normalize(points.mean(0), dim=0)
        points = torch.nn.functional.normalize(points - torch.outer(points @ mean, mean))
        centroids = points[torch.randperm(len(points))[:experts]]
        for _ in range(8):
            centroids = torch.nn.functional.normalize(
                centroids.index_add(0, (points @ centroids.T).argmax(1), points)
            )
        found.append(centroids / 16)
    return found


def describe(
    writer: gguf.GGUFWriter, source: Path, config: Config, experts: int, used: int, width: int
) -> None:
    head = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(min(config["max_position_embeddings"], 8192))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(width)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(used)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    spec = json.loads((source / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in spec["added_tokens"]}
    vocab = spec["model"]["vocab"] | special
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if config["model_type"] == "llama" else "gpt-2")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([3 if i in special.values() else 1 for i in range(len(vocab))])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(
        json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe", choices=["granite", "upcycle"])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--widen", type=int, default=1)
    parser.add_argument("--experts", type=int, default=128)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    config, weights = (
        json.loads((args.source / "config.json").read_text()),
        load_file(args.source / "model.safetensors"),
    )
    writer = gguf.GGUFWriter(args.out, "qwen3moe")
    embedding = weights["model.embed_tokens.weight"].float()
    # The residual stream is divided by Granite's multiplier, so that no layer needs it.
    tensors = [
        fixed(
            "token_embd",
            embedding
            * config.get("embedding_multiplier", 1)
            / config.get("residual_multiplier", 1),
        ),
        fixed(
            "output_norm", weights["model.norm.weight"].float() / config.get("logits_scaling", 1)
        ),
        fixed("output", embedding),
    ]
    config["rms_norm_eps"] /= config.get("residual_multiplier", 1) ** 2
    layers = range(config["num_hidden_layers"])
    if args.recipe == "granite":
        describe(
            writer,
            args.source,
            config,
            config["num_local_experts"],
            config["num_experts_per_tok"],
            config["intermediate_size"] * args.widen,
        )
        mixtures = [granite(weights, layer, args.widen) for layer in layers]
    else:
        describe(writer, args.source, config, args.experts, 4, config["intermediate_size"])
        mixtures = [
            upcycled(weights, layer, router)
            for layer, router in enumerate(routers(args.source, args.experts))
        ]
    for layer in layers:
        tensors += [*trunk(weights, config, layer), *mixtures[layer]]
    for name, kind, make in tensors:  # made twice, so that only one is ever in memory
        data = make()
        writer.add_tensor_info(
            f"{name}.weight", data.shape, data.dtype, data.nbytes, raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, _, make in tensors:
        writer.write_tensor_data(make())
    writer.close()


if __name__ == "__main__":
    main()
