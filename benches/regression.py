"""Times two QueueLLM binaries in turn, on a short form of each benchmark in docs/performance.md.

Exits with 1 if --binary has lost more than 5% on any of them, or gives another answer.
Every case gets two rounds, and the time that is left goes to the results that are least certain.
Needs Linux, grpcurl and an idle machine. The first run also prepares 15 GB of models.
"""

import math
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median, stdev

import batch
import contenders
import experts
import harness
import long_context
import peer_setup
import random_experts
import resident
from streaming import PLAIN

# Half the size of BF16, so that a disk of 1 GB/s has time for every case.
STREAMED_KIND = "Q8_0"
LEAST_RATIO = 0.95
LEAST_ROUNDS = 2
# Starting a process varies by this much, so a smaller difference is never a loss.
RESOLUTION_SECONDS = 0.01
# A few rounds can agree by chance, so a ratio is taken to vary by at least this much.
LEAST_DEVIATION = 0.03
# A result that is this many standard errors from the limit needs no more rounds.
CERTAIN = 3.0

# What some fixed pieces of work took, by name.
Seconds = dict[str, float]


@dataclass(frozen=True)
class Models:
    target: Path
    draft: Path
    ggufs: dict[str, Path]
    experts: Path

    @staticmethod
    def prepare(binary: Path, cases: list[str]) -> "Models":
        target, draft = (harness.pull(binary, model) for model in (harness.TARGET, harness.DRAFT))
        kinds = [it for it in resident.KINDS if it == STREAMED_KIND or f"resident-{it}" in cases]
        ggufs = {kind: peer_setup.gguf(binary, harness.TARGET, kind) for kind in kinds}
        tokenizer = draft / "tokenizer.json"
        write = partial(random_experts.write, layers=experts.LAYERS, tokenizer=tokenizer)
        return Models(target, draft, ggufs, peer_setup.once("experts.gguf", write))

    @property
    def streamed(self) -> Path:
        return self.ggufs[STREAMED_KIND]


@dataclass
class Side:
    """One of the binaries, with a state directory of its own."""

    binary: Path
    models: Models
    state: Path
    answers: list[object] = field(default_factory=list)

    def run(self, model: Path, prompt: str, tokens: int, *options: object) -> harness.Run:
        common = ("--model", model, "--max-tokens", tokens, "--state-dir", self.state)
        run = harness.run(self.binary, prompt, *common, *options)
        self.answers.append((run.answer["token_ids"], run.answer["logprobs"]))
        return run


def prefill_and_decode(run: harness.Run) -> Seconds:
    return {"prefill": run["prefill_seconds"], "decode": run["decode_seconds"]}


def in_memory(kind: str, side: Side) -> Seconds:
    model, setting = side.models.ggufs[kind], resident.USUAL
    with harness.serve(side.binary, "--model", model, "--no-speculation") as server:
        server.generate(" the" * 8, 2)
        tokens = {"prefill": setting.prompt, "decode": resident.TOKENS}
        return {
            work: count / resident.ours(setting, server, work, resident.OPENINGS[0]).rate
            for work, count in tokens.items()
        }


def streamed(side: Side) -> Seconds:
    run = side.run(side.models.streamed, "The sky", 4, "--raw", "--memory", "256MiB", *PLAIN)
    return {"decode": run["decode_seconds"]}


def overlap(side: Side) -> Seconds:
    """At this cap, reads take about as long as two cores need for 64 rows."""
    limits = ("--memory", "256MiB", "--max-read-rate", "1.5GB/s", "--prefill-chunk", 64)
    run = side.run(side.models.streamed, " the" * 128, 1, "--raw", *limits, *PLAIN)
    return {"prefill": run["prefill_seconds"]}


def sixteen_requests(side: Side) -> Seconds:
    options = ("--model", side.models.streamed, "--memory", "512MiB", "--max-read-rate", "1GB/s")
    return {"decode": 16 / contenders.ours_together(side.binary, 16, 1, *options).rate}


def batch_file(side: Side) -> Seconds:
    model = str(side.models.streamed)
    options = ["--model", model, "--no-speculation", "--memory", "256MiB"]
    summary, choices = batch.batch(side.binary, batch.PROMPTS, options, tokens=2)
    side.answers.append({prompt: it["message"]["content"] for prompt, it in choices.items()})
    return {"16 lines": summary["seconds"]}


def speculate(side: Side, model: Path, tokens: int, *options: object) -> Seconds:
    prompt = next(iter(harness.prompts().values()))
    run = side.run(model, prompt, tokens, "--seed", 1, "--ignore-eos", *options)
    return {"decode": run["decode_seconds"]}


def draft_model(side: Side) -> Seconds:
    options = ("--draft", side.models.draft, "--memory", "512MiB", "--temperature", 0)
    return speculate(side, side.models.streamed, 16, *options)


def draft_model_capped(side: Side) -> Seconds:
    options = ("--draft", side.models.draft, "--memory", "512MiB", "--temperature", 0.7)
    return speculate(side, side.models.streamed, 12, *options, "--max-read-rate", "500MB/s")


def resident_speculation(side: Side) -> Seconds:
    small, options = side.models.draft, ("--memory", "2GiB", "--temperature", 0)
    return {
        "no draft model": speculate(side, small, 64, *options)["decode"],
        "its own draft": speculate(side, small, 64, *options, "--draft", small)["decode"],
    }


def long_prompt(memory: str, side: Side) -> Seconds:
    options = ("--memory", memory, "--no-prefix-reuse", *PLAIN)
    return prefill_and_decode(side.run(side.models.draft, long_context.document(200), 16, *options))


def kept_prefix(side: Side) -> Seconds:
    """Most of the prefix stays on the disk, so each pass reads both KV and weights."""
    model, prompt = side.models.streamed, long_context.document(100)
    made = side.state / "prefix.done"
    if not made.exists():
        side.run(model, prompt, 1, "--memory", "4GiB", "--keep-prefix", *PLAIN)
        made.touch()
    run = side.run(model, prompt, 4, "--memory", "160MiB", *PLAIN)
    assert run["cached_tokens"] > 0.9 * len(run.answer["prompt_token_ids"]), "no prefix was reused"
    return prefill_and_decode(run)


def mixture(memory: str, side: Side) -> Seconds:
    options = ("--memory", memory, "--no-speculation", *experts.SAMPLED, *experts.COMMON)
    return prefill_and_decode(side.run(side.models.experts, experts.words(8), 9, *options))


def start(side: Side) -> Seconds:
    seconds = (contenders.seconds_to_first_read(side.binary, side.models.target) for _ in range(5))
    return {"to the first read": median(seconds)}


CASES: dict[str, Callable[[Side], Seconds]] = {
    **{f"resident-{kind}": partial(in_memory, kind) for kind in resident.KINDS},
    "streamed": streamed,
    "streamed-overlap": overlap,
    "sixteen-requests": sixteen_requests,
    "batch": batch_file,
    "speculation": draft_model,
    "speculation-capped": draft_model_capped,
    "speculation-resident": resident_speculation,
    "long-resident": partial(long_prompt, "2GiB"),
    "long-spilled": partial(long_prompt, "80MiB"),
    "long-kept-prefix": kept_prefix,
    **{f"experts-{memory}": partial(mixture, memory) for memory in experts.BUDGETS},
    "start": start,
}


@dataclass
class Timings:
    """One piece of work, round by round."""

    baseline: list[float] = field(default_factory=list)
    binary: list[float] = field(default_factory=list)

    def ratios(self) -> list[float]:
        """Of speeds: above 1, --binary is faster."""
        return [old / new for old, new in zip(self.baseline, self.binary, strict=True)]

    def is_within_resolution(self) -> bool:
        return abs(median(self.binary) - median(self.baseline)) < RESOLUTION_SECONDS

    def is_loss(self) -> bool:
        return median(self.ratios()) < LEAST_RATIO and not self.is_within_resolution()

    def certainty(self) -> float:
        """How many standard errors lie between the ratio and the limit."""
        logs = list(map(math.log, self.ratios()))
        deviation = max(LEAST_DEVIATION, stdev(logs) if len(logs) > 1 else math.inf)
        return abs(median(logs) - math.log(LEAST_RATIO)) * math.sqrt(len(logs)) / deviation


@dataclass
class Comparison:
    name: str
    timings: dict[str, Timings] = field(default_factory=lambda: defaultdict(Timings))
    rounds: int = 0
    round_seconds: float = 0
    answers_differ: bool = False

    def run_round(self, baseline: Side, binary: Side) -> None:
        began = time.monotonic()
        baseline.answers.clear()
        binary.answers.clear()
        # The sides take turns at going first, in case one run warms the machine for the next.
        for side in (binary, baseline) if self.rounds % 2 else (baseline, binary):
            for work, seconds in CASES[self.name](side).items():
                timings = self.timings[work]
                (timings.baseline if side is baseline else timings.binary).append(seconds)
        self.answers_differ |= baseline.answers != binary.answers
        self.rounds, self.round_seconds = self.rounds + 1, time.monotonic() - began
        ratios = ", ".join(f"{work} {it.ratios()[-1]:.2f}" for work, it in self.timings.items())
        harness.log(f"{self.name}, round {self.rounds}, {self.round_seconds:.0f} s: {ratios}")

    def urgency(self) -> float:
        """Zero if it needs no more rounds. Quick and doubtful cases come first."""
        doubtful = (it for it in self.timings.values() if not it.is_within_resolution())
        doubt = CERTAIN - min((it.certainty() for it in doubtful), default=CERTAIN)
        return max(0, doubt) / (self.rounds * math.sqrt(self.round_seconds))


def compare(names: list[str], baseline: Side, binary: Side, seconds: float) -> list[Comparison]:
    deadline, comparisons = time.monotonic() + seconds, list(map(Comparison, names))

    def has_time(comparison: Comparison) -> bool:
        return comparison.rounds == 0 or time.monotonic() + comparison.round_seconds < deadline

    for comparison in filter(has_time, comparisons * LEAST_ROUNDS):
        comparison.run_round(baseline, binary)
    while doubtful := [it for it in comparisons if has_time(it) and it.urgency() > 0]:
        max(doubtful, key=Comparison.urgency).run_round(baseline, binary)
    return comparisons


def report(comparisons: list[Comparison]) -> list[str]:
    """Prints the table, and returns the failures."""
    print("| Case | Work | Baseline, s | Binary, s | Speed ratio | Rounds |\n" + "|---" * 6 + "|")
    failures = []
    for case in comparisons:
        for work, it in case.timings.items():
            ratios = it.ratios()
            times = f"{median(it.baseline):.3g} | {median(it.binary):.3g}"
            spread = f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {case.name} | {work} | {times} | {spread} | {case.rounds} |")
            if it.is_loss():
                failures.append(f"{case.name}: {work} has lost {1 - median(ratios):.1%}")
        if case.answers_differ:
            failures.append(f"{case.name}: the answers differ")
    return failures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the binary to compare with")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--skip", nargs="+", choices=CASES, default=[], metavar="CASE")
    parser.add_argument("--minutes", type=float, default=11.5, help="each case runs at least once")
    parser.epilog = f"The cases: {', '.join(CASES)}."
    args = parser.parse_args()

    cases = [case for case in args.only if case not in args.skip]
    models = Models.prepare(args.baseline, cases)
    # The temporary folder may be in memory, and KV must spill to the models' disk.
    with tempfile.TemporaryDirectory(dir=peer_setup.CACHE) as folder:
        baseline = Side(args.baseline, models, Path(folder, "baseline"))
        binary = Side(args.binary, models, Path(folder, "binary"))
        failures = report(compare(cases, baseline, binary, 60 * args.minutes))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
