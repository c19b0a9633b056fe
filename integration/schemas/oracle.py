"""Random JSON Schemas, and jsonschema's verdict on texts, for the schema compiler's property test.

`oracle.py cases SEED COUNT` prints a schema a line, with the spellings of some valid values.
`oracle.py judge FILE` reads a schema a line, with texts, and fails if one is not valid.
"""

import itertools
import json
import random
import sys
import warnings
from collections.abc import Iterator
from decimal import Decimal, getcontext
from typing import Any

import regress
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators

KEYS = ["a", "ab", "año", "x-1", 'q"']
NUMBERS = [0, 1, 2, 3, 6, 10, 15, 100, 1200, -1, -20, 0.5, 0.25, 1.5, -0.1, 19.99]
EXTREMES = [2**53 + 1, 2**63 - 1, -(2**63), 10**23, 1e23, 1e-300, -1e-7, sys.float_info.max]
STRINGS = ["", "a", "ab", "abc", "b1", "año", "12", "a-b", 'q"', "\n", "😀", "2024-02-29", "::1"]
SCALARS = [None, True, False, *NUMBERS, *STRINGS]
PATTERNS = [
    *["a.{0,3}$", "^(a{1,3}b?){0,2}$", "^(?!.*a[ab]{0,2}$)"],
    *["a", "^a", "b$", "^[a-c]+$", r"^\d{2}$", r"^\w+(-\w+)*$", r"^\S*$", "^(ab)*$", "^.{2,3}$"],
    *["^(?!a)", r"^(?=.*\d)[a-z\d]+$", "^(a(?!b)|[b-z])+$", r'["\\\n]', r"^\p{L}+$", "^a|1$"],
]
FORMATS = [
    *["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"],
    *["uri-reference", "uri-template", "json-pointer", "regex"],
]


def some(rng: random.Random, **makers: Any) -> dict[str, Any]:
    return {key: make() for key, make in makers.items() if rng.random() < 0.4}


def schema(rng: random.Random, depth: int) -> Any:
    def inner() -> Any:
        return schema(rng, depth + 1)

    def count() -> int:
        return rng.randrange(5)

    def bound() -> float:
        return rng.choice(NUMBERS + EXTREMES)

    def keys() -> list[str]:
        return rng.sample(KEYS, rng.randrange(3))

    kinds = ["number", "integer", "string", "format", "enum", "simple"]
    if depth < 2:
        kinds += ["array", "set", "object", "object", "object", "combination", "tagged", "ref"]
    match kind := rng.choice(kinds):
        case "number" | "integer":
            lower, upper = (
                rng.choice(["minimum", "exclusiveMinimum"]),
                rng.choice(["maximum", "exclusiveMaximum"]),
            )
            steps = {"multipleOf": lambda: rng.choice([2, 3, 300, 0.5, 0.01, 1.5])}
            return {"type": kind, **some(rng, **{lower: bound, upper: bound}, **steps)}
        case "string":
            return {
                "type": kind,
                **some(rng, minLength=count, maxLength=count, pattern=lambda: rng.choice(PATTERNS)),
            }
        case "format":
            return {
                "type": "string",
                "format": rng.choice(FORMATS),
                **some(rng, maxLength=lambda: rng.randrange(8, 40)),
            }
        case "enum":
            values = [value(rng, 1) for _ in range(3)] + rng.sample(SCALARS + EXTREMES, 2)
            return {"enum": values, **some(rng, minimum=bound, maxLength=count, maxItems=count)}
        case "simple":
            return rng.choice(
                [True, False, {"type": ["null", "boolean"]}, {"const": value(rng, 1)}]
            )
        case "array":
            return {
                "type": kind,
                **some(
                    rng,
                    items=inner,
                    prefixItems=lambda: [inner(), inner()],
                    minItems=count,
                    maxItems=count,
                ),
            }
        case "set":
            items = rng.choice(
                [
                    {"enum": rng.sample(SCALARS, 4)},
                    {"type": "integer", "minimum": 9, "maximum": 12},
                    schema(rng, 2),
                ]
            )
            return {
                "type": "array",
                "uniqueItems": True,
                "items": items,
                **some(rng, minItems=count),
            }
        case "object":
            names = [{"enum": KEYS[:3]}, {"maxLength": 2}, {"pattern": "^[ab]{1,2}$"}]
            return {
                "type": kind,
                "properties": {key: inner() for key in keys()},
                **some(
                    rng,
                    required=keys,
                    additionalProperties=inner,
                    minProperties=count,
                    maxProperties=count,
                ),
                **some(
                    rng,
                    patternProperties=lambda: {"^a": inner(), "[b1]": inner()},
                    propertyNames=lambda: rng.choice(names),
                ),
            }
        case "combination":
            return {rng.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]}
        case "tagged":
            options = [{"properties": {"a": {"const": tag}, "ab": inner()}} for tag in (1, "a")]
            return {"type": "object", "oneOf": options, **some(rng, required=lambda: ["a"])}
        case _:
            return {"$ref": "#/$defs/shared", **some(rng, minProperties=count, maxItems=count)}


def value(rng: random.Random, depth: int) -> Any:
    match rng.randrange(3 + 4 * depth) if depth < 2 else None:
        case 0:
            return [value(rng, depth + 1) for _ in range(rng.randrange(4))]
        case 1:
            return {
                key: value(rng, depth + 1) for key in rng.sample(KEYS, rng.randrange(4 - depth))
            }
        case _:
            return rng.choice(SCALARS)


def orders(item: Any) -> Iterator[Any]:
    """The value with its keys in every order."""
    if isinstance(item, list):
        yield from map(list, itertools.product(*map(orders, item)))
    elif isinstance(item, dict):
        for keys in itertools.permutations(item):
            for values in itertools.product(*(orders(item[key]) for key in keys)):
                yield dict(zip(keys, values, strict=True))
    else:
        yield item


def ecma_pattern(_: Any, pattern: str, item: Any, __: Any) -> Iterator[ValidationError]:
    # zod writes `\-`, which the Unicode mode allows only in a class.
    expression = regress.Regex(pattern.replace(r"\-", r"\x2D"), "u")
    if isinstance(item, str) and not expression.find(item):
        yield ValidationError(f"{item!r} does not match {pattern!r}")


def different_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"a key comes twice in {pairs}")
    return dict(pairs)


def exact(text: str) -> Any:
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number


def finite(text: str) -> float:
    if abs(float(text)) > sys.float_info.max:
        raise ValueError(f"{text} overflows a double")
    return float(text)


# Readers that keep every number exact, only integers, or none.
READERS: list[dict[str, Any]] = [
    {"parse_float": exact},
    {"parse_float": finite},
    {"parse_float": finite, "parse_int": finite},
]


def checker(source: str) -> Any:
    """A function from a text to the first error that any of the readers finds."""
    base = Draft7Validator if "draft-07" in source else Draft202012Validator
    formats = Draft202012Validator.FORMAT_CHECKER
    assert set(FORMATS) <= set(formats.checkers), "a package for checking formats is missing"
    # No double is a multiple of 0.01, so only the exact reader is asked about that.
    changes = [{}, *[{"multipleOf": lambda *_: ()}] * 2]
    checks = [
        validators.extend(base, {"pattern": ecma_pattern, **changed})(
            json.loads(source, **reader), format_checker=formats
        )
        for reader, changed in zip(READERS, changes, strict=True)
    ]

    def first_error(text: str) -> ValidationError | None:
        for reader, check in zip(READERS, checks, strict=True):
            for error in check.iter_errors(
                json.loads(text, object_pairs_hook=different_keys, **reader)
            ):
                return error
        return None

    return first_error


def is_ordinary(source: str, item: Any) -> bool:
    """Leaves out what docs/grammars.md says is not generated."""
    text = json.dumps(item)
    nests = text.count("[") + text.count("{") > 1
    return not (
        ("uniqueItems" in source and nests)
        or ("oneOf" in source and "{" in text)
        or ('"format"' in source and '"' in text)
    )


def cases(seed: int, count: int) -> None:
    rng = random.Random(seed)
    for _ in range(count):
        shared = {
            "type": ["object", "array", "null"],
            "properties": {"a": {"$ref": "#/$defs/shared"}},
            "items": schema(rng, 2),
        }
        root = {"allOf": [schema(rng, 0)], "$defs": {"shared": shared}}
        if "$ref" not in json.dumps(root["allOf"]):
            del root["$defs"]
        source = json.dumps(root, ensure_ascii=rng.random() < 0.5)
        first_error = checker(source)
        values = [
            it for it in SCALARS + [value(rng, 0) for _ in range(60)] if is_ordinary(source, it)
        ]
        valid = [it for it in values if first_error(json.dumps(it)) is None]
        spellings = [[json.dumps(it, ensure_ascii=False) for it in orders(item)] for item in valid]
        print(json.dumps({"schema": source, "valid": spellings}))


def judge(path: str) -> None:
    failures = 0
    with open(path, encoding="utf-8") as lines:
        for case in map(json.loads, lines):
            first_error = checker(case["schema"])
            for text in case["texts"]:
                if error := first_error(text):
                    print(f"{case['schema']}\n  gave {text}\n  {error.message}", file=sys.stderr)
                    failures += 1
                    break
    sys.exit(failures > 0)


if __name__ == "__main__":
    getcontext().prec = 1000
    warnings.simplefilter("ignore", FutureWarning)
    if sys.argv[1] == "cases":
        cases(int(sys.argv[2]), int(sys.argv[3]))
    else:
        judge(sys.argv[2])
