"""AirLLM's greedy decoding from a cold cache. The last line of output is its speed, as JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from airllm import AutoModel

import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("shards", type=Path, help="where AirLLM keeps its own copy of the layers")
    parser.add_argument("tokens", type=int)
    parser.add_argument("prompt")
    args = parser.parse_args()

    model = AutoModel.from_pretrained(
        str(args.model), device="cpu", layer_shards_saving_path=str(args.shards)
    )
    seconds: list[float] = []
    start = time.perf_counter()

    def after_token(*_: Any, **__: Any) -> Any:
        """A model larger than memory would not be cached. Dropping the cache is not timed."""
        nonlocal start
        seconds.append(time.perf_counter() - start)
        harness.drop_cache(*args.shards.rglob("*.safetensors"))
        start = time.perf_counter()
        return torch.tensor([False])

    prompt = model.tokenizer(args.prompt, return_tensors="pt").input_ids
    output = model.generate(
        prompt, max_new_tokens=args.tokens, do_sample=False, stopping_criteria=[after_token]
    )
    text = model.tokenizer.decode(output[0, prompt.shape[1] :])
    print("\n" + json.dumps({"rate": (len(seconds) - 1) / sum(seconds[1:]), "text": text}))


if __name__ == "__main__":
    main()
