"""OpenAI's route for one model, which vLLM lacks."""

from typing import Any

from vllm_worker.codes import Code
from vllm_worker.engine.front.refusals import refuse
from vllm_worker.errors import WorkerError


def add_model_route(app: Any) -> None:
    models = app.state.openai_serving_models
    every_card = models.show_available_models  # before adapters from LORA_SOURCES are hidden

    async def retrieve_model(name: str) -> Any:
        for card in (await every_card()).data:
            if card.id == name:
                return card.model_dump()
        hint = "/v1/models lists the names."
        refuse(WorkerError(Code.UNKNOWN_MODEL, "This endpoint has no model of that name.", hint))

    app.add_api_route("/v1/models/{model}", retrieve_model, response_model=None)
