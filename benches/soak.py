"""Mixed requests, cancellations and grammar reloads against one server, for a long time.

It fails if an answer differs from the first to the same request, or if memory, descriptors, threads or
the state directory are larger in the last third of the run than in the middle one. Needs grpcio-tools.
"""

import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import harness

sys.path.append(str(harness.ROOT / "proto"))
MODULES: Any = grpc.protos_and_services("queuellm/v1/inference.proto")
api, services = MODULES
MODELS = harness.ROOT / "integration/fixtures/models"
CLIENTS = 8
KINDS = ["plain"] * 4 + ["constrained"] * 2 + ["durable"] * 2 + ["dropped", "cancelled", "reload"]
# How much a median may grow, as a share and beyond that in its own unit.
SLACK = {"resident MiB": 1.0, "descriptors": 4.0, "threads": 2.0, "state MiB": 0.5}
SLACK_SHARE = 0.05


@dataclass
class Soak:
    address: str
    seconds: float
    rate: float
    began: float = field(default_factory=time.monotonic)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    counts: Counter[str] = field(default_factory=Counter)
    answers: dict[tuple[int, str], list[int]] = field(default_factory=dict)
    has_failed: threading.Event = field(default_factory=threading.Event)

    def client(self) -> None:
        """Makes a new connection for each few requests."""
        try:
            while not self.is_over():
                with grpc.insecure_channel(self.address) as channel:
                    for number in itertools.islice(self.numbers, 20):
                        time.sleep(max(0, self.began + number / self.rate - time.monotonic()))
                        self.act(services.InferenceServiceStub(channel), number)
        except BaseException:
            self.has_failed.set()
            raise

    def is_over(self) -> bool:
        return self.has_failed.is_set() or time.monotonic() > self.began + self.seconds

    def act(self, stage: Any, number: int) -> None:
        dice = random.Random(number)
        kind, case = dice.choice(KINDS), dice.randrange(200)
        self.counts[kind] += 1
        request = request_for(case)
        if kind == "reload":
            load_grammar(stage, number)
        elif kind == "plain":
            self.compare(case, list(stage.Generate(request)))
        elif kind == "constrained":
            self.compare(case, list(stage.Constrain(api.ConstrainRequest(request=request))))
        elif kind == "dropped":
            stream = stage.Generate(request)
            next(stream)
            stream.cancel()
        else:
            request.durable, request.request_id = True, f"request {number}"
            constrained = api.ConstrainRequest(request=request)
            call = (stage.Generate, request) if number % 2 else (stage.Constrain, constrained)
            stream = call[0](call[1])
            events = list(itertools.islice(stream, dice.randint(1, 3)))
            stream.cancel()
            if kind == "cancelled":
                stage.Cancel(api.CancelRequest(request_id=request.request_id, forget=case < 100))
                return
            request.resume_from = constrained.request.resume_from = len(tokens_of(events))
            self.compare(case, events + list(call[0](call[1])))

    def compare(self, case: int, events: list[Any]) -> None:
        tokens = tokens_of(events)
        assert events[-1].finished.output_tokens == len(tokens)
        first = self.answers.setdefault((case, events[0].accepted.grammar_id), tokens)
        assert tokens == first, f"case {case} has changed its answer"


def request_for(case: int) -> Any:
    """A few long openings are shared, so that prefixes are reused and kept."""
    prompt = f"Opening {case % 8}, once upon a time. " * (case % 8 * 2) + f"Case {case}:"
    sampling = api.Sampling(temperature=case % 2, seed=case)
    options = {"max_tokens": 8 + case % 64, "ignore_eos": True, "top_logprobs": case % 3}
    return api.GenerateRequest(prompt=prompt, sampling=sampling, **options)


def tokens_of(events: list[Any]) -> list[int]:
    return [token for event in events for token in event.delta.token_ids]


def load_grammar(stage: Any, number: int) -> None:
    terms = " | ".join(f'"term {number % 50 * index}"' for index in range(100))
    gbnf = f'root ::= term (", " term)*\nterm ::= {terms}\n'
    stage.LoadGrammar(api.LoadGrammarRequest(gbnf=gbnf))


def measure(pid: int, state: Path) -> dict[str, float]:
    process = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    # du complains of files that go while it looks.
    usage = subprocess.run(["du", "-sk", state], capture_output=True, text=True, check=False)
    return {
        "resident MiB": int(status["VmRSS"].split()[0]) / 1024,
        "descriptors": len(list((process / "fd").iterdir())),
        "threads": int(status["Threads"]),
        "state MiB": int(usage.stdout.split()[0]) / 1024,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=7, help="calls a second")
    parser.add_argument("--state-dir", type=Path, default=Path.home(), help="on the disk to test")
    args = parser.parse_args()

    samples = []
    with tempfile.TemporaryDirectory(dir=args.state_dir) as state:
        address = f"unix:{state}/socket"
        command = [args.binary, "serve", "--model", MODELS / "llama", "--draft", MODELS / "draft"]
        command += ["--listen", address, "--state-dir", state, "--memory=128MiB", "--threads=1"]
        command += ["--retention-seconds=30", "--checkpoint-seconds=0", "--prefix-quota=4MiB"]
        with subprocess.Popen([*command, "--log-level=warn"]) as server:
            try:
                with grpc.insecure_channel(address) as channel:
                    stage = services.InferenceServiceStub(channel)
                    options = {"wait_for_ready": True, "timeout": 60}
                    while stage.Health(api.HealthRequest(), **options).state != api.STATE_READY:
                        time.sleep(0.1)
                    load_grammar(stage, 0)
                soak = Soak(address, 60 * args.minutes, args.rate)
                with ThreadPoolExecutor(CLIENTS) as pool:
                    clients = [pool.submit(soak.client) for _ in range(CLIENTS)]
                    while not soak.is_over():
                        samples.append(measure(server.pid, Path(state)))
                        time.sleep(1)
                for client in clients:
                    client.result()
            finally:
                server.terminate()
    assert server.returncode == 0

    print(f"{soak.counts.total()} calls:", dict(soak.counts))
    third, grown = len(samples) // 3, []
    for name, slack in SLACK.items():
        values = [sample[name] for sample in samples]
        thirds = [median(values[part * third :][:third]) for part in range(3)]
        print(f"{name}: medians", *(f"{value:.1f}" for value in thirds), f"peak {max(values):.1f}")
        if thirds[2] > thirds[1] * (1 + SLACK_SHARE) + slack:
            grown.append(name)
    if grown:
        raise SystemExit(f"not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
