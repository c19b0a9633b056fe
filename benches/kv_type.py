"""What `--kv-type q8` costs: the scores of one text with keys and values at 16 bits and at 8."""

import math
from pathlib import Path
from statistics import fmean, stdev

import harness


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=harness.DRAFT)
    parser.add_argument("--characters", type=int, default=16_000)
    args = parser.parse_args()

    text = args.text.read_text()[: args.characters]
    options = ("--model", args.model, "--raw", "--prompt-logprobs", "--max-tokens", 0)
    runs = (harness.run(args.binary, text, *options, "--kv-type", kv) for kv in ("f16", "q8"))
    wide, narrow = (
        [score for score in run.answer["prompt_logprobs"] if score is not None] for run in runs
    )
    losses = [a - b for a, b in zip(wide, narrow, strict=True)]
    print(
        f"{len(losses)} tokens: perplexity {math.exp(-fmean(wide)):.4f} at f16 and "
        f"{math.exp(-fmean(narrow)):.4f} at q8, {math.expm1(fmean(losses)):+.2%} "
        f"(standard error {stdev(losses) / math.sqrt(len(losses)):.2%}); "
        f"a log-probability moves by {fmean(map(abs, losses)):.4f} on average"
    )


if __name__ == "__main__":
    main()
