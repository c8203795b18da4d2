"""Turns every shape of job, and every direct HTTP call, into one kind of Request."""

from dataclasses import replace

from vllm_worker.codes import Code
from vllm_worker.jobs import size_limits
from vllm_worker.jobs.json_text import read_json
from vllm_worker.jobs.native import read_native
from vllm_worker.jobs.nested_fields import (
    ROUTE_FIELDS,
    TRACE_FIELDS,
    as_fields,
    flatten_body,
    flatten_job,
    overlay,
)
from vllm_worker.jobs.prompt_lists import check_prompt_list
from vllm_worker.jobs.refusals import refuse, unknown_field
from vllm_worker.jobs.request import AUDIO, CHAT, COMPLETIONS, RESPONSES, JobContext, Json, Request
from vllm_worker.jobs.route_fields import check_streamable, fields_of, fit_to_route
from vllm_worker.jobs.routes import INFERENCE_ROUTES, Target, find_target
from vllm_worker.jobs.values import as_object, as_type, unquote
from vllm_worker.system.wording import nearest

_MOST_COMPARED = 100


def as_job(job_input: object) -> Json:
    """Returns the job's fields as a copy that the caller may change."""
    job = as_fields("input", job_input)
    if job.keys() == {"input"} and isinstance(job["input"], dict):
        # The input was wrapped twice: once by the caller, and once by the SDK's client.
        job = as_fields("input", job["input"])
    for name in TRACE_FIELDS:
        job.pop(name, None)
    return job


def parse_job(job_input: object, context: JobContext, *, stream: bool | None = None) -> Request:
    """Raises WorkerError for a job that cannot run. `job_input` is not modified.

    `stream=False` asks for a whole reply, whatever the input says. `stream=True` makes a native job
    stream unless it says otherwise. A routed job keeps the default of its API.
    """
    values = size_limits.check_values(job_input)
    context.limits.check("max_job_values", values, "values")
    job = as_job(job_input)
    if job.get("openai_route") or job.get("openai_input"):
        request = _routed(job, "openai_route", "openai_input", context, stream)
    elif job.get("route"):
        request = _routed(job, "route", "body", context, stream)
    else:
        request = _native(job, context, stream)
    return replace(request, values=values)


def parse_http(method: str, path: str, query: str, body: bytes, context: JobContext) -> Request:
    """Applies the same limits and translations to a call that comes over HTTP."""
    context.limits.check("max_job_bytes", len(body), "bytes")
    target = find_target(f"{path}?{query}", method.upper(), bool(body), context)
    is_upload = target.route in AUDIO and not body.lstrip().startswith(b"{")
    if not body or is_upload or target.route not in INFERENCE_ROUTES:
        return replace(_request(target, None, context), body=body)
    fields = read_json(body, context)
    context.limits.check("max_job_values", size_limits.check_values(fields), "values")
    return _with_body(target, as_fields("body", fields), {}, context, stream=None)


def _native(job: Json, context: JobContext, stream: bool | None) -> Request:
    native = read_native(job, context)
    route, body = native.route, native.body
    if stream:
        body.setdefault("stream", True)
    elif stream is False:
        _unstream(body)
    check_streamable(body)
    target = find_target(route, "POST", True, context)
    body["model"] = body.get("model") or context.served_model
    hide_usage = False
    if body.get("stream") and context.native_stream_format == "tokens":
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    else:
        hide_usage = _ask_for_usage(body, route)
    request = _request(target, body, context, hide_usage=hide_usage)
    if native.chats:
        prompts, _ = size_limits.count_sequences(
            body | {"prompt": native.chats}, route, context.limits
        )
        context.limits.check("max_job_bytes", prompts * len(request.body), "bytes, as chats")
        chats = tuple(
            size_limits.encode_body(
                body | {"messages": [*body["messages"], {"role": "user", "content": text}]},
                context.limits,
            )
            for text in native.chats
        )
        request = replace(request, prompts=prompts, chats=chats)
    return replace(
        request, native=True, adds_text=native.was_plain, warnings=tuple(native.warnings)
    )


def _routed(
    job: Json, route_key: str, body_key: str, context: JobContext, stream: bool | None
) -> Request:
    address = as_type(route_key, job.get(route_key) or CHAT, {"string"})
    method = as_type("method", job.get("method") or "", {"string"}).strip().upper()
    body = as_fields(body_key, job.get(body_key))
    target = find_target(address, method or None, bool(body), context)
    beside = {name: value for name, value in job.items() if name not in ROUTE_FIELDS}
    if not body:
        _refuse_misspelt_body(beside, target, context)
    if target.method == "GET":
        return _request(target, None, context)
    return _with_body(target, body, beside, context, stream)


def _refuse_misspelt_body(beside: Json, target: Target, context: JobContext) -> None:
    known = fields_of(target.route, context)
    for name in list(beside)[:_MOST_COMPARED]:
        if name not in known and nearest(name, ROUTE_FIELDS, cutoff=0.8):
            raise unknown_field(name, ROUTE_FIELDS)


def _with_body(
    target: Target, body: Json, beside: Json, context: JobContext, stream: bool | None
) -> Request:
    """Builds a routed request. Fields `beside` the body are added to it, but the body's own win."""
    route = target.route
    warnings: list[str] = []
    if route in INFERENCE_ROUTES:
        body = _prepared(body, beside, route, context, warnings)
    else:  # a route from ALLOWED_ROUTES, which may have its own "sampling_params"
        body = overlay(beside, body, "in the body", warnings)
    if stream is False:
        _unstream(body)
    check_streamable(body)
    request = _request(target, body, context, hide_usage=_ask_for_usage(body, route))
    return replace(request, warnings=tuple(warnings))


def _unstream(body: Json) -> None:
    body.pop("stream", None)
    body.pop("stream_options", None)


def _prepared(
    body: Json, beside: Json, route: str, context: JobContext, warnings: list[str]
) -> Json:
    own = flatten_body(body, warnings)
    body = overlay(flatten_job(beside, warnings), own, "in the body", warnings)
    fit_to_route(body, route, context, warnings, kept=own)
    if route == COMPLETIONS and isinstance(body.get("prompt"), list):
        check_prompt_list(body["prompt"])
    if route == RESPONSES and unquote(body.get("background")) is True:
        _check_background(context)
    body["model"] = body.get("model") or context.served_model
    return body


def _check_background(context: JobContext) -> None:
    if not context.allows_background:
        raise refuse(
            Code.UNSUPPORTED_FIELD,
            '"background" would outlast its job, and a worker with no job is paused or stopped.',
            "Leave it out: a job sent to /run is in the background already.",
        )


def _ask_for_usage(body: Json, route: str) -> bool:
    """Makes a stream report its token counts, for the log.

    Returns True if the caller did not ask for them, so that they must be hidden from the caller.
    """
    streams = route in (CHAT, COMPLETIONS) and unquote(body.get("stream")) is True
    if not streams:
        return False
    options = as_object("stream_options", body.get("stream_options"))
    if options and options.get("include_usage") is not False:
        return False
    body["stream_options"] = {"include_usage": True}
    return True


def _request(
    target: Target, body: Json | None, context: JobContext, *, hide_usage: bool = False
) -> Request:
    fields = body or {}
    prompts, choices_per_prompt = size_limits.count_sequences(fields, target.route, context.limits)
    messages = size_limits.count_messages(fields, context.limits)
    model = fields.get("model")
    return Request(
        method=target.method,
        path=target.path,
        query=target.query,
        route=target.route,
        body=b"" if body is None else size_limits.encode_body(body, context.limits),
        model=model if isinstance(model, str) else target.model,
        user=_user_in(fields),
        has_tools=bool(fields.get("tools")),
        prompts=prompts,
        choices_per_prompt=choices_per_prompt,
        messages=messages,
        hide_usage=hide_usage,
    )


def _user_in(body: Json) -> str | None:
    """OpenAI's APIs have two names for the end user, and Anthropic's has a third."""
    metadata = body.get("metadata")
    in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = (body.get("user"), body.get("safety_identifier"), in_metadata)
    return next((str(name) for name in names if name and isinstance(name, str | int)), None)
