"""Every job shape, and a plain HTTP call, to one Request."""

import logging
from dataclasses import replace

from vllm_worker.codes import Code
from vllm_worker.jobs import limits
from vllm_worker.jobs.json_text import read_json
from vllm_worker.jobs.native import OLD_FIELDS, SHAPE_FIELDS, read_native
from vllm_worker.jobs.prompt_lists import check_prompt_list
from vllm_worker.jobs.refusals import nearest, refuse, unknown_field
from vllm_worker.jobs.request import AUDIO, CHAT, COMPLETIONS, RESPONSES, JobContext, Json, Request
from vllm_worker.jobs.routes import INFERENCE_ROUTES, Target, find_target
from vllm_worker.jobs.structured import translate_structured_output
from vllm_worker.jobs.values import as_object, as_type, put, unquote

logger = logging.getLogger(__name__)

_MOST_COMPARED = 100


def as_job(job_input: object) -> Json:
    job = as_object("input", job_input)
    if job.keys() == {"input"} and isinstance(job["input"], dict):
        return job["input"]  # the SDK's clients wrap their argument, and so did the caller
    return job


def parse_job(job_input: object, context: JobContext, *, stream: bool | None = None) -> Request:
    """Raises WorkerError for a job that cannot run. `job_input` is left as it was.

    `stream=False` asks for a whole reply whatever the input says. True makes a stream the
    default of a native job; a route's body is an API's own, and keeps that API's default.
    """
    context.limits.check("max_job_values", limits.check_values(job_input), "values")
    job = as_job(job_input)
    if job.get("openai_route") or job.get("openai_input"):
        return _routed(job, "openai_route", "openai_input", context, stream)
    if job.get("route"):
        return _routed(job, "route", "body", context, stream)
    return _native(job, context, stream)


def parse_http(method: str, path: str, query: str, body: bytes, context: JobContext) -> Request:
    """The same limits and translations for a call that comes over HTTP."""
    context.limits.check("max_job_bytes", len(body), "bytes")
    target = find_target(f"{path}?{query}", method.upper(), bool(body), context)
    is_upload = target.route in AUDIO and not body.lstrip().startswith(b"{")
    if not body or is_upload or target.route not in INFERENCE_ROUTES:
        return replace(_request(target, None, context), body=body)
    fields = read_json(body, context)
    context.limits.check("max_job_values", limits.check_values(fields), "values")
    fields = _prepared(as_object("body", fields), target, context)
    return _request(target, fields, context, hide_usage=_ask_for_usage(fields, target.route))


def _native(job: Json, context: JobContext, stream: bool | None) -> Request:
    native = read_native(job, context)
    route, body = native.route, native.body
    if stream:
        body.setdefault("stream", True)
    elif stream is False:
        _unstream(body)
    target = find_target(route, "POST", True, context)
    body["model"] = body.get("model") or context.served_model
    hide_usage = False
    if body.get("stream") and context.native_stream_format == "tokens":
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    else:
        hide_usage = _ask_for_usage(body, route)
    request = _request(target, body, context, hide_usage=hide_usage)
    if native.chats:
        prompts, _ = limits.count_sequences(body | {"prompt": native.chats}, route, context.limits)
        context.limits.check("max_job_bytes", prompts * len(request.body), "bytes, as chats")
        chats = tuple(
            limits.encode_body(
                body | {"messages": [{"role": "user", "content": text}]}, context.limits
            )
            for text in native.chats
        )
        request = replace(request, prompts=prompts, chats=chats)
    return replace(request, native=True, warnings=tuple(native.warnings))


def _routed(
    job: Json, route_key: str, body_key: str, context: JobContext, stream: bool | None
) -> Request:
    address = as_type(route_key, job.get(route_key) or CHAT, {"string"})
    method = as_type("method", job.get("method") or "", {"string"}).strip().upper()
    body = as_object(body_key, job.get(body_key))
    target = find_target(address, method or None, bool(body), context)
    _adopt_misplaced(job, body, target, context)
    if target.method == "GET":
        return _request(target, None, context)
    body = _prepared(body, target, context)
    if stream is False:
        _unstream(body)
    return _request(target, body, context, hide_usage=_ask_for_usage(body, target.route))


def _unstream(body: Json) -> None:
    body.pop("stream", None)
    body.pop("stream_options", None)


def _adopt_misplaced(job: Json, body: Json, target: Target, context: JobContext) -> None:
    """Move into the body what was put beside it."""
    known = context.facts.request_fields.get(target.route, {})
    beside = as_object("sampling_params", job.get("sampling_params")) | job
    strangers = 0
    for name, value in beside.items():
        if value is None or name in (*OLD_FIELDS, "sampling_params"):
            continue
        if name in known or name.startswith("guided_"):
            if body.get(name) is None:  # the first shape that matches wins
                body[name] = value
        elif name not in SHAPE_FIELDS:
            if strangers < _MOST_COMPARED and nearest(name, SHAPE_FIELDS, cutoff=0.8):
                raise unknown_field(name, SHAPE_FIELDS)
            strangers += 1
    if strangers:
        # Not refused: the platform's gateway writes these jobs, and may add fields of its own.
        logger.warning("Ignored %d unknown field(s) beside a job's route and body.", strangers)


def _prepared(body: Json, target: Target, context: JobContext) -> Json:
    if target.route in INFERENCE_ROUTES:
        # OpenAI's clients unpack extra_body themselves; JSON written by hand keeps the wrapper.
        for name, value in as_object("extra_body", body.pop("extra_body", None)).items():
            put(body, name, value)
        # vLLM looks into lists and objects before it checks their type, and trips.
        for name, types in context.facts.request_fields.get(target.route, {}).items():
            if body.get(name) is not None and types <= {"array", "object", "null"}:
                body[name] = as_type(name, body[name], types)
        translate_structured_output(body, target.route)
        if target.route == COMPLETIONS and isinstance(body.get("prompt"), list):
            check_prompt_list(body["prompt"])
        if target.route == RESPONSES and unquote(body.get("background")) is True:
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
    """Have a stream report its token counts, for the log. True if the caller had not asked."""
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
    prompts, choices_per_prompt = limits.count_sequences(body or {}, target.route, context.limits)
    limits.check_messages(body or {}, context.limits)
    return Request(
        method=target.method,
        path=target.path,
        query=target.query,
        route=target.route,
        body=b"" if body is None else limits.encode_body(body, context.limits),
        model=model if isinstance(model := (body or {}).get("model"), str) else target.model,
        has_tools=bool((body or {}).get("tools")),
        prompts=prompts,
        choices_per_prompt=choices_per_prompt,
        hide_usage=hide_usage,
    )
