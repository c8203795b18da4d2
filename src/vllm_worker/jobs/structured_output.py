"""Translates the ways to ask for structured output that vLLM would accept but not enforce."""

import functools
import logging

from vllm_worker.codes import Code
from vllm_worker.errors import WorkerError
from vllm_worker.jobs.refusals import invalid, refuse, unknown_field
from vllm_worker.jobs.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json
from vllm_worker.jobs.values import as_object, put, unquote

logger = logging.getLogger(__name__)

_OLD_NAMES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_json_object": "json_object",
    "guided_whitespace_pattern": "whitespace_pattern",
    "guided_decoding_backend": "backend",
    "structural_tag": "structural_tag",
}
# The names that llama.cpp, SGLang and text-generation-webui use. Front ends send them empty when
# unused.
_OTHER_NAMES = {
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "grammar_string": "grammar",
    "ebnf": "grammar",
}
CONSTRAINT_FIELDS = frozenset(
    {"response_format", "structured_outputs", "guided_decoding", *_OLD_NAMES, *_OTHER_NAMES}
) - {"guided_whitespace_pattern", "guided_decoding_backend"}
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_CHAT_LIKE = (CHAT, f"{CHAT}/batch", COMPLETIONS)
_OWN_SPELLING = {RESPONSES: '"text.format"', MESSAGES: '"output_config.format"'}


def translate_structured_output(body: Json, route: str) -> None:
    """Rewrites `body` so that vLLM enforces its constraint, or raises WorkerError."""
    options = _collect_options(body)
    response_format = body.get("response_format")
    has_format = isinstance(response_format, dict) and response_format.get("type") != "text"
    if options and route not in (*_CHAT_LIKE, RESPONSES):
        raise _not_enforced("structured_outputs", route)
    if has_format and route not in _CHAT_LIKE:
        if route in _OWN_SPELLING:
            raise _not_enforced("response_format", route)
        return

    given = [name for name in _CONSTRAINTS if options.get(name) not in (None, False)]
    if has_format:
        body["response_format"] = _with_schema_in_place(body["response_format"])
        # Clients often ask for JSON mode beside a schema; the schema implies it.
        if given == ["json"] and _adds_nothing(body["response_format"], options["json"]):
            del body["response_format"]
        else:
            given.append("response_format")
    if len(given) > 1:
        raise invalid(f"The output has several constraints: {', '.join(given)}.", "Keep one.")
    if given and unquote(body.get("use_beam_search")):
        raise invalid("Beam search does not enforce structured output.", "Drop one of the two.")
    if options:
        body["structured_outputs"] = options


def _collect_options(body: Json) -> Json:
    options = as_object("structured_outputs", body.pop("structured_outputs", None))
    for name, value in as_object("guided_decoding", body.pop("guided_decoding", None)).items():
        if value is not None:
            put(options, name, value)
    for old, new in _OLD_NAMES.items():
        value = body.pop(old, None)
        if value is not None:
            put(options, new, unquote(value) if new == "choice" else value)
    for other, new in _OTHER_NAMES.items():
        value = body.pop(other, None)
        if value not in (None, "", {}):
            put(options, new, _bare_schema(value) if new == "json" else value)
    for name in body:
        if name.startswith("guided_") or name == "structured_output":
            raise unknown_field(name, [*_OLD_NAMES, "structured_outputs"])
    if options.pop("backend", None):
        _warn_of_backend()
    return options


def _bare_schema(value: object) -> object:
    """Unwraps OpenAI's {"name": ..., "schema": ...}.

    Read as a schema, it would allow any output.
    """
    value = unquote(value)
    inner = value.get("schema") if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else value


def _adds_nothing(response_format: Json, schema: object) -> bool:
    if response_format.get("type") not in ("json_object", "json_schema"):
        return False
    return _bare_schema(response_format.get("json_schema")) in (None, schema)


def _with_schema_in_place(response_format: Json) -> Json:
    """Moves a `schema` that stands beside `type`, as other servers take it, to where vLLM looks."""
    if "schema" not in response_format or "json_schema" in response_format:
        return response_format
    named = {"name": "response", "schema": response_format["schema"]}
    return {"type": "json_schema", "json_schema": named}


def _not_enforced(name: str, route: str) -> WorkerError:
    own = _OWN_SPELLING.get(route)
    return refuse(
        Code.UNSUPPORTED_FIELD,
        f'{route} does not enforce "{name}" or its other spellings.',
        f"Use {own} on this route." if own else f"Use {CHAT} or {COMPLETIONS}.",
    )


@functools.cache
def _warn_of_backend() -> None:
    logger.warning(
        "A job chose a guided decoding backend. Its constraint is enforced by the engine's one "
        "backend, which STRUCTURED_OUTPUTS_CONFIG sets."
    )
