"""Decode speed with speculation against --no-speculation, prompt by prompt.

Options after -- go to both sides, as in: speculation.py -- --max-read-rate 300MB/s
"""

from pathlib import Path

import harness


def summarise(name: str, runs: list[harness.Run], plain: list[harness.Run]) -> str:
    def speed(runs: list[harness.Run]) -> float:
        return sum(run.decoded for run in runs) / sum(run["decode_seconds"] for run in runs)

    def per_pass(statistic: str) -> float:
        return sum(run[statistic] for run in runs) / passes

    passes = max(1, sum(run["decode_passes"] for run in runs))
    return (
        f"{name:<16} {speed(runs):7.3f} against {speed(plain):7.3f} tokens/s "
        f"= {speed(runs) / speed(plain):5.2f}x; a pass has "
        f"{sum(run.decoded for run in runs) / passes:5.2f} tokens, "
        f"{per_pass('drafted_tokens'):4.0f} nodes, {per_pass('decode_seconds'):.2f} s, "
        f"{per_pass('draft_seconds'):.2f} s of it drafting"
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.TARGET)
    parser.add_argument("--draft", default=harness.DRAFT, help="empty for drafts with no model")
    parser.add_argument("--memory", default="512MiB")
    parser.add_argument("--temperature", default=0)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--plain-tokens", type=int, default=3, help="the baseline needs few")
    parser.add_argument("--plain-every", type=int, default=1, help="prompts for each baseline run")
    parser.add_argument("--nodes", nargs="*", default=["auto"], help="tree sizes to compare")
    parser.add_argument("--prompts", type=Path, help="JSON lines with an id and a prompt")
    parser.add_argument("--only", nargs="*", help="prompt ids")
    parser.add_argument("shared", nargs="*")
    args = parser.parse_args()

    common = ["--model", args.model, "--memory", args.memory, "--temperature", args.temperature]
    common += ["--seed", 1, *args.shared]
    drafting = ["--max-tokens", args.tokens, *(["--draft", args.draft] if args.draft else [])]
    prompts = harness.prompts(args.prompts) if args.prompts else harness.prompts()
    plain: list[harness.Run] = []
    runs: dict[str, list[harness.Run]] = {nodes: [] for nodes in args.nodes}
    for index, name in enumerate(args.only or prompts):
        has_baseline = index % args.plain_every == 0
        if has_baseline:
            baseline = ("--no-speculation", "--max-tokens", args.plain_tokens)
            plain.append(harness.run(args.binary, prompts[name], *common, *baseline))
        for nodes, results in runs.items():
            size = [] if nodes == "auto" else ["--draft-nodes", nodes]
            results.append(harness.run(args.binary, prompts[name], *common, *drafting, *size))
            for field in ("token_ids", "logprobs") if has_baseline else ():
                expected = plain[-1].answer[field]
                assert results[-1].answer[field][: len(expected)] == expected, f"{name}: {field}"
            print(summarise(f"{name}, {nodes}", results[-1:], plain[-1:]), flush=True)
    for nodes, results in runs.items():
        print(summarise(f"all, {nodes}", results, plain))


if __name__ == "__main__":
    main()
