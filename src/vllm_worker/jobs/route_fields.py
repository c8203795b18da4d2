"""Adapts a job's fields to those that its route takes.

Every native job passes through here, and so does every JSON body for an inference route.
"""

from collections.abc import Container

from vllm_worker.jobs.refusals import invalid
from vllm_worker.jobs.request import AUDIO, CHAT, Fields, JobContext, Json
from vllm_worker.jobs.shared_state import refuse_transfers, warn_of_ignored_keys
from vllm_worker.jobs.spellings import undo_camel_case, use_own_names
from vllm_worker.jobs.structured_output import CONSTRAINT_FIELDS, translate_structured_output
from vllm_worker.jobs.system_prompt import place_system_prompt
from vllm_worker.jobs.unknown_fields import generates, screen_unknown_fields
from vllm_worker.jobs.values import as_type, unquote


def fields_of(route: str, context: JobContext) -> Fields:
    """Returns the route's fields.

    They are unknown, and so empty, for a route of an optional package.
    """
    fields = context.facts.request_fields
    if route == f"{CHAT}/batch":  # this route also accepts all the fields of a chat
        return {**fields[CHAT], **fields.get(route, {})}
    if route in AUDIO and route in fields:  # engine/front turns these into a form's fields
        return dict.fromkeys((*fields[route], "stream_options"), frozenset())
    return fields.get(route, {})


def fit_to_route(
    fields: Json, route: str, context: JobContext, warnings: list[str], kept: Container[str] = ()
) -> None:
    """Changes `fields` so that each one either takes effect or gets a warning.

    Raises WorkerError for a field that cannot be ignored safely. The fields named in `kept` were in
    the route's own body, and are left for vLLM to judge where possible.
    """
    known = fields_of(route, context)
    has_unknown = not fields.keys() <= known.keys()
    if has_unknown:
        undo_camel_case(fields, {*known, *CONSTRAINT_FIELDS}, warnings)
    # vLLM's validators read inside lists and objects before checking their type, and crash on a
    # wrong one.
    for name in fields.keys() & known.keys():
        types = known[name]
        if fields[name] is not None and name in kept and types <= {"array", "object", "null"}:
            fields[name] = as_type(name, fields[name], types)
    translate_structured_output(fields, route)
    if has_unknown and generates(known):
        use_own_names(fields, known, warnings)
        _drop_defaults(fields)
    place_system_prompt(fields, known, context.limits)
    if known:
        screen_unknown_fields(fields, route, known, context, warnings, kept)
    for name, value in fields.items():
        if name in known and name not in kept and value is not None:
            fields[name] = as_type(name, value, known[name])
    if not context.allows_transfers:
        refuse_transfers(fields)
    warn_of_ignored_keys(fields, route, warnings)


def check_streamable(body: Json) -> None:
    """Refuses `prompt_logprobs: 0` in a stream, where vLLM would silently leave them out.

    vLLM itself refuses any higher count.
    """
    if unquote(body.get("stream")) is True and unquote(body.get("prompt_logprobs")) == 0:
        raise invalid('A stream has no place for "prompt_logprobs".', 'Leave out "stream".')


def _drop_defaults(fields: Json) -> None:
    """Drops, with no warning, the fields that ask for what happens anyway."""
    if unquote(fields.get("detokenize")) is True:
        del fields["detokenize"]
    if "best_of" in fields and unquote(fields["best_of"]) == unquote(fields.get("n", 1)):
        del fields["best_of"]
