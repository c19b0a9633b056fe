"""Records which experts Granite's routers choose, for the tests that replay them against a cache.

The answers are QueueLLM's, and the choices are those of transformers on the same text. For each
prompt the file has, as 32-bit little-endian integers: the prompt's tokens, all tokens, and then for
each token and layer a mask of the 8 chosen experts out of 32. Needs torch and transformers.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 128


def answers(binary: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        lines, records = Path(folder, "lines.jsonl"), Path(folder, "records.jsonl")
        with lines.open("w") as file:
            for name, prompt in harness.prompts().items():
                messages = [{"role": "user", "content": prompt}]
                body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0}
                line = {"custom_id": name, "url": "/v1/chat/completions", "body": body}
                print(json.dumps(line), file=file)
        subprocess.run([binary, "batch", "-m", GRANITE, "-i", lines, "-o", records], check=True)
        return {
            record["custom_id"]: record["response"]["body"]["choices"][0]["message"]["content"]
            for record in map(json.loads, records.read_text().splitlines())
        }


def main() -> None:
    parser = harness.parser(__doc__)
    recorded = harness.ROOT / "integration/data/granite-routing.bin"
    parser.add_argument("--out", type=Path, default=recorded)
    args = parser.parse_args()
    texts, source = answers(args.binary), harness.pull(args.binary, GRANITE)
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).model
    masks: list[torch.Tensor] = []
    for layer in model.layers:
        router = layer.block_sparse_moe.router
        router.register_forward_hook(lambda _, __, out: masks.append((1 << out[2]).sum(1)))
    with args.out.open("wb") as file, torch.no_grad():
        for name, prompt in harness.prompts().items():
            messages = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            tokens = ids + tokenizer(texts[name], add_special_tokens=False).input_ids
            masks.clear()
            model(torch.tensor([tokens]))
            counts = torch.tensor([len(ids), len(tokens)])
            values = torch.cat([counts, torch.stack(masks, 1).flatten()])
            file.write(values.numpy().astype("<u4").tobytes())


if __name__ == "__main__":
    main()
