"""What the benchmark scripts share: the prompts, and ways to run and measure a program."""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/queuellm"
    result.add_argument("--binary", type=Path, default=built)
    return result


def prompts(path: Path = ROOT / "integration/data/prompts.jsonl") -> dict[str, str]:
    lines = map(json.loads, path.read_text().splitlines())
    return {line["id"]: line["prompt"] for line in lines}


@dataclass
class Run:
    answer: dict[str, Any]

    def __getitem__(self, statistic: str) -> float:
        return float(self.answer["stats"][statistic])

    @property
    def decoded(self) -> int:
        """Tokens after the first."""
        return len(self.answer["token_ids"]) - 1


def run(binary: Path, prompt: str, *options: object) -> Run:
    command = [str(binary), "run", "--json", "--quiet", *map(str, options), "-"]
    done = subprocess.run(command, input=prompt, stdout=subprocess.PIPE, text=True, check=True)
    return Run(json.loads(done.stdout))


def pull(binary: Path, model: str) -> Path:
    return Path(subprocess.check_output([binary, "pull", model], text=True).strip())


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def drop_cache(*paths: Path) -> None:
    """Takes these files out of the page cache, which needs no privilege."""
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def counter(pid: int, file: str, name: str) -> int:
    return int(
        re.findall(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)[0]
    )


@dataclass
class Sample:
    """A speed, with what the kernel counted for the whole process."""

    rate: float
    peak_bytes: int
    disk_bytes: int


@dataclass
class Watched:
    name: str
    output: str
    log: str
    usage: resource.struct_rusage

    def sample(self, rate: float) -> Sample:
        sample = Sample(rate, 1024 * self.usage.ru_maxrss, 512 * self.usage.ru_inblock)
        log(f"  {self.name}: {sample}")
        return sample


def watch(program: Path, *options: object) -> Watched:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        command = [str(program), *map(str, options)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        texts = [
            os.pread(it.fileno(), it.tell(), 0).decode(errors="replace") for it in (output, errors)
        ]
    if process.returncode != 0:
        sys.exit(f"{program} failed:\n{texts[1][-2000:]}")
    return Watched(program.name, texts[0], texts[1], usage)


@dataclass
class Server:
    address: str
    pid: int

    def generate(self, prompt: str, tokens: int) -> Any:
        """The event that ends a greedy answer. Needs grpcurl on the PATH."""
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        body = json.dumps({**request, "sampling": {"temperature": 0}})
        method = "queuellm.v1.InferenceService/Generate"
        events = subprocess.check_output(
            ["grpcurl", "-plaintext", "-d", body, self.address, method]
        )
        return json.loads(events[events.rindex(b"\n{") :])["finished"]

    def sample(self, rate: float) -> Sample:
        peak_bytes = 1024 * counter(self.pid, "status", "VmHWM")
        return Sample(rate, peak_bytes, counter(self.pid, "io", "read_bytes"))


@contextmanager
def serve(binary: Path, *options: object) -> Iterator[Server]:
    """Yields a server that is ready."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        options += ("--listen", f"unix:{socket}", "--state-dir", folder, "--log-format", "json")
        command = [str(binary), "serve", *map(str, options)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                lines = []
                for line in server.stderr or ():
                    lines.append(line)
                    if '"ready"' in line:
                        break
                else:
                    raise SystemExit("".join(lines))
                yield Server(f"unix://{socket}", server.pid)
            finally:
                server.terminate()
