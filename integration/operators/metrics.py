"""Reads metrics from stdin with Prometheus's own parser, and prints their families as JSON."""

import json
import sys

from prometheus_client.parser import text_string_to_metric_families

families = list(text_string_to_metric_families(sys.stdin.read()))
assert len({family.name for family in families}) == len(families), "a family is repeated"
for family in families:
    assert family.documentation and family.type != "unknown", family
samples = [
    {"name": sample.name, "type": family.type, "labels": sample.labels, "value": sample.value}
    for family in families
    for sample in family.samples
]
json.dump(samples, sys.stdout)
