"""Plays an upstream stage with grpcio: pushes a vocabulary, then asks for answers in its terms.

Usage: upstream_stage.py ADDRESS. Needs grpcio-tools, which compiles the .proto on import.
"""

import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

PROTO_ROOT = Path(__file__).resolve().parents[2] / "proto"
TERMS = ["neural", "neural network", "R&D (applied)", "Überschuss", 'the "long" tail']
QUESTIONS = [f"Which two terms describe case {number}?" for number in range(8)]
TIMEOUT_SECONDS = 120


def grammar_of(terms: list[str]) -> str:
    literals = " | ".join(json.dumps(term, ensure_ascii=False) for term in terms)
    return f'root ::= term "; " term\nterm ::= {literals}\n'


def complete_text(stream: Iterable[Any]) -> str:
    events = list(stream)
    assert events[0].WhichOneof("event") == "accepted"
    assert events[-1].finished.grammar_complete
    return "".join(event.delta.text for event in events)


def status_of(stream: Iterable[Any]) -> grpc.StatusCode:
    try:
        list(stream)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def main(address: str) -> None:
    sys.path.append(str(PROTO_ROOT))
    modules: Any = grpc.protos_and_services("queuellm/v1/inference.proto")
    api, services = modules
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stage = services.InferenceServiceStub(channel)
        assert stage.Health(api.HealthRequest(), timeout=TIMEOUT_SECONDS).state == api.STATE_READY

        def ask(question: str, grammar_id: str = "") -> Any:
            request = api.GenerateRequest(
                messages=[api.ChatMessage(role="user", content=question)],
                sampling=api.Sampling(temperature=1.5, seed=1),
            )
            constrained = api.ConstrainRequest(request=request, grammar_id=grammar_id)
            return stage.Constrain(constrained, timeout=TIMEOUT_SECONDS)

        assert status_of(ask("Too early?")) == grpc.StatusCode.FAILED_PRECONDITION
        pushed = stage.LoadGrammar(api.LoadGrammarRequest(gbnf=grammar_of(TERMS))).grammar_id

        def answer(question: str) -> str:
            return complete_text(ask(question, pushed))

        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            together = list(pool.map(answer, QUESTIONS))
        assert all(term in TERMS for text in together for term in text.split("; ")), together

        abandoned = stage.Generate(api.GenerateRequest(prompt="Go on", ignore_eos=True))
        next(abandoned)
        abandoned.cancel()
        assert [answer(question) for question in QUESTIONS] == together

        stage.LoadGrammar(api.LoadGrammarRequest(gbnf=grammar_of(TERMS[:1])))
        assert status_of(ask("Still the same?", pushed)) == grpc.StatusCode.FAILED_PRECONDITION
        assert complete_text(ask("And now?")) == "neural; neural"


if __name__ == "__main__":
    main(sys.argv[1])
