"""Makes the validation of a request stop at a list's first fault.

Pydantic otherwise reports every item, against every type that it could be: 5,000 bad messages
make up to 1.5 million errors.
"""

import functools
from typing import Any

from pydantic_core import SchemaValidator

_NO_SCHEMAS = ("metadata", "default", "serialization")


def stop_at_first_faults(app: Any) -> None:
    for route in app.routes:
        for field in getattr(getattr(route, "dependant", None), "body_params", ()):
            adapter = field._type_adapter
            adapter.validator = _BuiltOnFirstUse(adapter.core_schema)


class _BuiltOnFirstUse:
    def __init__(self, schema: Any) -> None:
        self._schema = schema

    @functools.cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(_failing_fast(self._schema), _use_prebuilt=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._validator, name)


def _failing_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    is_schema = isinstance(schema.get("type"), str)  # and not a table of fields
    copy = {
        key: value if is_schema and key in _NO_SCHEMAS else _failing_fast(value)
        for key, value in schema.items()
    }
    return copy | {"fail_fast": True} if copy.get("type") in ("list", "dict") else copy
