"""The fields that each route of vLLM's app takes, read from the app. This loads vLLM."""

from argparse import Namespace
from types import SimpleNamespace

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaValue
from vllm.entrypoints.launchers.app import build_app

from vllm_worker.engine.routes import flatten_routes

_JSON_TYPES = {"string", "integer", "number", "boolean", "array", "object", "null"}


def request_fields(args: Namespace) -> dict[str, dict[str, list[str]]]:
    """Route -> field -> JSON types, for an app that has the routes of every kind of model."""
    tasks = ("generate", "transcription", "embed", "classify")
    embedder = SimpleNamespace(get_pooling_task=lambda tasks: "embed", enable_sleep_mode=False)
    fields = {}
    app = build_app(args, tasks, embedder)
    flatten_routes(app)
    for route in app.routes:
        for body in getattr(getattr(route, "dependant", None), "body_params", ()):
            found = _fields_of(TypeAdapter(body.field_info.annotation).json_schema())
            if found:
                fields[route.path] = found
    return fields


def _fields_of(schema: JsonSchemaValue) -> dict[str, list[str]]:
    """A route may take several forms of body, as /tokenize takes a prompt or a chat."""
    definitions = schema.get("$defs", {})
    types: dict[str, set[str]] = {}
    for form in _forms(schema, definitions):
        for name, shape in form.get("properties", {}).items():
            found = types.setdefault(name.removesuffix("[]"), set())  # a list, in a form upload
            for member in _forms(shape, definitions):
                found |= {member["type"]} if "type" in member else _JSON_TYPES
    return {name: sorted(found) for name, found in types.items()}


def _forms(shape: JsonSchemaValue, definitions: JsonSchemaValue) -> list[JsonSchemaValue]:
    if "$ref" in shape:
        return _forms(definitions[shape["$ref"].rpartition("/")[2]], definitions)
    members = shape.get("anyOf") or shape.get("oneOf")
    if members:
        return [form for member in members for form in _forms(member, definitions)]
    return [shape]
