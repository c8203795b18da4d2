"""Makes a job's fields those of its route. Every job shape, and every HTTP call, comes by here."""

from collections.abc import Container

from vllm_worker.jobs.keys import refuse_transfers, warn_of_ignored_keys
from vllm_worker.jobs.refusals import invalid
from vllm_worker.jobs.request import AUDIO, CHAT, Fields, JobContext, Json
from vllm_worker.jobs.spellings import undo_camel_case, use_own_names
from vllm_worker.jobs.structured import CONSTRAINT_FIELDS, translate_structured_output
from vllm_worker.jobs.system_prompt import place_system_prompt
from vllm_worker.jobs.unknown_fields import generates, screen_strangers
from vllm_worker.jobs.values import as_type, unquote


def fields_of(route: str, context: JobContext) -> Fields:
    """Empty for a route that vLLM has only when a further package is installed."""
    fields = context.facts.request_fields
    if route == f"{CHAT}/batch":  # it passes on to a chat what it does not know itself
        return {**fields[CHAT], **fields.get(route, {})}
    if route in AUDIO and route in fields:  # these become the fields of a form, in the front
        return dict.fromkeys((*fields[route], "stream_options"), frozenset())
    return fields.get(route, {})


def fit_to_route(
    fields: Json, route: str, context: JobContext, warnings: list[str], kept: Container[str] = ()
) -> None:
    """Afterwards each field takes effect or has a warning. Raises WorkerError otherwise."""
    known = fields_of(route, context)
    has_strangers = not fields.keys() <= known.keys()
    if has_strangers:
        undo_camel_case(fields, {*known, *CONSTRAINT_FIELDS}, warnings)
    # vLLM looks into lists and objects before it checks their type, and trips.
    for name in fields.keys() & known.keys():
        types = known[name]
        if fields[name] is not None and name in kept and types <= {"array", "object", "null"}:
            fields[name] = as_type(name, fields[name], types)
    translate_structured_output(fields, route)
    if has_strangers and generates(known):
        use_own_names(fields, known, warnings)
        _drop_the_needless(fields)
    place_system_prompt(fields, known, context.limits)
    if known:
        screen_strangers(fields, route, known, context, warnings, kept)
    for name, value in fields.items():
        if name in known and name not in kept and value is not None:
            fields[name] = as_type(name, value, known[name])
    if not context.allows_transfers:
        refuse_transfers(fields)
    warn_of_ignored_keys(fields, route, warnings)


def check_streamable(body: Json) -> None:
    """vLLM refuses a count above 0 itself. With 0 it streams, and leaves the scores out."""
    if unquote(body.get("stream")) is True and unquote(body.get("prompt_logprobs")) == 0:
        raise invalid('A stream has no place for "prompt_logprobs".', 'Leave out "stream".')


def _drop_the_needless(fields: Json) -> None:
    """These ask for what happens anyway, so they need no warning."""
    if unquote(fields.get("detokenize")) is True:
        del fields["detokenize"]
    if "best_of" in fields and unquote(fields["best_of"]) == unquote(fields.get("n", 1)):
        del fields["best_of"]
