"""Counts what the MLX backend launches on Metal, at the shapes of real models, with no Mac.

The real models and backend build every launch of a pass, and the launches are counted instead
of run. A launch is one node of MLX's graph and one dispatch. Its bytes are those that it declares,
each read once; in the tests, the emulator holds every kernel to what its launch declares. Routers
get random scores, so they choose experts evenly. `device_counts.py` prints the counts.
"""

import dataclasses
import json
import random
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import giants
import harness
from giant_shapes import BYTE_TOKENS, MODELS, Config, tensors, wrapped

Count = tuple[str, float, float | None]

ATTENTION = ["attend", "fold_blocks"]
# MLX's limit on Metal's buffers, unless the system sets another.
RESOURCE_LIMIT = 499_000


@dataclass
class Counted:
    # Each kernel's launches and bytes.
    kernels: dict[str, dict[str, int]]
    # Those that the launches used, of which one stood for all the bands of weights.
    buffers: int
    bands: int

    def total(self, what: str, kernels: list[str] | None = None) -> int:
        return sum(own[what] for name, own in self.kernels.items() if name in (kernels or [name]))


def build_counter() -> Path:
    script = harness.ROOT / ".ci/mlx"
    return Path(subprocess.check_output([script, "counter"], text=True).strip())


def write_holes(folder: Path, config: Config) -> Path:
    """A model whose every weight is a hole in its file."""
    folder.mkdir()
    holes = [dataclasses.replace(tensor, random_rows=0) for tensor in tensors(config)]
    giants.write_shard(folder / "model.safetensors", holes, random.Random(0))
    settings, tokenizer = wrapped(config) | {"eos_token_id": 0}, giants.tokenizer(BYTE_TOKENS)
    for name, content in [("config.json", settings), ("tokenizer.json", tokenizer)]:
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def counts() -> list[Count]:
    """Each count's description, its value, and the target that it must stay under."""
    program = build_counter()

    def count(*arguments: object) -> Counted:
        return Counted(**json.loads(subprocess.check_output([program, *map(str, arguments)])))

    rows, cols = (MODELS["llama-70b"][key] for key in ["hidden_size", "intermediate_size"])
    found: list[Count] = []
    for name, target in [("Q6_K", 1.5), ("Q2_K", None), ("IQ2_XXS", None), ("MXFP4", None)]:
        moved = count("product", name, rows, cols).total("bytes") / (rows * cols)
        found.append((f"Metal bytes moved for a {name} weight", moved, target))

    with tempfile.TemporaryDirectory() as folder:
        llama = write_holes(Path(folder, "llama"), MODELS["llama-70b"])
        for what, arguments, most in [
            ("a prompt of 8,192", ["prompt", llama, 8192], 2000),
            ("a token of 256 requests at 1,024 positions", ["decode", llama, 256, 1024], None),
        ]:
            calls = count(*arguments).total("launches", ATTENTION)
            found.append((f"Metal attention calls, 70B, {what}", calls, most))

        for name, key in [("DeepSeek-V3", "deepseek-671b"), ("Qwen3.5-397B", "qwen3.5-397b")]:
            model = write_holes(Path(folder, key), MODELS[key])
            for what, own in [
                ("a prompt of 4,096", count("prompt", model, 4096)),
                ("a token at 4,096 positions", count("decode", model, 1, 4096)),
            ]:
                launches, moved = own.total("launches"), own.total("bytes") / 1e9
                found.append((f"Metal graph nodes and dispatches, {name}, {what}", launches, None))
                found.append((f"Metal GB moved, {name}, {what}", moved, None))
            crowd = count("decode", model, 256, 1024)
            what = f"Metal buffers, {name} all in memory, 256 requests at 1,024 positions"
            found.append((what, crowd.buffers - 1 + crowd.bands, RESOURCE_LIMIT))
    return found
