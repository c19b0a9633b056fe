"""Quantises a model with mlx-lm, and prints mlx-lm's greedy answers as JSON.

Usage: mlx_lm_greedy.py MODEL NEW_FOLDER TOKENS PROMPT...
"""

import json
import sys
from contextlib import redirect_stdout

import mlx.core as mx
from mlx_lm import convert, load
from mlx_lm.generate import generate_step


def main() -> None:
    source, folder, tokens, *prompts = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        convert(source, mlx_path=folder, quantize=True, q_bits=4, q_group_size=64)
    model, tokenizer = load(folder)
    # In bf16 its own rounding would blur what a near-tie is.
    model.set_dtype(mx.float32)
    answers = []
    for prompt in prompts:
        ids = tokenizer.encode(prompt)
        steps = list(generate_step(mx.array(ids), model, max_tokens=int(tokens)))
        best = [sorted(mx.topk(logprobs, 2).tolist()) for _, logprobs in steps]
        answers.append(
            {
                "raw": True,
                "prompt": prompt,
                "prompt_token_ids": ids,
                "token_ids": [int(token) for token, _ in steps],
                "logprobs": [first for _, first in best],
                "margins": [first - second for second, first in best],
            }
        )
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
