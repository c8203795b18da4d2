"""Fits each of the front's parts to vLLM's app."""

from typing import Any

from vllm import envs

from vllm_worker.engine.call import App
from vllm_worker.engine.front.answers import keep_answers
from vllm_worker.engine.front.audio import taking_audio_as_json
from vllm_worker.engine.front.cache_hits import hide_cache_hits
from vllm_worker.engine.front.disclosure import hide_model_folders, own_up_to_bugs
from vllm_worker.engine.front.generation import Generation
from vllm_worker.engine.front.media import MediaBudget
from vllm_worker.engine.front.media_names import ignore_media_names
from vllm_worker.engine.front.model_cards import add_model_route
from vllm_worker.engine.front.refusals import handle_our_error
from vllm_worker.engine.front.request_ids import confine_aborts
from vllm_worker.engine.front.responses import keep_responses
from vllm_worker.engine.front.tokenizer_limits import bound_tokenizing, give_heavy_jobs_a_thread
from vllm_worker.engine.front.validation import stop_at_first_faults
from vllm_worker.engine.prompts.chats import Chats
from vllm_worker.errors import WorkerError
from vllm_worker.limits import JobLimits


def fit_front(app: Any, llm: Any, limits: JobLimits) -> App:
    """Returns what to call in the app's place."""
    model = llm.model_config
    hide_model_folders(app)
    own_up_to_bugs()
    add_model_route(app)
    app.add_exception_handler(WorkerError, handle_our_error)
    stop_at_first_faults(app)
    keep_answers(app)
    # Not in the environment, which vLLM hashes: a change of this limit would compile again.
    if not envs.is_set("VLLM_MAX_COMPLETION_PROMPTS"):
        envs.VLLM_MAX_COMPLETION_PROMPTS = limits.max_job_sequences
    bound_tokenizing(llm.renderer, limits)
    # Such a model's pictures are processed on that thread too, with a cache that allows only one.
    is_one_lane = model.is_multimodal_model and model.runner_type == "pooling"
    give_heavy_jobs_a_thread(llm.renderer, is_one_lane=is_one_lane)
    if llm.renderer.tokenizer is not None:
        Chats(llm, app.state)
    confine_aborts(llm)
    if model.is_multimodal_model:
        ignore_media_names(llm.renderer)
    if not app.state.args.enable_prompt_tokens_details:
        hide_cache_hits(app, llm)
    media = MediaBudget(limits) if model.is_multimodal_model else None
    Generation(llm, limits, media)
    if responses := getattr(app.state, "openai_serving_responses", None):
        keep_responses(responses, owner_decided=envs.is_set("VLLM_ENABLE_RESPONSES_API_STORE"))
    front: App = media.in_turns(app, is_pooling=model.runner_type == "pooling") if media else app
    if getattr(app.state, "openai_serving_transcription", None):
        return taking_audio_as_json(front, model)
    return front
