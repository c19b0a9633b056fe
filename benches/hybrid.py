"""A resident model with the layers of Qwen3.5-35B-A3B, here and in llama.cpp, taking turns.

It has eight layers of random weights at Q4_K_M, of which six are recurrent. Needs grpcurl on the PATH.
"""

import json
import math
import random
from functools import partial
from pathlib import Path

import harness
import peer_setup
import resident
from harness import Sample
from random_experts import F32, Q4_K, Q6_K, Metadata, Tensor, write_gguf

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 8, 2048, 16, 2, 256
KEY_HEADS, VALUE_HEADS, STATE_DIM, TAPS = 16, 32, 128, 4
EXPERTS, USED, WIDTH = 256, 8, 512
SETTINGS: Metadata = {
    "block_count": LAYERS,
    "context_length": 8192,
    "embedding_length": HIDDEN,
    "expert_feed_forward_length": WIDTH,
    "expert_shared_feed_forward_length": WIDTH,
    "expert_count": EXPERTS,
    "expert_used_count": USED,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "rope.dimension_count": HEAD_DIM // 4,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": STATE_DIM,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUE_HEADS * STATE_DIM,
}


def layer_tensors(layer: int) -> list[Tensor]:
    def tensor(name: str, *shape: int, gain: float = 1) -> Tensor:
        is_finer = layer % 2 == 0 and ("down" in name or name in ("attn_v", "attn_qkv"))
        return Tensor(f"blk.{layer}.{name}", shape, Q6_K if is_finer else Q4_K, gain)

    def floats(name: str, *shape: int, gain: float | None = None) -> Tensor:
        return Tensor(f"blk.{layer}.{name}", shape, F32, gain)

    values = VALUE_HEADS * STATE_DIM
    channels = 2 * KEY_HEADS * STATE_DIM + values
    recurrent = [
        tensor("attn_qkv", channels, HIDDEN),
        tensor("attn_gate", values, HIDDEN),
        tensor("ssm_alpha", VALUE_HEADS, HIDDEN),
        tensor("ssm_beta", VALUE_HEADS, HIDDEN),
        floats("ssm_conv1d", channels, TAPS, gain=1),
        Tensor(f"blk.{layer}.ssm_a", (VALUE_HEADS,), F32, constant=-0.1, suffix=""),
        Tensor(f"blk.{layer}.ssm_dt", (VALUE_HEADS,), F32, suffix=".bias"),
        floats("ssm_norm", STATE_DIM),
        tensor("ssm_out", HIDDEN, values, gain=0.3),
    ]
    attention = [
        tensor("attn_q", 2 * HEADS * HEAD_DIM, HIDDEN),
        floats("attn_q_norm", HEAD_DIM),
        tensor("attn_k", KV_HEADS * HEAD_DIM, HIDDEN),
        floats("attn_k_norm", HEAD_DIM),
        tensor("attn_v", KV_HEADS * HEAD_DIM, HIDDEN),
        tensor("attn_output", HIDDEN, HEADS * HEAD_DIM, gain=0.3),
    ]
    return [
        floats("attn_norm", HIDDEN),
        *(attention if layer % 4 == 3 else recurrent),
        floats("post_attention_norm", HIDDEN),
        floats("ffn_gate_inp", EXPERTS, HIDDEN, gain=1),
        floats("ffn_gate_inp_shexp", HIDDEN, gain=1),
        tensor("ffn_gate_shexp", WIDTH, HIDDEN),
        tensor("ffn_up_shexp", WIDTH, HIDDEN),
        tensor("ffn_down_shexp", HIDDEN, WIDTH),
        tensor("ffn_gate_exps", EXPERTS, WIDTH, HIDDEN),
        tensor("ffn_up_exps", EXPERTS, WIDTH, HIDDEN),
        tensor("ffn_down_exps", EXPERTS, HIDDEN, WIDTH),
    ]


def tensors(vocab: int) -> list[Tensor]:
    return [
        Tensor("token_embd", (vocab, HIDDEN), Q4_K, math.sqrt(HIDDEN)),
        *(tensor for layer in range(LAYERS) for tensor in layer_tensors(layer)),
        Tensor("output_norm", (HIDDEN,), F32),
        Tensor("output", (vocab, HIDDEN), Q6_K, 1),
    ]


def ours(server: harness.Server, words: list[str], work: str) -> Sample:
    """Like llama-bench's, the tokens are random: one that repeats would choose the same experts."""
    prompt, tokens = (resident.USUAL.prompt, 1) if work == "prefill" else (1, resident.TOKENS + 1)
    finished = server.generate("".join(random.sample(words, prompt)), tokens)
    stats = finished["stats"]
    if work == "prefill":
        return server.sample(finished["promptTokens"] / stats["prefillSeconds"])
    return server.sample(resident.TOKENS / stats["decodeSeconds"])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    tokenizer: Path = harness.pull(args.binary, harness.DRAFT) / "tokenizer.json"
    settings: Metadata = {"general.architecture": "qwen35moe"}
    settings |= {f"qwen35moe.{key}": value for key, value in SETTINGS.items()}
    write = partial(write_gguf, settings=settings, tensors_for=tensors, tokenizer=tokenizer)
    model = peer_setup.once("hybrid.gguf", write)
    # A byte-level vocabulary writes a space as U+0120.
    vocabulary = json.loads(tokenizer.read_text())["model"]["vocab"]
    spaced = (token[1:] for token in vocabulary if token[0] == "\u0120")
    words = [f" {word}" for word in spaced if word.isascii() and word.isalpha()]

    random.seed(1)
    with harness.serve(args.binary, "--model", model, "--no-speculation") as server:
        # This reads every expert.
        server.generate("".join(random.sample(words, 2000)), 2)
        pairs = {
            work: [
                (ours(server, words, work), resident.theirs(resident.USUAL, model, work))
                for _ in range(args.rounds)
            ]
            for work in resident.USUAL.work
        }
    resident.report("Qwen3.5-35B's layers", pairs)


if __name__ == "__main__":
    main()
