"""Checks every request that a host sends against the API descriptions that are given as arguments.

The first argument is the testbed's program. Each release of Firecracker has its description in its archive.
"""

import json
import re
import subprocess
import sys

import jsonschema
import yaml


def is_deprecated(field):
    return "deprecated" in field.get("description", "").lower()


def strict(schema):
    """Refuses unknown fields, as Firecracker does, and deprecated ones too."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: strict(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema["properties"] = {name: it for name, it in schema["properties"].items() if not is_deprecated(it)}
        schema["additionalProperties"] = False
    return schema


def check(description, request):
    (route,) = [it for it in description["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", it), request["path"])]
    operation = description["paths"][route][request["method"].lower()]
    bodies = [it["schema"] for it in operation.get("parameters", []) if it["in"] == "body"]
    assert bool(bodies) == (request["body"] is not None), request
    for body in bodies:
        schema = {**body, "definitions": strict(description["definitions"])}
        jsonschema.Draft4Validator(schema).validate(request["body"])


testbed, *files = sys.argv[1:]
assert files, "give the descriptions, such as SPECS=firecracker_spec-v1.18.0.yaml"
for file in files:
    with open(file, encoding="utf-8") as text:
        description = yaml.safe_load(text)
    version = description["info"]["version"]
    requests = json.loads(subprocess.check_output([testbed, "firecracker-requests", version]))
    for request in requests:
        check(description, request)
    print(f"{version}: {len(requests)} requests fit")
