"""Waits with several clients for a server that will stop, and fails unless each learns why.

Usage: late_failure.py READ_TIMEOUT ADDRESS... It makes five requests to each address.
"""

import json
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

TIMEOUT = float(sys.argv[1])
BODY = json.dumps({"prompt": "a"})


def official(url: str, stream: bool) -> tuple[int, str]:
    client = openai.OpenAI(base_url=url, api_key="none", timeout=TIMEOUT, max_retries=0)
    model = client.models.list().data[0].id
    try:
        client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": "a"}], stream=stream
        )
    except openai.APIStatusError as error:
        return error.status_code, error.message
    return 200, ""


def standard_library(url: str) -> tuple[int, str]:
    try:
        reply = urllib.request.urlopen(f"{url}/completions", BODY.encode(), TIMEOUT)
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, reply.read().decode()


def curl(url: str, version: str) -> tuple[int, str]:
    command = ["curl", "-s", version, "-w", "%{http_code}", "-d", BODY, f"{url}/completions"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(text[-3:]), text


CLIENTS = [partial(official, stream=stream) for stream in (False, True)] + [standard_library]
CLIENTS += [partial(curl, version=version) for version in ("--http1.1", "--http1.0")]
CALLS = [partial(client, f"http://{address}/v1") for address in sys.argv[2:] for client in CLIENTS]

with ThreadPoolExecutor(len(CALLS)) as pool:
    for call, outcome in [(call, pool.submit(call)) for call in CALLS]:
        status, text = outcome.result()
        assert status == 503 and "stopped" in text, (call, status, text)
