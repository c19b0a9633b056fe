"""The configs of the largest open models, and the tensors that their files hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
LLAMA_70B: Config = LLAMA_405B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
QWEN_235B: Config = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "moe_intermediate_size": 1536,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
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
KIMI_K2: Config = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": DEEPSEEK_V3["rope_scaling"] | {"factor": 32, "beta_fast": 1},
}
GPT_OSS_120B: Config = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN_397B: Config = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 60,
    "full_attention_interval": 4,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
DEEPSEEK_V4_FLASH: Config = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_hash_layers": 3,
    "hidden_size": 4096,
    "hc_mult": 4,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "vocab_size": 129280,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
DEEPSEEK_V4_PRO: Config = DEEPSEEK_V4_FLASH | {
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
}
GLM: Config = {
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "num_experts_per_tok": 8,
    "vocab_size": 154880,
}
GLM_5: Config = GLM | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "rope_parameters": {"rope_theta": 1e6},
}
GLM_FLASH: Config = GLM | {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 45,
    "hidden_size": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "n_routed_experts": 288,
    "index_kpool": 4,
    "hc_mult": 4,
    "linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4},
}
DEEPSEEK_V41: Config = DEEPSEEK_V4_FLASH | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "num_hash_layers": 0,
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
}
# The `model_type` of the multimodal model that a language model is published in.
WRAPPERS = {"qwen3_5_moe_text": "qwen3_5_moe", "glm5_next_text": "glm5_next"}
GROUP, BLOCK = 64, 128
MLX: Config = {"quantization": {"group_size": GROUP, "bits": 4}}
FP8: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
MODELS = {
    "llama-70b": LLAMA_70B | MLX,
    "llama-405b": LLAMA_405B | MLX,
    "deepseek-671b": DEEPSEEK_V3 | MLX,
    "deepseek-671b-fp8": DEEPSEEK_V3 | FP8,
    "deepseek-v4-flash": DEEPSEEK_V4_FLASH | FP8,
    "deepseek-v4-pro": DEEPSEEK_V4_PRO | FP8,
    "deepseek-v4.1": DEEPSEEK_V41,
    "kimi-k2": KIMI_K2 | MLX,
    "kimi-k2-fp8": KIMI_K2 | FP8,
    "gpt-oss-120b": GPT_OSS_120B,
    "qwen3-235b": QWEN_235B | MLX,
    "qwen3.5-397b": QWEN_397B | MLX,
    "glm-5": GLM_5 | MLX,
    "glm-5.3-flash": GLM_FLASH | MLX,
}
ITEM_BYTES = {"U32": 4, "F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}
ITEM_BYTES |= {"I64": 8, "I8": 1, "F8_E8M0": 1}
BYTE_TOKENS = 256


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: list[int]
    # How many of its first rows are really written.
    random_rows: int = 0
    # What it begins with, where random bytes would not do.
    content: bytes = b""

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
    elif "_proj" in name and config["quantization_config"]["quant_method"] == "fp8":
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


def biased_experts(config: Config, name: str) -> Iterator[Tensor]:
    """gpt-oss's, in MXFP4."""
    count, hidden = config["num_local_experts"], config["hidden_size"]
    width = config["intermediate_size"]
    yield Tensor(f"{name}.router.weight", "BF16", [count, hidden], count)
    yield Tensor(f"{name}.router.bias", "BF16", [count])
    for part, rows, cols in [("gate_up", 2 * width, hidden), ("down", hidden, width)]:
        stack = f"{name}.experts.{part}_proj"
        yield Tensor(f"{stack}_blocks", "U8", [count, rows, cols // 32, 16])
        yield Tensor(f"{stack}_scales", "U8", [count, rows, cols // 32])
        yield Tensor(f"{stack}_bias", "BF16", [count, rows])


def gated_experts(config: Config, name: str) -> Iterator[Tensor]:
    """Qwen's. A shared expert has a gate."""
    count, hidden = config["num_experts"], config["hidden_size"]
    yield from matrix(config, f"{name}.gate", count, hidden, random_rows=count)
    if shared_width := config.get("shared_expert_intermediate_size"):
        yield from matrix(config, f"{name}.shared_expert_gate", 1, hidden)
        yield from feed_forward(config, f"{name}.shared_expert", shared_width)
    yield from feed_forward(config, f"{name}.switch_mlp", config["moe_intermediate_size"], count)


def delta_net(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, rows in [("qkv", mixed), ("z", values), ("b", heads), ("a", heads)]:
        yield from matrix(config, f"{name}.in_proj_{part}", rows, hidden)
    yield Tensor(f"{name}.conv1d.weight", "BF16", [mixed, config["linear_conv_kernel_dim"], 1])
    yield Tensor(f"{name}.A_log", "F32", [heads])
    yield Tensor(f"{name}.dt_bias", "BF16", [heads])
    yield norm(f"{name}.norm", config["linear_value_head_dim"])
    yield from matrix(config, f"{name}.out_proj", hidden, values)


def attention(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim, is_gated = config.get("head_dim", hidden // heads), "linear_num_key_heads" in config
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    inputs = [("q", queries * (2 if is_gated else 1)), ("k", keys), ("v", keys)]
    for part, rows, cols in [*((*it, hidden) for it in inputs), ("o", hidden, queries)]:
        yield from matrix(config, f"{name}.{part}_proj", rows, cols)
        if config.get("attention_bias"):
            yield Tensor(f"{name}.{part}_proj.bias", "BF16", [rows])
    if "num_experts" in config:
        yield from (norm(f"{name}.{part}_norm", head_dim) for part in "qk")
    if config["model_type"] == "gpt_oss":
        yield Tensor(f"{name}.sinks", "BF16", [heads])


def latent_attention(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank, value = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield from matrix(config, f"{name}.q_a_proj", q_rank, hidden)
    yield norm(f"{name}.q_a_layernorm", q_rank)
    yield from matrix(config, f"{name}.q_b_proj", heads * (plain + rotary), q_rank)
    yield from matrix(config, f"{name}.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
    yield norm(f"{name}.kv_a_layernorm", kv_rank)
    yield from matrix(config, f"{name}.kv_b_proj", heads * (plain + value), kv_rank)
    yield from matrix(config, f"{name}.o_proj", hidden, heads * value)
    if "index_topk" in config:
        yield from indexer(config, f"{name}.indexer")


def indexer(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    yield from matrix(config, f"{name}.wq_b", heads * width, config["q_lora_rank"])
    yield from matrix(config, f"{name}.wk", width, hidden)
    yield from matrix(config, f"{name}.weights_proj", heads, hidden)
    yield norm(f"{name}.k_norm", width)
    yield Tensor(f"{name}.k_norm.bias", "BF16", [width])
    if pool := config.get("index_kpool"):
        yield Tensor(f"{name}.index_kpool_compress_gate", "BF16", [width, hidden])
        yield Tensor(f"{name}.index_kpool_compress_ape", "BF16", [pool, width])


def kda(config: Config, name: str) -> Iterator[Tensor]:
    hidden, own = config["hidden_size"], config["linear_attn_config"]
    heads, head_dim, taps = own["num_heads"], own["head_dim"], own["short_conv_kernel_size"]
    for part in "qkv":
        yield from matrix(config, f"{name}.{part}_proj", heads * head_dim, hidden)
        yield Tensor(f"{name}.{part}_conv1d.weight", "BF16", [heads * head_dim, 1, taps])
    for gate in "fg":
        yield from matrix(config, f"{name}.{gate}_a_proj", head_dim, hidden)
        yield from matrix(config, f"{name}.{gate}_b_proj", heads * head_dim, head_dim)
    yield from matrix(config, f"{name}.b_proj", heads, hidden)
    yield Tensor(f"{name}.A_log", "F32", [heads])
    yield Tensor(f"{name}.dt_bias", "F32", [heads * head_dim])
    yield norm(f"{name}.o_norm", head_dim)
    yield from matrix(config, f"{name}.o_proj", hidden, heads * head_dim)


def hyper_connections(config: Config, layer: str) -> Iterator[Tensor]:
    streams = config["hc_mult"]
    weights = streams * (2 + streams)
    for block in ["attn", "ffn"]:
        yield Tensor(f"{layer}.hc_{block}_fn", "BF16", [weights, streams * config["hidden_size"]])
        yield Tensor(f"{layer}.hc_{block}_base", "F32", [weights])
        yield Tensor(f"{layer}.hc_{block}_scale", "F32", [3])


def v4_matrix(
    config: Config, name: str, rows: int, cols: int, is_expert: bool = False
) -> Iterator[Tensor]:
    """FP8 in blocks, or MXFP4, as DeepSeek-V4 is published."""
    codes = ("I8", [rows, cols // 2]) if is_expert else ("F8_E4M3", [rows, cols])
    block = config["quantization_config"]["weight_block_size"][0]
    scales = [rows, cols // 32] if is_expert else [rows // block, cols // block]
    yield Tensor(f"{name}.weight", *codes)
    yield Tensor(f"{name}.scale", "F8_E8M0", scales)


def v4_connection(config: Config, name: str, weights: int, scales: int) -> Iterator[Tensor]:
    yield Tensor(f"{name}_fn", "F32", [weights, config["hc_mult"] * config["hidden_size"]])
    yield Tensor(f"{name}_base", "F32", [weights])
    yield Tensor(f"{name}_scale", "F32", [scales])


def v4_attention(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads, width = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, grouped = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    yield from v4_matrix(config, f"{name}.wq_a", rank, hidden)
    yield from v4_matrix(config, f"{name}.wq_b", heads * width, rank)
    yield from v4_matrix(config, f"{name}.wkv", width, hidden)
    yield from v4_matrix(config, f"{name}.wo_a", grouped, heads * width // config["o_groups"])
    yield from v4_matrix(config, f"{name}.wo_b", hidden, grouped)
    yield from [norm(f"{name}.q_norm", rank), norm(f"{name}.kv_norm", width)]
    yield Tensor(f"{name}.attn_sink", "F32", [heads])


def v4_index_queries(config: Config, name: str) -> Iterator[Tensor]:
    heads, rank = config["index_n_heads"], config["q_lora_rank"]
    yield from v4_matrix(config, f"{name}.indexer.wq_b", heads * config["index_head_dim"], rank)
    yield Tensor(f"{name}.indexer.weights_proj.weight", "BF16", [heads, config["hidden_size"]])


def v41_entries_and_table(config: Config, layer: str, index: int) -> Iterator[Tensor]:
    hidden, width, key = config["hidden_size"], config["head_dim"], config["index_head_dim"]
    if index in config["index_source_layer_ids"]:
        yield from v4_index_queries(config, f"{layer}.attn")
    if index in config["kv_source_layer_ids"]:
        for part in ["wkv", "wgate"][: config["compress_ratios"][index]]:
            yield Tensor(f"{layer}.attn.compressor.{part}.weight", "BF16", [width, hidden])
        yield Tensor(f"{layer}.attn.indexer.wk.weight", "BF16", [key, width])
        yield norm(f"{layer}.attn.compressor.norm", width)
        yield norm(f"{layer}.attn.indexer.k_norm", key)
    if index in config["engram_layer_ids"]:
        rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(index)]
        cols, streams = config["engram_head_dim"], config["hc_mult"]
        heads = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
        yield Tensor(f"{layer}.engram.embed.weight", "F8_E4M3", [rows, cols])
        yield Tensor(f"{layer}.engram.embed.scale", "F8_E8M0", [rows, cols // 32])
        yield from v4_matrix(config, f"{layer}.engram.wkv", (streams + 1) * hidden, heads * cols)
        yield from (Tensor(f"{layer}.engram.{it}_weight", "BF16", [streams, hidden]) for it in "qk")


def v4_entries(config: Config, name: str, ratio: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    compressors = {f"{name}.compressor": config["head_dim"]} if ratio else {}
    if ratio == 4:
        compressors[f"{name}.indexer.compressor"] = config["index_head_dim"]
        yield from v4_index_queries(config, name)
    for compressor, entry in compressors.items():
        inputs = entry * (2 if ratio == 4 else 1)
        for part in ["wkv", "wgate"]:
            yield Tensor(f"{compressor}.{part}.weight", "BF16", [inputs, hidden])
        yield Tensor(f"{compressor}.ape", "F32", [ratio, inputs])
        yield norm(f"{compressor}.norm", entry)


def v4_experts(config: Config, name: str, is_hashed: bool) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count, used = config["n_routed_experts"], config["num_experts_per_tok"]
    yield Tensor(f"{name}.gate.weight", "BF16", [count, hidden], count)
    if is_hashed:
        table = b"".join(
            (entry % count).to_bytes(8, "little") for entry in range(BYTE_TOKENS * used)
        )
        yield Tensor(f"{name}.gate.tid2eid", "I64", [config["vocab_size"], used], content=table)
    else:
        yield Tensor(f"{name}.gate.bias", "F32", [count])
    for expert in ["shared_experts", *(f"experts.{index}" for index in range(count))]:
        for part, shape in [
            ("w1", [width, hidden]),
            ("w2", [hidden, width]),
            ("w3", [width, hidden]),
        ]:
            is_routed = expert != "shared_experts"
            yield from v4_matrix(config, f"{name}.{expert}.{part}", shape[0], shape[1], is_routed)


def v4_tensors(config: Config) -> Iterator[Tensor]:
    hidden, vocab, streams = config["hidden_size"], config["vocab_size"], config["hc_mult"]
    is_v4 = config["model_type"] == "deepseek_v4"
    yield Tensor("embed.weight", "BF16", [vocab, hidden], BYTE_TOKENS)
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        for block in ["attn", "ffn"]:
            yield from v4_connection(config, f"{layer}.hc_{block}", (2 + streams) * streams, 3)
            yield norm(f"{layer}.{block}_norm", hidden)
        yield from v4_attention(config, f"{layer}.attn")
        if is_v4:
            yield from v4_entries(config, f"{layer}.attn", config["compress_ratios"][index])
        else:
            yield from v41_entries_and_table(config, layer, index)
        yield from v4_experts(config, f"{layer}.ffn", index < config["num_hash_layers"])
    if is_v4:
        yield from v4_connection(config, "hc_head", streams, 1)
    yield norm("norm", hidden)
    yield Tensor("head.weight", "BF16", [vocab, hidden])


def tensors(config: Config) -> Iterator[Tensor]:
    if config["model_type"] in ("deepseek_v4", "deepseek_v41"):
        yield from v4_tensors(config)
        return
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    yield from matrix(config, "model.embed_tokens", vocab, hidden, random_rows=BYTE_TOKENS)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield norm(f"{layer}.input_layernorm", hidden)
        if "hc_mult" in config:
            yield from hyper_connections(config, layer)
        if "linear_attn_config" in config and index % 4 != 3:
            yield from kda(config, f"{layer}.self_attn")
        elif (index + 1) % config.get("full_attention_interval", 1):
            yield from delta_net(config, f"{layer}.linear_attn")
        elif "kv_lora_rank" in config:
            yield from latent_attention(config, f"{layer}.self_attn")
        else:
            yield from attention(config, f"{layer}.self_attn")
        yield norm(f"{layer}.post_attention_layernorm", hidden)
        if "num_local_experts" in config:
            yield from biased_experts(config, f"{layer}.mlp")
        elif "num_experts" in config:
            yield from gated_experts(config, f"{layer}.mlp")
        elif index < config.get("first_k_dense_replace", math.inf):
            yield from feed_forward(config, f"{layer}.mlp", config["intermediate_size"])
        else:
            yield from experts(config, f"{layer}.mlp")
    yield norm("model.norm", hidden)
    yield from matrix(config, "lm_head", vocab, hidden)


def wrapped(config: Config) -> Config:
    """What config.json holds."""
    outer = WRAPPERS.get(config["model_type"])
    return {"model_type": outer, "text_config": config} if outer else config
