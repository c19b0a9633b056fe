"""How often Constrain gives the right term, beside plain masking and scoring every term.

Each question states its answer, and is asked under a list of 4 to 1,000 terms in mixed case. The
terms and the questions, in terms_questions.txt, are model-written. Needs grpcurl on the PATH.
Exits with 1 if Constrain gets under 90%, and is not within 5 points of brute force either.
"""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import harness

SIZES = [4, 10, 50, 200, 1000]
# A server holds 64 grammars by default.
LISTS = 50


@dataclass
class Question:
    text: str
    answer: str
    grammar: str
    terms: list[str]


@dataclass
class Result:
    question: Question
    text: str
    # Both count what follows the prompt's own rows.
    rows: int
    passes: int

    @property
    def is_right(self) -> bool:
        return self.text == self.question.answer


def write_questions(count: int) -> list[Question]:
    """Lists take turns, so any first questions cover all sizes. A list has its own topic's terms first."""
    blocks = Path(__file__).with_name("terms_questions.txt").read_text().split("\n\n")[1:]
    topics = [block.strip().splitlines() for block in blocks]
    everything = sorted({term for topic in topics for term in topic[-1].split("|")})
    chance, lists = random.Random(0), []
    for number in range(LISTS):
        *templates, line = topics[number % len(topics)]
        own, size = line.split("|"), SIZES[number % len(SIZES)]
        chance.shuffle(own)
        # A capital is what misleads plain masking, so each list has both cases if its topic does.
        odd = next((it for it in own if it[0].isupper() != own[0][0].isupper()), own[0])
        others = chance.sample(everything, len(everything))
        terms = list(dict.fromkeys([odd, *own, *others]))[:size]
        answers = [term for term in terms if term in own]
        lists.append((templates, chance.sample(answers, len(answers)), sorted(terms)))
    questions = []
    for number in range(count):
        turn, index = divmod(number, LISTS)
        templates, answers, terms = lists[index]
        answer = answers[turn % len(answers)]
        text = chance.choice(templates).removeprefix("? ").format(answer)
        questions.append(Question(text, answer, f"list{index}", terms))
    return questions


def call(address: str, method: str, message: dict[str, Any]) -> list[Any]:
    command = ["grpcurl", "-plaintext", "-d", "@", address]
    command.append(f"queuellm.v1.InferenceService/{method}")
    output = subprocess.check_output(command, input=json.dumps(message), text=True)
    return list(json.loads("[" + output.replace("}\n{", "},{") + "]"))


def constrain(address: str, prompt: dict[str, Any], question: Question, masks: bool) -> Result:
    request = prompt | {"max_tokens": 24, "sampling": {"temperature": 0}}
    message = {"grammar": question.grammar, "request": request, "plain_masking": masks}
    events = call(address, "Constrain", message)
    text = "".join(event.get("delta", {}).get("text", "") for event in events)
    end = events[-1]["finished"]
    stats = {name: int(float(value)) for name, value in end["stats"].items()}
    drafts = stats.get("draftedTokens", 0)
    rows = stats.get("decodePasses", 0) + drafts if masks else stats["lookaheadRows"] - 1
    return Result(question, text, rows, stats["passes"])


def brute_force(address: str, prompt: dict[str, Any], question: Question) -> Result:
    message = {"grammar": question.grammar, "request": prompt, "top": len(question.terms)}
    [reply] = call(address, "Rank", message)
    rows, passes = int(reply["stats"]["lookaheadRows"]) - 1, int(reply["stats"]["passes"])
    return Result(question, reply["ranking"][0]["text"], rows, passes)


COLUMNS: dict[str, Callable[[str, dict[str, Any], Question], Result]] = {
    "constrain": partial(constrain, masks=False),
    "masking": partial(constrain, masks=True),
    "brute": brute_force,
}


def report(column: str, results: list[Result]) -> float:
    print(f"\n| {column}: terms | Right | Rows after the prompt | Passes |\n|---|---|---|---|")
    groups = {f"{n:,}": [it for it in results if len(it.question.terms) == n] for n in SIZES}
    for name, group in (groups | {"all": results}).items():
        if group:
            right = f"{sum(it.is_right for it in group)} of {len(group)}"
            rows, passes = mean(it.rows for it in group), mean(it.passes for it in group)
            print(f"| {name} | {right} | {rows:.1f} | {passes:.1f} |", flush=True)
    return mean(it.is_right for it in results)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=harness.TARGET)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--columns", default="constrain,masking", help=f"of {', '.join(COLUMNS)}")
    parser.add_argument("--most-terms", type=int, default=1000, help="leave out longer lists")
    parser.add_argument("--system", help="a system message in place of the template's own")
    parser.add_argument("--at-once", type=int, default=32, help="1 shows what a lone request costs")
    parser.add_argument("serve", nargs="*", help="options for the server, after --")
    args = parser.parse_args()
    questions = [it for it in write_questions(args.questions) if len(it.terms) <= args.most_terms]
    system = [] if args.system is None else [{"role": "system", "content": args.system}]

    shares = {}
    with harness.serve(args.binary, "--model", args.model, *args.serve) as server:
        for name, terms in {it.grammar: it.terms for it in questions}.items():
            gbnf = "root ::= " + " | ".join(json.dumps(it, ensure_ascii=False) for it in terms)
            call(server.address, "LoadGrammar", {"name": name, "gbnf": gbnf})

        def ask(column: str, question: Question) -> Result:
            messages = [*system, {"role": "user", "content": question.text}]
            return COLUMNS[column](server.address, {"messages": messages, "store": False}, question)

        for column in args.columns.split(","):
            results, began = [], time.monotonic()
            with ThreadPoolExecutor(args.at_once) as pool:
                for result in pool.map(partial(ask, column), questions):
                    results.append(result)
                    if not result.is_right and column != "masking":
                        harness.log(f"  {result.question.text} -> {result.text}")
                    if len(results) % 20 == 0:
                        right, seconds = (
                            sum(it.is_right for it in results),
                            time.monotonic() - began,
                        )
                        harness.log(f"{column}: {right} of {len(results)} after {seconds:.0f} s")
            shares[column] = report(column, results)
    sys.exit(shares.get("constrain", 1) < min(0.9, shares.get("brute", 1) - 0.05))


if __name__ == "__main__":
    main()
