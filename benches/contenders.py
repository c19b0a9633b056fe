"""One timed run of each program that `peers.py` compares. Rates are output tokens a second."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import peer_setup
from harness import Sample

# Its default is the number of physical cores, which is fewer than a virtual machine may have.
LLAMA_THREADS = ("-t", os.cpu_count())
LLAMA_GREEDY = (*LLAMA_THREADS, "--temp", 0, "-c", 512, "--no-escape")
BATCH_PROMPT_TOKENS = 4


def chat(question: str) -> str:
    """SmolLM2's template, applied here so that every program gets the same tokens."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = [("system", system), ("user", question)]
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return f"{closed}<|im_start|>assistant\n"


def ours(binary: Path, prompt: str, tokens: int, *options: object) -> Sample:
    request = ("--json", "--quiet", "--raw", "--temperature", 0, "--max-tokens", tokens)
    done = harness.watch(binary, "run", *request, *options, prompt)
    run = harness.Run(json.loads(done.output))
    return done.sample(run.decoded / run["decode_seconds"])


def ours_together(binary: Path, requests: int, tokens: int, *options: object) -> Sample:
    prompts = [f"{chr(ord('A') + index)} is for the" for index in range(requests)]
    with harness.serve(binary, "--no-speculation", *options) as server:
        with ThreadPoolExecutor(requests) as pool:
            answers = list(pool.map(lambda prompt: server.generate(prompt, tokens + 1), prompts))
        assert all(answer["promptTokens"] == BATCH_PROMPT_TOKENS for answer in answers)
        seconds = max(answer["stats"]["decodeSeconds"] for answer in answers)
        return server.sample(requests * tokens / seconds)


def seconds_to_first_read(binary: Path, model: Path) -> float:
    """Until the kernel has fetched more than headers and samples come to."""
    command = [str(binary), "run", "--quiet", "--model", str(model), "--memory", "256MiB", "Hi"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while harness.counter(process.pid, "io", "read_bytes") < 16 << 20:
            assert process.poll() is None, "it ended without reading its weights"
            time.sleep(0.002)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def llama_plain(model: Path, prompt: str, tokens: int) -> Sample:
    options = ("-m", model, "-p", prompt, "-n", tokens, "-no-cnv", "--no-warmup", "--perf")
    done = harness.watch(peer_setup.llama("completion"), *options, *LLAMA_GREEDY)
    milliseconds, runs = re.findall(r"eval time = +([\d.]+) ms / +(\d+) runs", done.log)[-1]
    return done.sample(1000 * int(runs) / float(milliseconds))


def llama_speculative(model: Path, draft: Path, depth: int, prompt: str, tokens: int) -> Sample:
    options = ("-m", model, "-md", draft, "-p", prompt, "-n", tokens)
    drafting = ("--spec-type", "draft-simple", "--spec-draft-n-max", depth)
    done = harness.watch(peer_setup.llama("speculative-simple"), *options, *drafting, *LLAMA_GREEDY)
    decoded, seconds = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.log)[-1]
    return done.sample(int(decoded) / float(seconds))


def llama_together(model: Path, requests: int, tokens: int) -> Sample:
    options = ("-m", model, "-npp", BATCH_PROMPT_TOKENS, "-ntg", tokens, "-npl", requests)
    # One small cache for all requests leaves it the most memory for weights.
    more = ("-c", 256, "--kv-unified", "--output-format", "jsonl")
    done = harness.watch(peer_setup.llama("batched-bench"), *options, *more, *LLAMA_THREADS)
    return done.sample(float(re.findall(r'"speed_tg": ([\d.]+)', done.output + done.log)[-1]))


def airllm(model: Path, prompt: str, tokens: int) -> Sample:
    def decode(shards: Path, tokens: int) -> harness.Watched:
        script = Path(__file__).with_name("airllm_decode.py")
        return harness.watch(peer_setup.python(), script, model, shards, tokens, prompt)

    def split(shards: Path) -> None:
        shards.mkdir()
        decode(shards, 2)

    done = decode(peer_setup.once("airllm-shards", split), tokens)
    return done.sample(json.loads(done.output.splitlines()[-1])["rate"])
