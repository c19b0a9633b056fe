"""Perplexity of one GGUF file on one text, here and in llama.cpp, over the same tokens."""

import math
import re
from pathlib import Path

import harness
import peer_setup

TRIES = 5


def compare(binary: Path, kind: str, path: Path, context: int) -> None:
    model = peer_setup.gguf(binary, harness.TARGET, kind)
    sizes = ("--chunks", 1, "-c", context, "-b", context, "--no-escape")
    # llama.cpp can exit before its logging thread has written the last lines.
    tool = peer_setup.llama("perplexity")
    logs = (harness.watch(tool, "-m", model, "-f", path, *sizes).log for _ in range(TRIES))
    found = next(filter(None, (re.findall(r"PPL = ([\d.]+)", log) for log in logs)), None)
    assert found, f"{tool} gave no perplexity in {TRIES} runs"
    theirs = float(found[-1])

    # llama.cpp scores the second half of a context. The first token has no score.
    text = path.read_text()[: 6 * context]
    options = ("--model", model, "--raw", "--prompt-logprobs", "--max-tokens", 0)
    answer = harness.run(binary, text, *options).answer
    scores = [score for score in answer["prompt_logprobs"] if score is not None]
    assert len(scores) >= context, "the text is too short"
    scored = scores[context // 2 : context - 1]
    ours = math.exp(-sum(scored) / len(scored))
    print(f"{len(scored)} tokens: {ours:.4f} against {theirs:.4f}, {ours / theirs - 1:+.2%}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path, help="at least twice the context long")
    parser.add_argument("--kind", default="Q4_K_M", help="of quantisation")
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()
    compare(args.binary, args.kind, args.text, args.context)


if __name__ == "__main__":
    main()
