"""Fits each of the front's parts to vLLM's app."""

from typing import Any

from vllm import envs

from vllm_worker.engine.call import App
from vllm_worker.engine.front.audio import taking_audio_as_json
from vllm_worker.engine.front.generating import watch_generation
from vllm_worker.engine.front.model_cards import add_model_route
from vllm_worker.engine.front.responses import keep_responses
from vllm_worker.engine.front.tokenizing import tokenize_in_turn


def fit_front(app: Any, llm: Any) -> App:
    """Returns what to call in the app's place."""
    add_model_route(app)
    watch_generation(llm)
    tokenize_in_turn(llm.renderer)
    if responses := getattr(app.state, "openai_serving_responses", None):
        keep_responses(responses, owner_decided=envs.is_set("VLLM_ENABLE_RESPONSES_API_STORE"))
    if getattr(app.state, "openai_serving_transcription", None):
        return taking_audio_as_json(app, llm.model_config)
    return app  # type: ignore[no-any-return]
