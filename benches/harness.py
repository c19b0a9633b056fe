"""What the benchmark scripts share: the binary, the prompts and one run's statistics."""

import argparse
import json
import os
import subprocess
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
