"""One request at a time on a mixture of experts that outgrows memory, beside llama.cpp.

Each contender is one process that starts cold and answers the eight prompts in turn. `make_experts.py`
writes the models, and is run if one is missing. Needs grpcurl on the PATH.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import harness
import peer_setup
from streaming import bare_rate


@dataclass(frozen=True)
class Recipe:
    stem: str
    source: str
    options: tuple[object, ...]
    # The same model made small enough for memory, whose time gives the large one's compute.
    twin_options: tuple[object, ...]
    # What a token uses beside its experts.
    dense_bytes: float
    turn: str
    tokens: int


RECIPES = {
    "upcycle": Recipe(
        "upcycled",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        ("--experts", 128),
        ("--experts", 4),
        2.7e8,
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        48,
    ),
    "granite": Recipe(
        "granite",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        ("--widen", 12),
        ("--widen", 1),
        2.5e8,
        "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>",
        8,
    ),
}


def made(binary: Path, name: str, options: tuple[object, ...]) -> Path:
    def make(path: Path) -> None:
        script = Path(__file__).with_name("make_experts.py")
        source = harness.pull(binary, RECIPES[name].source)
        peer_setup.call(peer_setup.python(), script, name, source, path, *options)

    return peer_setup.once(f"{RECIPES[name].stem}-{options[1]}.gguf", make)


def ours(binary: Path, prompts: list[str], tokens: int, *options: object) -> dict[str, float]:
    """The sums of the requests' statistics."""
    totals: dict[str, float] = {}
    with harness.serve(binary, *options) as server:
        for prompt in prompts:
            finished = server.generate(prompt, tokens + 1)
            for name, value in (finished["stats"] | {"prompt": finished["promptTokens"]}).items():
                totals[name] = totals.get(name, 0) + float(value)
        return totals | {"peak": server.sample(0).peak_bytes, "tokens": tokens * len(prompts)}


def theirs(model: Path, prompts: list[str], tokens: int) -> dict[str, float]:
    harness.drop_cache(model)
    program = peer_setup.llama_program("turns")
    done = harness.watch(program, model, tokens + 1, os.cpu_count(), *prompts)
    harness.drop_cache(model)
    columns = zip(*(map(float, line.split()) for line in done.output.splitlines()), strict=True)
    names = ("prompt", "prefillSeconds", "decodeSeconds", "decodeBytesRead")
    totals = {name: sum(column) for name, column in zip(names, columns, strict=True)}
    return totals | {"peak": 1024 * done.usage.ru_maxrss, "tokens": tokens * len(prompts)}


def describe(name: str, run: dict[str, float]) -> str:
    return (
        f"{name}: {run['tokens'] / run['decodeSeconds']:.2f} tokens/s, "
        f"{run.get('decodeBytesRead', 0) / run['tokens'] / 1e6:.0f} MB a token, "
        f"{run['prompt']:.0f} prompt tokens in {run['prefillSeconds']:.1f} s, "
        f"peak {run['peak'] / 2**30:.1f} GiB"
    )


def disk_rate(model: Path) -> float:
    """Into as much memory as a cache of experts takes, and not into the same few buffers."""
    return max(bare_rate(model, n, most_bytes=1 << 30, blocks=128 // n) for n in (2, 4, 8))


def mirrored(binary: Path, model: Path, prompts: list[str], tokens: int, memory: str) -> None:
    """The model's own file stands in for a copy on a second disk."""
    options = ("--model", model, "--memory", memory, "--max-read-rate", "500MB/s")
    one, two = (
        ours(binary, prompts, tokens, *options, "--no-speculation", *more)["decodeSeconds"]
        for more in ((), ("--mirror", model))
    )
    print(f"{model.name}, two copies at 500 MB/s against one: {one / two:.2f} times", flush=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--memory", nargs="*", default=["1GiB", "4GiB", "10GiB", "default"])
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="to time for each prompt")
    parser.add_argument("--skip", nargs="+", choices=["llama", "mirrors"], default=[])
    parser.add_argument("--option", action="append", default=[], help="one more for QueueLLM")
    args = parser.parse_args()
    recipe, binary = RECIPES[args.recipe], args.binary
    model, twin = (made(binary, args.recipe, it) for it in (recipe.options, recipe.twin_options))
    prompts = [recipe.turn.format(text) for text in harness.prompts().values()][: args.prompts]
    tokens = args.tokens or recipe.tokens

    small = ours(binary, prompts[:2], 24, "--model", twin, "--no-speculation")
    touched = small["decodeExpertBytes"] + small["tokens"] * recipe.dense_bytes
    seconds_a_byte = (small["decodeSeconds"] - small.get("decodeDiskSeconds", 0)) / touched
    peer = None if "llama" in args.skip else theirs(model, prompts, tokens)
    if peer:
        print(describe("llama.cpp", peer), flush=True)
    for memory in args.memory:
        budget, before = ("--memory", memory) * (memory != "default"), disk_rate(model)
        run = ours(binary, prompts, tokens, "--model", model, *budget, *args.option)
        rate, seconds = (before + disk_rate(model)) / 2, run["decodeSeconds"]
        read, wasted = run["decodeBytesRead"], run.get("decodeWastedBytes", 0)
        compute = seconds_a_byte * (run["decodeExpertBytes"] + run["tokens"] * recipe.dense_bytes)
        print(
            f"{describe(memory, run)}\n"
            f"  hits {1 - run['decodeMissedBytes'] / run['decodeExpertBytes']:.1%}, "
            f"wasted {wasted / read:.1%} of reads, "
            f"disk idle {1 - run['decodeDiskSeconds'] / seconds:.1%}, "
            f"reading at {read / run['decodeDiskSeconds'] / 1e9:.2f} GB/s; "
            f"{seconds / max((read - wasted) / rate, compute):.2f} times the longer of "
            f"{(read - wasted) / rate:.1f} s of needed reads at {rate / 1e9:.2f} GB/s "
            f"and {compute:.1f} s of compute",
            flush=True,
        )
        if peer:
            whole = (peer["prefillSeconds"] + peer["decodeSeconds"]) / (
                run["prefillSeconds"] + seconds
            )
            print(
                f"  against llama.cpp: {peer['decodeSeconds'] / seconds:.2f} times in decoding, "
                f"{whole:.2f} with the prompts",
                flush=True,
            )
    if "mirrors" not in args.skip:
        mirrored(binary, model, ["Once"], max(2, tokens // 3), "1GiB")
        mirrored(binary, harness.pull(binary, harness.TARGET), ["Once"], 2, "512MiB")


if __name__ == "__main__":
    main()
