"""Checks generated calls against their tools' schemas. Usage: validate.py FILE

The file has `tools`, and under `choices` each syntax's answers.
"""

import json
import sys
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

NO_ARGUMENTS = {"type": "object", "maxProperties": 0}


def without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    assert len(dict(members)) == len(members), members
    return dict(members)


def main() -> None:
    data = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    functions = [tool["function"] for tool in data["tools"]]
    schemas = {it["name"]: it.get("parameters", NO_ARGUMENTS) for it in functions}
    validators = {name: Draft202012Validator(schema) for name, schema in schemas.items()}
    for syntax, choices in data["choices"].items():
        assert len(choices) == 200, syntax
        seen: set[tuple[str, ...]] = set()
        for call in (call for choice in choices for call in choice["message"]["tool_calls"]):
            name, text = call["function"]["name"], call["function"]["arguments"]
            arguments = json.loads(text, object_pairs_hook=without_repeats)
            assert validators[name].is_valid(arguments), (syntax, name, text)
            assert set(arguments) <= set(schemas[name].get("properties", {})), (syntax, text)
            seen |= {(name,), *((name, key) for key in arguments)}
        # Otherwise a grammar that allowed too little would pass.
        wanted = {(name, key) for name in schemas for key in schemas[name].get("properties", {})}
        assert seen == wanted | {(name,) for name in schemas}, (syntax, wanted - seen)


if __name__ == "__main__":
    main()
