"""lm-evaluation-harness through the HTTP door and through its own transformers backend.

Compares them item by item on two small tasks, whose questions are model-written and model-labelled.
Needs `pip install 'lm-eval[api]' accelerate torch transformers`.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

import harness

# The first choice is the right one.
QUESTIONS = [
    ("Which planet is closest to the Sun?", ["Mercury", "Venus", "Mars"]),
    ("What is the capital of Japan?", ["Tokyo", "Kyoto", "Seoul"]),
    ("Which gas do plants take in to grow?", ["carbon dioxide", "helium", "oxygen"]),
    ("How many legs does a spider have?", ["eight", "six", "ten"]),
    ("What is 7 times 8?", ["56", "54", "63"]),
    ("Which metal is liquid at room temperature?", ["mercury", "iron", "tin"]),
    ("What is the French word for coffee?", ["café", "thé", "lait"]),
    ("Which ocean is the largest?", ["the Pacific", "the Atlantic", "the Arctic"]),
    ("What do bees make?", ["honey", "silk", "milk"]),
    ("Which organ pumps blood?", ["the heart", "the liver", "the lungs"]),
    ("What is frozen water called?", ["ice", "steam", "dew"]),
    ("Which country has Lima as its capital?", ["Peru", "Chile", "Spain"]),
]


def write_tasks(folder: Path) -> list[str]:
    items = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    tasks: dict[str, dict[str, Any]] = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "generate": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))
    return list(tasks)


@contextmanager
def server(binary: Path, model: str) -> Iterator[str]:
    """Gives the address of the HTTP door."""
    command = [str(binary), "serve", "--model", model, "--log-format", "json"]
    command += ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = ""
            for line in process.stderr or []:
                message = json.loads(line)["message"] if line.startswith("{") else line
                if message.startswith("listening for HTTP on "):
                    address = message.split()[-1]
                if message == "ready":
                    break
            else:
                sys.exit("the server did not start")
            yield address
        finally:
            process.terminate()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.DRAFT)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, server(args.binary, args.model) as address:
        tasks = write_tasks(Path(folder))
        manager = TaskManager(include_path=folder, include_defaults=False)

        def answers(backend: str, **options: Any) -> dict[str, list[Any]]:
            shared = {"tasks": tasks, "task_manager": manager, "batch_size": 12, "device": "cpu"}
            results = lm_eval.simple_evaluate(backend, options, bootstrap_iters=0, **shared)
            samples = results["samples"]
            return {task: [item["filtered_resps"] for item in samples[task]] for task in tasks}

        url = f"http://{address}/v1/completions"
        door = {"model": args.model, "base_url": url, "tokenizer_backend": "huggingface"}
        ours = answers("local-completions", **door)
        theirs = answers("hf", pretrained=args.model, dtype="float32")

    items = list(zip(ours["choose"], theirs["choose"], strict=True))
    scores = [pair for own, other in items for pair in zip(own, other, strict=True)]
    matches = {
        "choices picked": [own.index(max(own)) == other.index(max(other)) for own, other in items],
        "greedy flags": [own[1] == other[1] for own, other in scores],
        "generations": [a == b for a, b in zip(ours["generate"], theirs["generate"], strict=True)],
    }
    for name, same in matches.items():
        print(f"{name}: {sum(same)} of {len(same)} the same")
    print(f"log-likelihoods: within {max(abs(own[0] - other[0]) for own, other in scores):.4f}")
    print("the first generation:", ours["generate"][0])
    sys.exit(0 if all(map(all, matches.values())) else 1)


if __name__ == "__main__":
    main()
