"""Perplexity of one GGUF file on one text, here and in llama.cpp, over the same tokens."""

import math
import re
from pathlib import Path

import harness
import peer_setup


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path, help="at least twice the context long")
    parser.add_argument("--kind", default="Q4_K_M", help="of quantisation")
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()

    model = peer_setup.gguf(args.binary, harness.TARGET, args.kind)
    sizes = ("--chunks", 1, "-c", args.context, "-b", args.context, "--no-escape")
    log = harness.watch(peer_setup.llama("perplexity"), "-m", model, "-f", args.text, *sizes).log
    theirs = float(re.findall(r"PPL = ([\d.]+)", log)[-1])

    # llama.cpp scores the second half of a context. The first token has no score.
    text = args.text.read_text()[: 6 * args.context]
    options = ("--model", model, "--raw", "--prompt-logprobs", "--max-tokens", 0)
    answer = harness.run(args.binary, text, *options).answer
    scores = [score for score in answer["prompt_logprobs"] if score is not None]
    assert len(scores) >= args.context, "the text is too short"
    scored = scores[args.context // 2 : args.context - 1]
    ours = math.exp(-sum(scored) / len(scored))
    print(f"{len(scored)} tokens: {ours:.4f} against {theirs:.4f}, {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
