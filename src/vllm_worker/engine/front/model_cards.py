"""OpenAI's two routes for models: the list, and the one for a single model, which vLLM lacks."""

from fastapi import FastAPI

from vllm_worker.codes import Code
from vllm_worker.engine.front.own_routes import add_route_in_front
from vllm_worker.engine.front.protocols import ModelList, ServedModels
from vllm_worker.engine.front.refusals import refuse
from vllm_worker.errors import WorkerError


def add_model_routes(app: FastAPI) -> None:
    models: ServedModels = app.state.openai_serving_models
    # Adapters from LORA_SOURCES are later hidden from the list, but can still be asked for by name.
    list_with_adapters = models.show_available_models

    async def list_models() -> dict[str, object]:
        return _without_folders(await models.show_available_models()).model_dump()

    async def retrieve_model(name: str) -> dict[str, object]:
        for card in _without_folders(await list_with_adapters()).data:
            if card.id == name:
                return card.model_dump()
        hint = "/v1/models lists the names."
        refuse(WorkerError(Code.UNKNOWN_MODEL, "This endpoint has no model of that name.", hint))

    add_route_in_front(app, "/v1/models", list_models)
    add_route_in_front(app, "/v1/models/{model}", retrieve_model)


def _without_folders(listing: ModelList) -> ModelList:
    """A card's `root` is the folder of its files, whose name gives away their bucket or repo."""
    for card in listing.data:
        card.root = card.id
    return listing
