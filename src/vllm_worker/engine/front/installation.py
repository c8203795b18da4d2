"""Installs each part of the front around vLLM's app."""

import contextlib
from collections.abc import Callable, Collection

from fastapi import FastAPI
from vllm import envs

from vllm_worker.engine.call import App, Message, Receive, Send, current_call
from vllm_worker.engine.front.audio import taking_audio_as_json
from vllm_worker.engine.front.cache_hits import filter_metrics
from vllm_worker.engine.front.engine_client import GuardedEngine
from vllm_worker.engine.front.error_messages import check_error_messages
from vllm_worker.engine.front.generation import Generation
from vllm_worker.engine.front.media import MediaBudget
from vllm_worker.engine.front.media_connector import register_connector
from vllm_worker.engine.front.model_cards import add_model_routes
from vllm_worker.engine.front.refusals import handle_our_error
from vllm_worker.engine.front.request_ids import SentRequests
from vllm_worker.engine.front.request_limits import raise_request_limits
from vllm_worker.engine.front.responses import keep_responses
from vllm_worker.engine.front.tokenizer_limits import TokenizerLimits
from vllm_worker.engine.front.tokenizer_threads import give_heavy_jobs_a_thread
from vllm_worker.engine.front.validation import stop_at_first_faults
from vllm_worker.engine.parsers.answer_guard import guarded
from vllm_worker.engine.patches.missing_names import require
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.engine.prompts.chats import Chats
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits


def guarding_parsers() -> contextlib.AbstractContextManager[object]:
    """Build the app's handlers in this block. Their parsers then keep an answer in `content`."""

    def guard(get_parser: Callable[..., type | None]) -> Callable[..., type | None]:
        def get_guarded_parser(*args: object, **options: object) -> type | None:
            parser = get_parser(*args, **options)
            return parser and guarded(parser)

        return get_guarded_parser

    return replace("answer_guard", {"ParserManager.get_parser": guard})


def fit_front(app: FastAPI, llm: GuardedEngine, tasks: Collection[str], limits: JobLimits) -> App:
    """Returns the ASGI app to call in place of vLLM's."""
    model, renderer = llm.model_config, llm.renderer
    hides_cache_hits = not app.state.args.enable_prompt_tokens_details

    # Routes and their errors
    add_model_routes(app)
    if hides_cache_hits:
        filter_metrics(app)
    if "generate" in tasks:
        keep_responses(app.state, owner_decided=envs.is_set("VLLM_ENABLE_RESPONSES_API_STORE"))
    app.add_exception_handler(WorkerError, handle_our_error)
    check_error_messages()
    stop_at_first_faults(app)
    raise_request_limits(limits.max_job_sequences)

    # From a request to its tokens and tensors
    media = MediaBudget(limits)
    register_connector(media)
    give_heavy_jobs_a_thread(renderer)
    renderer.tokenizer_limits = TokenizerLimits(renderer, limits)
    if renderer.tokenizer is not None:
        renderer.chats = Chats(llm, app.state.online_renderer, app.state.openai_serving_models)

    # Into the engine
    llm.sent_requests = SentRequests(llm.input_processor)
    llm.generation = Generation(
        llm, limits, media, renderer.chats, hides_cache_hits=hides_cache_hits
    )

    front = _requiring_features(app)
    if model.is_multimodal_model:
        front = media.in_turns(front, is_pooling=model.runner_type == "pooling")
    if "transcription" in tasks:
        front = taking_audio_as_json(front, model)
    return front


def _requiring_features(app: App) -> App:
    """Refuses a call that needs a patch which could not be applied to this vLLM."""

    async def wrapped(scope: Message, receive: Receive, send: Send) -> None:
        call = current_call.get()
        if call and call.request.has_tools:
            require(Feature.TOOL_CALLS)
        if scope["path"].startswith("/v1/responses"):
            require(Feature.RESPONSES)
        await app(scope, receive, send)

    return wrapped
