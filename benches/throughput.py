"""A job of many prompts on a mixture of experts that is 16 times the memory budget.

The models come from `make_experts.py upcycle`, with 128 experts and with `--experts 4`. The second
is the twin: it does the same arithmetic, and fits in memory. The parts are:

  streamed  the job, with no option but the budget
  twin      the same job on the twin, with all the memory that it wants
  baseline  the start of the job under an earlier binary, with its defaults
  llama     the start of the job under llama.cpp, with all of the machine's memory
  plan      what `plan --input` predicts for the job
  scaling   CPU time for a token as a tiny mixture's passes widen
  prefix    prompts that share a long prefix, against the same prompts without it
  giant     one wide pass of a sparse file with the shape of DeepSeek-V3

Speeds are output tokens over the whole job's time, prompts included.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import giants
import harness
import peer_setup
from giant_shapes import BYTE_TOKENS, MODELS

Prompt = str | list[int]

TOPICS = """volcanoes chess bread tides owls jazz glaciers vaccines bridges coffee comets taxes bees
deserts clocks poetry magnets rivers sleep maps whales steel forests elections rainbows trains cheese
pyramids viruses guitars earthquakes libraries spiders inflation lasers gardens football clouds rice
telescopes castles batteries penguins cinema rubber islands memory alphabets mushrooms rockets tea
lighthouses genes pottery hurricanes bicycles wolves paper diamonds opera submarines salt robots
olives""".split()  # noqa: SIM905
OPENINGS = [
    "The history of {} begins",
    "Three surprising facts about {} are",
    "My grandmother once told me that {}",
    "A child asked about {}, and the teacher said",
    "In a recent study of {}, researchers found",
    "Here is a short poem about {}:",
    "Most people are wrong about {} because",
    "Dear editor, your article on {} failed to",
    "To understand {}, you first need to know",
    "By the year 2100, {} will",
    "Question: why do we care about {}? Answer:",
    "def describe_{}(data):",
    "The detective knew nothing about {}, but",
    "Compared with a century ago, {} today",
    "Step one in learning about {} is to",
    "Breaking news: a dispute over {} has",
]
TINY_MIXTURE = harness.ROOT / "integration/fixtures/models/qwen3_moe"


def short_prompts(count: int) -> list[str]:
    """In an order whose every start is a fair sample."""
    prompts = [opening.format(topic) for opening, topic in itertools.product(OPENINGS, TOPICS)]
    if count > len(prompts):
        sys.exit(f"there are only {len(prompts)} different prompts")
    random.Random(0).shuffle(prompts)
    return prompts[:count]


def random_prompts(count: int, tokens: int) -> list[list[int]]:
    generator = random.Random(0)
    return [[generator.randrange(BYTE_TOKENS) for _ in range(tokens)] for _ in range(count)]


def write_job(path: Path, prompts: Sequence[Prompt], tokens: int) -> None:
    body = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    with path.open("w", encoding="utf-8") as file:
        for index, prompt in enumerate(prompts):
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": body | {"prompt": prompt}}), file=file)


@dataclass
class Job:
    summary: dict[str, Any]
    choices: list[dict[str, Any]]
    cpu_seconds: float
    peak_bytes: int
    written_bytes: int

    @property
    def seconds(self) -> float:
        return float(self.summary["seconds"])

    @property
    def rate(self) -> float:
        return float(self.summary["completion_tokens"]) / self.seconds

    def __str__(self) -> str:
        widest = self.summary.get("widest_pass")
        return (
            f"{len(self.choices)} requests in {self.seconds:.1f} s, {self.rate:.1f} tokens/s; "
            f"{self.summary['passes']} passes{f' of up to {widest}' if widest else ''}, "
            f"{self.summary['bytes_read'] / 1e9:.1f} GB read, "
            f"{self.written_bytes / 1e9:.2f} GB written, peak {self.peak_bytes / 2**20:.0f} MiB"
        )


def report(part: str, text: object) -> None:
    print(f"{part:9} {text}", flush=True)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.prompts = short_prompts(args.requests)
        self.budgeted = ("--model", args.model, "--memory", args.memory)

    def batch(
        self, prompts: Sequence[Prompt], tokens: int, *options: object, binary: Path | None = None
    ) -> Job:
        """Each job has a new state directory, so none finds another's prefixes."""
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_job(source, prompts, tokens)
            files = ("-i", source, "-o", output, "--state-dir", folder)
            done = harness.watch(binary or self.args.binary, "batch", "--json", *files, *options)
            records = [json.loads(line) for line in output.read_bytes().splitlines()]
        records.sort(key=lambda record: int(record["custom_id"]))
        choices = [record["response"]["body"]["choices"][0] for record in records]
        summary, usage = json.loads(done.output), done.usage
        assert summary["completion_tokens"] == len(prompts) * tokens, summary
        cpu_seconds = usage.ru_utime + usage.ru_stime
        peak_bytes = summary["peak_memory_bytes"]
        return Job(summary, choices, cpu_seconds, peak_bytes, 512 * usage.ru_oublock)

    @cached_property
    def job(self) -> Job:
        harness.drop_cache(self.args.model)
        job = self.batch(self.prompts, self.args.tokens, *self.budgeted)
        report("streamed", job)
        report("", f"{self.prompts[0]!r} -> {job.choices[0]['text']!r}")
        return job

    def compare(self, part: str, rate: float, target: float) -> None:
        if "streamed" in self.args.parts:
            report(part, f"streamed has {self.job.rate / rate:.2f}x its speed; target {target}x")

    def streamed(self) -> None:
        _ = self.job

    def twin(self) -> None:
        job = self.batch(self.prompts, self.args.tokens, "--model", self.args.twin)
        report("twin", job)
        self.compare("twin", job.rate, 0.7)

    def baseline(self) -> None:
        if self.args.baseline is None:
            report("baseline", "skipped: give --baseline")
            return
        harness.drop_cache(self.args.model)
        prompts = self.prompts[: self.args.baseline_requests]
        job = self.batch(prompts, self.args.tokens, *self.budgeted, binary=self.args.baseline)
        report("baseline", job)
        self.compare("baseline", job.rate, 5)
        if "streamed" in self.args.parts:
            same = sum(a == b for a, b in zip(job.choices, self.job.choices, strict=False))
            report("baseline", f"{same} of its {len(prompts)} answers are the streamed job's")

    def llama(self) -> None:
        """Answers have one length, so a longer job only repeats the one group that is timed."""
        program, rates = peer_setup.llama_job(), []
        for parallel in self.args.parallel:
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
                print(*short_prompts(parallel), sep="\n", file=file, flush=True)
                options = (self.args.model, file.name, self.args.tokens, os.cpu_count())
                done = harness.watch(program, *options)
            seconds, answer = done.output.split("\n", 1)
            rates.append(parallel * self.args.tokens / float(seconds))
            read = f"{512 * done.usage.ru_inblock / 1e9:.1f} GB read"
            peak = f"peak {done.usage.ru_maxrss / 2**10:.0f} MiB"
            report("llama", f"{parallel} sequences: {rates[-1]:.1f} tokens/s; {read}, {peak}")
            report("", f"{self.prompts[0]!r} -> {answer[:-1]!r}")
        self.compare("llama", max(rates), 2)

    def plan(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            source = Path(folder, "in.jsonl")
            write_job(source, self.prompts, self.args.tokens)
            options = ("--json", "--input", source, "--state-dir", folder, *self.budgeted)
            job = json.loads(harness.watch(self.args.binary, "plan", *options).output)["job"]
        report("plan", job)
        if "streamed" in self.args.parts:
            error = job["seconds"] / self.job.seconds - 1
            report("plan", f"its time is off by {error:+.0%}; target within 20%")

    def scaling(self) -> None:
        def cpu_seconds(requests: int) -> float:
            # On one thread, since idle ones spin.
            options = ("--model", TINY_MIXTURE, "--threads=1", "--no-speculation")
            job = self.batch(random_prompts(requests, 8), 16, *options, "--max-batch", requests)
            report("scaling", job)
            return job.cpu_seconds

        starting = cpu_seconds(1)
        costs = [(cpu_seconds(width) - starting) / (16 * width) for width in self.args.widths]
        for width, cost in zip(self.args.widths, costs, strict=True):
            growth = f"{cost / costs[0]:.2f}x the first; target at most 1.3x"
            report("scaling", f"{width} requests: {1e6 * cost:.1f} us of CPU a token, {growth}")

    def prefix(self) -> None:
        length, texts = self.args.prefix_tokens, self.prompts[: self.args.prefix_requests]
        document = (harness.ROOT / "docs/architecture.md").read_text()[: 5 * length]
        tokenized = self.batch([document, *texts], 0, "--model", self.args.twin).choices
        shared, *own = (choice["prompt_token_ids"] for choice in tokenized)
        shared = shared[:length]
        assert len(shared) == length, "the document is too short"
        seconds = []
        for name, prompts, tokens in [
            ("the prefix alone", [shared], 1),
            ("without it", own, self.args.tokens),
            ("with it", [shared + prompt for prompt in own], self.args.tokens),
        ]:
            job = self.batch(prompts, tokens, *self.budgeted)
            report("prefix", f"{name}: {job}, {job.summary['cached_tokens']} tokens cached")
            seconds.append(job.seconds)
        ratio = (seconds[2] - seconds[0]) / seconds[1]
        report("prefix", f"beside one prefill it takes {ratio:.2f}x the time; target at most 1.5x")

    def giant(self) -> None:
        """Almost every weight is a hole, so this shows memory and width, not speed."""
        config = MODELS["deepseek-671b"]
        config = config | {"num_hidden_layers": self.args.layers or config["num_hidden_layers"]}
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            size = giants.write_model(Path(folder), config)
            options = ("--model", folder, "--memory", self.args.giant_memory)
            job = self.batch(random_prompts(self.args.requests, 1), 1, *options)
        report("giant", f"{size / 1e9:.0f} GB in {self.args.giant_memory}: {job}")


PARTS: list[Callable[[Bench], None]] = [
    Bench.streamed,
    Bench.twin,
    Bench.baseline,
    Bench.plan,
    Bench.llama,
    Bench.scaling,
    Bench.prefix,
    Bench.giant,
]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    names = [part.__name__ for part in PARTS]
    option = parser.add_argument
    option("--parts", nargs="+", choices=names, default=names, metavar="PART", help="default: all")
    option("--model", type=Path, default=peer_setup.CACHE / "upcycled-128.gguf")
    option("--twin", type=Path, default=peer_setup.CACHE / "upcycled-4.gguf")
    option("--memory", default="2GiB")
    option("--requests", type=int, default=1024)
    option("--tokens", type=int, default=32, help="in each answer")
    option("--baseline", type=Path, help="an earlier binary")
    option("--baseline-requests", type=int, default=64, help="its default batch holds 64")
    option("--parallel", type=int, nargs="+", default=[16, 64, 256], help="llama.cpp's sequences")
    option("--widths", type=int, nargs="+", default=[1000, 10_000], help="for scaling")
    option("--prefix-tokens", type=int, default=1000)
    option("--prefix-requests", type=int, default=256)
    option("--giant-memory", default="8GiB")
    option("--layers", type=int, help="keep only so many of the giant's layers")
    option(
        "--folder", type=Path, default=Path(), help="for scratch files, on an SSD that has holes"
    )
    bench = Bench(parser.parse_args())
    for part in PARTS:
        if part.__name__ in bench.args.parts:
            part(bench)


if __name__ == "__main__":
    main()
