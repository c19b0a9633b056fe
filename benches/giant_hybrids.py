"""The configs and tensors of Kimi K3, for giants.py."""

from collections.abc import Iterator

from giant_shapes import BYTE_TOKENS, Config, Tensor, feed_forward, latent_attention, matrix, norm

K3_ATTENDING = [*range(4, 93, 4), 93]
KIMI_K3: Config = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 93,
    "first_k_dense_replace": 1,
    "attn_res_block_size": 12,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "kda_layers": [number for number in range(1, 94) if number not in K3_ATTENDING],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
    },
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "vocab_size": 163840,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"all": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}},
    },
}


def kda(config: Config, name: str) -> Iterator[Tensor]:
    sizes, hidden = config["linear_attn_config"], config["hidden_size"]
    heads, dim = sizes["num_heads"], sizes["head_dim"]
    width, taps = heads * dim, sizes["short_conv_kernel_size"]
    shapes = dict.fromkeys("qkvg", (width, hidden)) | {"o": (hidden, width), "b": (heads, hidden)}
    for part, (rows, cols) in (shapes | {"f_a": (dim, hidden), "f_b": (width, dim)}).items():
        yield from matrix(config, f"{name}.{part}_proj", rows, cols)
    yield from (Tensor(f"{name}.{part}_conv1d.weight", "F32", [width, 1, taps]) for part in "qkv")
    yield Tensor(f"{name}.A_log", "F32", [dim])
    yield Tensor(f"{name}.dt_bias", "F32", [width])
    yield norm(f"{name}.o_norm", dim)


def latent_experts(config: Config, name: str) -> Iterator[Tensor]:
    count, width = config["num_experts"], config["moe_intermediate_size"]
    hidden, latent = config["hidden_size"], config["routed_expert_hidden_size"]
    yield Tensor(f"{name}.gate.weight", "BF16", [count, hidden], count)
    yield Tensor(f"{name}.gate.e_score_correction_bias", "F32", [count])
    yield from feed_forward(config, f"{name}.shared_experts", config["num_shared_experts"] * width)
    yield from matrix(config, f"{name}.routed_expert_down_proj", latent, hidden)
    yield norm(f"{name}.routed_expert_norm", latent)
    yield from matrix(config, f"{name}.routed_expert_up_proj", hidden, latent)
    for index in range(count):
        for part, rows, cols in [(1, width, latent), (2, latent, width), (3, width, latent)]:
            yield Tensor(f"{name}.experts.{index}.w{part}.weight_packed", "U8", [rows, cols // 2])
            yield Tensor(f"{name}.experts.{index}.w{part}.weight_scale", "U8", [rows, cols // 32])


def kimi_k3(config: Config) -> Iterator[Tensor]:
    hidden, vocab = config["hidden_size"], config["vocab_size"]

    def scorer(name: str) -> list[Tensor]:
        return [norm(f"{name}_norm", hidden), Tensor(f"{name}_proj.weight", "BF16", [1, hidden])]

    yield from matrix(config, "model.embed_tokens", vocab, hidden, random_rows=BYTE_TOKENS)
    for index in range(config["num_hidden_layers"]):
        layer, mixer = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        yield from [*scorer(f"{layer}.self_attention_res"), *scorer(f"{layer}.mlp_res")]
        yield from (norm(f"{layer}.{it}_layernorm", hidden) for it in ["input", "post_attention"])
        if index + 1 in config["linear_attn_config"]["kda_layers"]:
            yield from kda(config, mixer)
        else:
            yield from latent_attention(config, mixer)
            values = config["num_attention_heads"] * config["v_head_dim"]
            yield from matrix(config, f"{mixer}.g_proj", values, hidden)
        if index < config["first_k_dense_replace"]:
            yield from feed_forward(config, f"{layer}.mlp", config["intermediate_size"])
        else:
            yield from latent_experts(config, f"{layer}.block_sparse_moe")
    yield from [*scorer("model.output_attn_res"), norm("model.norm", hidden)]
    yield from matrix(config, "lm_head", vocab, hidden)


HYBRIDS = {"kimi-k3": KIMI_K3}
# By `model_type`.
LAYOUTS = {"kimi_linear": kimi_k3}
