"""A job of many prompts on a mixture of experts that is 16 times the memory budget.

The models come from `make_experts.py upcycle`, with 128 experts and with `--experts 4`. The second
is the twin: it does the same arithmetic, and fits in memory. The parts are:

  streamed  the job, with no option but the budget
  twin      the same job on the twin, with all the memory that it wants
  baseline  the start of the job under an earlier binary, with its defaults
  llama     the start of the job under llama.cpp, with all of the machine's memory
  plan      what `plan --input` predicts for the job
  wide      one very wide pass of a tiny mixture, against each request alone
  scaling   CPU time for a token as a tiny mixture's passes widen
  prefix    prompts that share a long prefix, against the same prompts without it
  giant     one wide pass of a sparse file with the shape of DeepSeek-V3

Speeds are output tokens over the whole job's time, prompts included. The last lines compare the
results with their targets, and the exit status is 1 if one is missed. With `--results`, parts can
be run at different times: a saved result counts if the options that it depends on are the same.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import giants
import harness
import peer_setup
from giant_shapes import BYTE_TOKENS, MODELS

Prompt = str | list[int]
Figures = dict[str, Any]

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
TINY = ("--model", harness.ROOT / "integration/fixtures/models/qwen3_moe", "--no-speculation")
ANY_ROWS = "--prefill-chunk=65536"
GIANT_GIB = 8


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


def write_job(path: Path, prompts: Sequence[Prompt], tokens: int, **members: object) -> None:
    body = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    common = body | members
    with path.open("w", encoding="utf-8") as file:
        for index, prompt in enumerate(prompts):
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": common | {"prompt": prompt}}), file=file)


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
    """Each part is a method, which returns its figures."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.prompts = short_prompts(args.requests)
        self.budgeted = ("--model", args.model, "--memory", args.memory)

    def batch(
        self,
        prompts: Sequence[Prompt],
        tokens: int,
        *options: object,
        binary: Path | None = None,
        **members: object,
    ) -> Job:
        """Each job has a new state directory, so none finds another's prefixes."""
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_job(source, prompts, tokens, **members)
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

    def streamed(self) -> Figures:
        harness.drop_cache(self.args.model)
        job = self.batch(self.prompts, self.args.tokens, *self.budgeted)
        report("streamed", job)
        report("", f"{self.prompts[0]!r} -> {job.choices[0]['text']!r}")
        figures = {"rate": job.rate, "seconds": job.seconds}
        return figures | {"answers": [choice["token_ids"] for choice in job.choices]}

    def twin(self) -> Figures:
        prompts = self.prompts[: self.args.twin_requests]
        job = self.batch(prompts, self.args.tokens, "--model", self.args.twin)
        report("twin", job)
        return {"rate": job.rate}

    def baseline(self) -> Figures:
        harness.drop_cache(self.args.model)
        prompts = self.prompts[: self.args.baseline_requests]
        tokens = self.args.baseline_tokens or self.args.tokens
        job = self.batch(prompts, tokens, *self.budgeted, binary=self.args.baseline)
        report("baseline", job)
        return {"rate": job.rate, "answers": [choice["token_ids"] for choice in job.choices]}

    def llama(self) -> Figures:
        """Answers have one length, so a longer job only repeats the one group that is timed."""
        program, tokens, rates = peer_setup.llama_program("job"), self.args.tokens, []
        for parallel in self.args.parallel:
            with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
                print(*short_prompts(parallel), sep="\n", file=file, flush=True)
                options = (file.name, tokens, os.cpu_count(), self.args.llama_seconds)
                done = harness.watch(program, self.args.model, *options)
            times, answer = done.output.split("\n", 1)
            passes = [float(seconds) for seconds in times.split()]
            # The passes that there was no time for count as the quickest, which favours llama.cpp.
            rates.append(parallel * tokens / (sum(passes) + (tokens - len(passes)) * min(passes)))
            timed = f"{len(passes)} of {tokens} passes timed"
            read = f"{512 * done.usage.ru_inblock / 1e9:.1f} GB read"
            report("llama", f"{parallel} sequences: {rates[-1]:.1f} tokens/s; {timed}, {read}")
            report("", f"{self.prompts[0]!r} -> {answer[:-1]!r}")
        return {"rate": max(rates)}

    def plan(self) -> Figures:
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            source = Path(folder, "in.jsonl")
            write_job(source, self.prompts, self.args.tokens)
            options = ("--json", "--input", source, "--state-dir", folder, *self.budgeted)
            job = json.loads(harness.watch(self.args.binary, "plan", *options).output)["job"]
        report("plan", job)
        return {"seconds": job["seconds"]}

    def wide(self) -> Figures:
        """Each answer has two tokens, so two passes mean that all requests were in each."""
        prompts = random_prompts(self.args.width, 3)
        together, alone = (
            self.batch(prompts, 2, *TINY, f"--max-batch={width}", ANY_ROWS, logprobs=2)
            for width in (len(prompts), 1)
        )
        report("wide", together)
        different = sum(a != b for a, b in zip(together.choices, alone.choices, strict=True))
        return {"passes": together.summary["passes"], "different": different}

    def scaling(self) -> Figures:
        def cpu_seconds(requests: int) -> float:
            # On one thread, since idle ones spin.
            options = (*TINY, "--threads=1", f"--max-batch={requests}")
            jobs = [self.batch(random_prompts(requests, 8), 16, *options) for _ in range(3)]
            job = min(jobs, key=lambda job: job.cpu_seconds)
            report("scaling", f"{job}; {job.cpu_seconds:.2f} s of CPU")
            return job.cpu_seconds

        starting = cpu_seconds(1)
        few, many = ((cpu_seconds(width) - starting) / (16 * width) for width in self.args.widths)
        report("scaling", f"{1e6 * few:.1f} and {1e6 * many:.1f} us of CPU for a token")
        return {"growth": many / few}

    def prefix(self) -> Figures:
        args = self.args
        length, texts = args.prefix_tokens, short_prompts(args.prefix_requests)
        document = (harness.ROOT / "docs/architecture.md").read_text()[: 5 * length]
        tokenized = self.batch([document, *texts], 0, "--model", args.twin).choices
        shared, *own = (choice["prompt_token_ids"] for choice in tokenized)
        shared = shared[:length]
        assert len(shared) == length, "the document is too short"
        options = ("--model", args.twin) if args.prefix_on_twin else self.budgeted
        seconds = []
        for name, prompts, tokens in [
            ("the prefix alone", [shared], 1),
            ("without it", own, args.prefix_output),
            ("with it", [shared + prompt for prompt in own], args.prefix_output),
        ]:
            job = self.batch(prompts, tokens, *options)
            report("prefix", f"{name}: {job}, {job.summary['cached_tokens']} tokens cached")
            seconds.append(job.seconds)
        return {"ratio": (seconds[2] - seconds[0]) / seconds[1]}

    def giant(self) -> Figures:
        """Almost every weight is a hole, so this shows memory and width, not speed."""
        config, requests = MODELS["deepseek-671b"], self.args.giant_requests
        config = config | {"num_hidden_layers": self.args.layers or config["num_hidden_layers"]}
        with tempfile.TemporaryDirectory(dir=self.args.folder) as folder:
            size = giants.write_model(Path(folder), config)
            options = ("--model", folder, f"--memory={GIANT_GIB}GiB", f"--max-batch={requests}")
            job = self.batch(random_prompts(requests, 1), 1, *options)
        report("giant", f"{size / 1e9:.0f} GB: {job}")
        return {"passes": job.summary["passes"], "peak": job.peak_bytes}


# Each part, and the options that its figures depend on.
PARTS: dict[Callable[[Bench], Figures], list[str]] = {
    Bench.streamed: ["model", "memory", "requests", "tokens"],
    Bench.twin: ["twin", "requests", "twin_requests", "tokens"],
    Bench.baseline: ["model", "memory", "baseline_requests", "baseline_tokens", "tokens"],
    Bench.plan: ["model", "memory", "requests", "tokens"],
    Bench.llama: ["model", "tokens", "parallel", "llama_seconds"],
    Bench.wide: ["width"],
    Bench.scaling: ["widths"],
    Bench.prefix: [
        *("model", "twin", "memory", "prefix_on_twin"),
        *("prefix_tokens", "prefix_requests", "prefix_output"),
    ],
    Bench.giant: ["giant_requests", "layers"],
}


@dataclass
class Target:
    name: str
    parts: list[str]
    # Of the parts' figures.
    value: Callable[..., float]
    least: float | None = None
    most: float | None = None


def speedup(ours: Figures, other: Figures) -> float:
    return float(ours["rate"] / other["rate"])


def differences(ours: Figures, other: Figures) -> float:
    return sum(a[: len(b)] != b for a, b in zip(ours["answers"], other["answers"], strict=False))


def time_ratio(job: Figures, plan: Figures) -> float:
    return float(plan["seconds"] / job["seconds"])


TARGETS = [
    Target("speed against the twin", ["streamed", "twin"], speedup, least=0.7),
    Target("speed against the baseline", ["streamed", "baseline"], speedup, least=5),
    Target("answers unlike the baseline's", ["streamed", "baseline"], differences, most=0),
    Target("speed against llama.cpp's best", ["streamed", "llama"], speedup, least=2),
    Target("plan's time against the job's", ["streamed", "plan"], time_ratio, 0.8, 1.2),
    Target("passes of the wide job", ["wide"], lambda it: it["passes"], most=2),
    Target("its answers unlike those alone", ["wide"], lambda it: it["different"], most=0),
    Target("growth of CPU time for a token", ["scaling"], lambda it: it["growth"], most=1.3),
    Target("time with a prefix, less one prefill", ["prefix"], lambda it: it["ratio"], most=1.5),
    Target("passes of the giant", ["giant"], lambda it: it["passes"], most=1),
    Target("its peak memory in GiB", ["giant"], lambda it: it["peak"] / 2**30, most=GIANT_GIB),
]


def verdicts(results: dict[str, Figures]) -> Iterator[tuple[str, str]]:
    for target in TARGETS:
        if missing := [part for part in target.parts if part not in results]:
            yield "not run", f"{target.name}: needs {' and '.join(missing)}"
            continue
        value = target.value(*(results[part] for part in target.parts))
        least, most = target.least, target.most
        is_met = (least is None or value >= least) and (most is None or value <= most)
        bounds = [("at least", least), ("at most", most)]
        wanted = " and ".join(f"{words} {bound}" for words, bound in bounds if bound is not None)
        yield "met" if is_met else "MISSED", f"{target.name}: {value:.3g}, for {wanted}"


def parse_arguments() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    names = [part.__name__ for part in PARTS]
    option = parser.add_argument
    option("--parts", nargs="*", choices=names, default=names, metavar="PART", help="default: all")
    option("--results", type=Path, help="a JSON file that keeps each part's figures between runs")
    option("--model", type=Path, default=peer_setup.CACHE / "upcycled-128.gguf")
    option("--twin", type=Path, default=peer_setup.CACHE / "upcycled-4.gguf")
    option("--memory", default="2GiB")
    option("--requests", type=int, default=1024)
    option("--tokens", type=int, default=32, help="in each answer")
    option("--twin-requests", type=int, help="give the twin only the start of the job")
    option("--baseline", type=Path, help="an earlier binary")
    option("--baseline-requests", type=int, default=64, help="its default batch holds 64")
    option("--baseline-tokens", type=int, help="give it only the start of each answer")
    option("--parallel", type=int, nargs="+", default=[16, 64, 256], help="llama.cpp's sequences")
    option("--llama-seconds", type=int, default=3600, help="for each; the rest is extrapolated")
    option("--width", type=int, default=16_384, help="for wide")
    option("--widths", type=int, nargs=2, default=[1000, 10_000], help="for scaling")
    option("--prefix-tokens", type=int, default=1000)
    option("--prefix-requests", type=int, default=256)
    option("--prefix-output", type=int, default=32, help="tokens in each answer")
    option("--prefix-on-twin", action="store_true", help="where attention is a larger share")
    option("--giant-requests", type=int, default=1024)
    option("--layers", type=int, help="keep only so many of the giant's layers")
    option("--folder", type=Path, default=Path(), help="for scratch files, on an SSD with holes")
    args = parser.parse_args()
    if "baseline" in args.parts and args.baseline is None:
        parser.error("give --baseline, or leave that part out of --parts")
    defaults = vars(parser.parse_args([]))
    sizes = {name for names in PARTS.values() for name in names} - {"model", "twin"}
    if changed := sorted(name for name in sizes if vars(args)[name] != defaults[name]):
        report("note", f"the targets are for the defaults of: {', '.join(changed)}")
    return args


def main() -> None:
    args = parse_arguments()
    is_saved = args.results and args.results.exists()
    saved = json.loads(args.results.read_text()) if is_saved else {}
    bench, binary = Bench(args), hashlib.sha256(args.binary.read_bytes()).hexdigest()
    results = {}
    for part, depends_on in PARTS.items():
        name, options = part.__name__, {name: str(vars(args)[name]) for name in depends_on}
        if name in args.parts:
            saved[name] = {"options": options, "binary": binary, "figures": part(bench)}
            if args.results:
                args.results.write_text(json.dumps(saved))
        if name in saved and saved[name]["options"] == options:
            results[name] = saved[name]["figures"]
            if saved[name]["binary"] != binary and name not in ("baseline", "llama"):
                report("note", f"the result of {name} is from another build")
    outcomes = list(verdicts(results))
    for outcome, text in outcomes:
        report(outcome, text)
    sys.exit(any(outcome == "MISSED" for outcome, _ in outcomes))


if __name__ == "__main__":
    main()
