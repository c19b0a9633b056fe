"""The configs and tensors of Kimi K3 and Qwen3.8-Flash-Next, for giants.py."""

from collections.abc import Iterator

from giant_shapes import (
    BYTE_TOKENS,
    FP8,
    Config,
    Tensor,
    attention,
    delta_net,
    feed_forward,
    latent_attention,
    matrix,
    norm,
)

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
FLASH_NEXT: Config = FP8 | {
    "model_type": "qwen4_exp_text",
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "hidden_size": 2560,
    "hc_count": 4,
    "hc_lowrank": 320,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "ple_layer_ids": [2],
    "vocab_size": 248320,
    "eos_token_id": 248044,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# Flash-Next's n-gram table: its shards, the rows of each, and their width.
TABLE = [128, 2_500_012, 160]
BF16: Config = {"quantization_config": {"quant_method": None}}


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


def gated_connection(config: Config, name: str, writes: bool = True) -> Iterator[Tensor]:
    streams, rank = config["hc_count"], config["hc_lowrank"]
    residual = streams * config["hidden_size"]
    yield norm(f"{name}.hc_norm", residual)
    yield Tensor(f"{name}.input_mix_weight_down.weight", "BF16", [rank, residual])
    yield Tensor(f"{name}.input_mix_weight_up.weight", "BF16", [residual, rank])
    if writes:
        yield Tensor(f"{name}.block_inject_weight.weight", "BF16", [streams, residual])


def ngram_layer(config: Config, name: str) -> Iterator[Tensor]:
    hidden, table = config["hidden_size"], f"{name}.ple_embedding.ngram_embedding"
    residual = config["hc_count"] * hidden
    yield Tensor(f"{name}.key_proj.weight", "BF16", [residual, hidden])
    yield Tensor(f"{name}.value_proj.weight", "BF16", [hidden, hidden])
    yield Tensor(f"{name}.conv1d.weight", "BF16", [residual, 1, 4])
    yield from (norm(f"{name}.norm_{part}", residual) for part in ["key", "query", "conv"])
    yield Tensor(f"{table}.weight_scale", "BF16", [1], 1)
    yield from (
        Tensor(f"{table}.shard_{it}.weight", "F8_E4M3", TABLE[1:]) for it in range(TABLE[0])
    )


def flash_next(config: Config) -> Iterator[Tensor]:
    """Only the routed experts and the table are in FP8."""
    hidden, vocab, count = config["hidden_size"], config["vocab_size"], config["num_experts"]
    plain, index_dim = config | BF16, config["indexer_head_dim"]
    yield from matrix(plain, "model.embed_tokens", vocab, hidden, random_rows=BYTE_TOKENS)
    for index in range(config["num_hidden_layers"]):
        layer, mlp = f"model.layers.{index}", f"model.layers.{index}.mlp"
        if index + 1 in config["ple_layer_ids"]:
            yield from ngram_layer(config, f"{layer}.ple")
        for block in ["attn", "mlp"]:
            yield from gated_connection(config, f"{layer}.{block}_hyper_connection")
        if (index + 1) % config["full_attention_interval"]:
            yield from delta_net(plain, f"{layer}.linear_attn")
        else:
            yield from attention(plain, f"{layer}.self_attn")
            indexer, heads = f"{layer}.self_attn.indexer", config["indexer_n_heads"] + 1
            yield from matrix(plain, f"{indexer}.index_qk_proj", heads * index_dim, hidden)
            yield from (norm(f"{indexer}.{part}_layernorm", index_dim) for part in "qk")
        yield from matrix(plain, f"{mlp}.gate", count, hidden, random_rows=count)
        yield from matrix(plain, f"{mlp}.shared_expert_gate", 1, hidden)
        yield from feed_forward(
            plain, f"{mlp}.shared_expert", config["shared_expert_intermediate_size"]
        )
        for it in range(count):
            yield from feed_forward(config, f"{mlp}.experts.{it}", config["moe_intermediate_size"])
    yield from gated_connection(config, "model.hyper_connection_mixer", writes=False)
    yield from matrix(plain, "lm_head", vocab, hidden)


HYBRIDS = {"kimi-k3": KIMI_K3, "flash-next": FLASH_NEXT}
# By `model_type`.
LAYOUTS = {"kimi_linear": kimi_k3, "qwen4_exp_text": flash_next}
