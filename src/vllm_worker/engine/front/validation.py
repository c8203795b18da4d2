"""Makes the validation of a request stop at a list's first fault.

Pydantic otherwise reports every bad item, once for every type that the item could have. A list of
5,000 bad messages then makes up to 1.5 million errors.
"""

import functools
from typing import Protocol, cast

from fastapi import FastAPI
from pydantic import TypeAdapter
from pydantic_core import CoreSchema, SchemaValidator

from vllm_worker.engine.patches.replacing import replace

_NO_SCHEMAS = ("metadata", "default", "serialization")


class _BodyField(Protocol):
    _type_adapter: TypeAdapter[object]


def stop_at_first_faults(app: FastAPI) -> None:
    for route in app.routes:
        for field in getattr(getattr(route, "dependant", None), "body_params", ()):
            _replace_validator(field)


def _replace_validator(field: _BodyField) -> None:
    replace(
        "first_faults",
        {"ModelField._type_adapter.validator": lambda _: _Validator(field._type_adapter)},
        on={"ModelField": field},
    )


class _Validator:
    """Takes the place of one request body's validator. It is built when it is first used."""

    def __init__(self, adapter: TypeAdapter[object]) -> None:
        self._schema = adapter.core_schema

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(cast(CoreSchema, _failing_fast(self._schema)), _use_prebuilt=False)

    def __getattr__(self, name: str) -> object:
        return getattr(self._validator, name)


def _failing_fast(schema: object) -> object:
    if isinstance(schema, list | tuple) and type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    is_schema = isinstance(schema.get("type"), str)  # and not a table of fields
    copy = {
        key: value if is_schema and key in _NO_SCHEMAS else _failing_fast(value)
        for key, value in schema.items()
    }
    return copy | {"fail_fast": True} if copy.get("type") in ("list", "dict") else copy
