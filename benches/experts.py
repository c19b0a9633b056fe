"""A streamed mixture of experts against the disk's limit, its own compute and `plan`."""

import json
import random
import resource
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import harness
import random_experts
from streaming import bare_rate

LAYERS, VOCAB = 12, 49152
# The dense weights streamed, the dense weights resident, and half of the experts cached too.
BUDGETS = ("128MiB", "448MiB", "2560MiB")
# Greedy decoding with random weights soon loops, and would route to the same few experts.
SAMPLED = ("--temperature", 1, "--top-k", 0, "--top-p", 1, "--seed", 1)
COMMON = ("--raw", "--ignore-eos")


def words(count: int) -> str:
    """A prompt of about so many tokens, few of them alike."""
    pool = sorted(set(" ".join(harness.prompts().values()).lower().split()))
    return " ".join(random.Random(1).choices([word for word in pool if word.isalpha()], k=count))


def row_bytes() -> tuple[float, float]:
    """What one row uses of the dense weights and of the experts, from the model's definition."""
    dense = routed = 0.0
    for tensor in random_experts.tensors(LAYERS, VOCAB):
        if tensor.name.endswith("_exps"):
            routed += tensor.size * random_experts.USED / random_experts.EXPERTS
        elif tensor.name != "token_embd" and tensor.gain is not None:
            dense += tensor.size
    return dense, routed


def compute_seconds(binary: Path, model: Path, tokens: int) -> float:
    """A token's time with nothing to read: the prompt has loaded every expert."""
    options = ("--memory", "6GiB", "--max-tokens", tokens, "--no-speculation")
    run = harness.run(binary, words(200), "--model", model, *options, *SAMPLED, *COMMON)
    assert run["decode_bytes_read"] < 0.05 * row_bytes()[1] * run.decoded
    return run["decode_seconds"] / run.decoded


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock


def decoding(binary: Path, model: Path, tokens: int, rounds: int) -> None:
    compute, (dense, routed) = compute_seconds(binary, model, tokens), row_bytes()
    print(
        f"a token: {dense / 1e6:.0f} MB of dense weights, {routed / 1e6:.0f} MB of experts, ",
        end="",
    )
    print(f"{compute * 1e3:.1f} ms of compute")
    for budget in BUDGETS:
        engine = ("--model", model, "--memory", budget, "--no-speculation")
        rates: dict[int, list[float]] = {threads: [] for threads in (2, 4, 8)}
        seconds, read, predicted = [], [], []
        for _ in range(rounds):
            for threads, measured in rates.items():
                measured.append(bare_rate(model, threads, most_bytes=1 << 30))
            command = [str(binary), "plan", "--json", *map(str, engine)]
            plan = json.loads(subprocess.check_output(command))["alone"]
            predicted.append(1 / plan["output_tokens_per_second"])
            before = blocks_read()
            run = harness.run(binary, words(24), *engine, "--max-tokens", tokens, *SAMPLED, *COMMON)
            assert run["bytes_read"] > 0.95 * 512 * (blocks_read() - before), "reads go uncounted"
            seconds.append(run["decode_seconds"] / run.decoded)
            read.append(run["decode_bytes_read"] / run.decoded)
        best = max(median(measured) for measured in rates.values())
        needed = routed + max(0, dense - plan["memory"]["pinned_weights"])
        took, got = median(seconds), median(read)
        limit, overlapped = (max(size / best, compute) for size in (needed, got))
        print(
            f"{budget}: {got / 1e6:.0f} MB, {got / needed:.2f} times the need; "
            f"{took * 1e3:.1f} ms, {took / limit:.2f} times the need's limit "
            f"({took / overlapped:.2f} times that of the bytes read) at {best / 1e9:.2f} GB/s; "
            f"plan's speed is off by {took / median(predicted) - 1:+.0%}",
            flush=True,
        )


def speculation(binary: Path, model: Path, draft: Path, tokens: int, rounds: int) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".gbnf") as grammar:
        grammar.write(f'root ::= "{"31415926535897932384" * tokens}"')
        grammar.flush()
        cases: dict[str, tuple[object, ...]] = {
            "nothing repeats": SAMPLED,
            "a useless draft model": (*SAMPLED, "--draft", draft),
            "greedy": ("--temperature", 0),
            "forced text": (*SAMPLED, "--grammar", grammar.name),
        }
        engine = ("--model", model, "--memory", "768MiB", "--max-tokens", tokens, *COMMON)
        for name, options in cases.items():
            ratios = []
            for _ in range(rounds):
                off = harness.run(binary, words(8), *engine, *options, "--no-speculation")
                on = harness.run(binary, words(8), *engine, *options)
                assert on.answer["token_ids"] == off.answer["token_ids"]
                ratios.append(off["decode_seconds"] / on["decode_seconds"])
            print(
                f"speculation, {name}: {median(ratios):.2f} times the speed, "
                f"{on['decode_bytes_read'] / off['decode_bytes_read']:.2f} times the bytes, "
                f"{on['accepted_tokens']:.0f} of {on['drafted_tokens']:.0f} guesses right"
            )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--model",
        type=Path,
        default=harness.ROOT / "target/experts.gguf",
        help="where to keep the random model (4.7 GB), on the disk to be measured",
    )
    parser.add_argument("--only", choices=["decoding", "speculation"])
    parser.add_argument("--tokens", type=int, default=33)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    draft = harness.pull(args.binary, harness.DRAFT)
    if not args.model.exists():
        args.model.parent.mkdir(parents=True, exist_ok=True)
        random_experts.write(args.model, LAYERS, draft / "tokenizer.json")
    if args.only != "speculation":
        decoding(args.binary, args.model, args.tokens, args.rounds)
    if args.only != "decoding":
        speculation(args.binary, args.model, draft, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
