"""Adds adapters to a running engine, and takes them away."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from vllm.lora.request import LoRARequest

from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.engine.protocols import AdapterHost, ModelList, SchedulerStats, ServedModels

_POLL_SECONDS = 0.02

Listing = Callable[[], Awaitable[ModelList]]
StatsUpdate = Callable[[SchedulerStats | None], None]
MediaKey = Callable[[str, LoRARequest], str]
PartTypes = Callable[[object, object], set[str]]


class EngineAdapters:
    """Whoever knows an adapter's name can use it, so no list that callers see shows ours."""

    def __init__(self, llm: AdapterHost, models: ServedModels) -> None:
        self._llm, self._models = llm, models
        self._ours: set[str] = set()
        if not llm.vllm_config.lora_config:
            return
        replace(
            "private_adapters",
            {
                "OpenAIServingModels.show_available_models": self._hiding_from_listing,
                "OutputProcessor.update_scheduler_stats": self._hiding_from_metrics,
                "InputProcessor._get_mm_identifier": _keeping_versions_apart,
                "BaseServing._get_message_types": self._applying_only_by_name,
            },
            on={
                "OpenAIServingModels": models,
                "OutputProcessor": llm.output_processor,
                "InputProcessor": llm.input_processor,
            },
        )

    def is_the_owners(self, name: str) -> bool:
        return name in self._models.lora_requests and name not in self._ours

    async def load(self, name: str, path: Path) -> None:
        """Raises ValueError if the engine refuses it. `name` may be the base model's own."""
        missing_names.require(Feature.ADAPTERS)
        request = LoRARequest(name, self._models.lora_id_counter.inc(1), str(path))
        try:
            await self._llm.add_lora(request)
        except Exception as error:
            missing_names.read_reports()  # a rank checks its names when it reads its first adapter
            missing_names.require(Feature.ADAPTERS)
            raise ValueError(str(error)) from None
        self._models.lora_requests[name] = request
        self._ours.add(name)

    async def unload(self, name: str) -> None:
        self._ours.discard(name)
        request = self._models.lora_requests.pop(name, None)
        if request is None:
            return
        # A request whose caller has hung up may still be on its way out of the engine.
        states = self._llm.output_processor.request_states
        while not self._llm.errored and any(s.lora_name == name for s in states.values()):
            await asyncio.sleep(_POLL_SECONDS)
        try:
            await self._llm.remove_lora(request.lora_int_id)
        except Exception as error:
            raise ValueError(str(error)) from None

    def _hiding_from_listing(self, listing: Listing) -> Listing:
        async def list_without_ours() -> ModelList:
            found = await listing()
            found.data = [
                card for card in found.data if not (card.parent and card.id in self._ours)
            ]
            return found

        return list_without_ours

    def _hiding_from_metrics(self, update: StatsUpdate) -> StatsUpdate:
        def update_without_ours(stats: SchedulerStats | None) -> None:
            update(stats)
            if stats is not None:
                for counts in (stats.running_lora_adapters, stats.waiting_lora_adapters):
                    for name in [name for name in counts if not self.is_the_owners(name)]:
                        del counts[name]

        return update_without_ours

    def _applying_only_by_name(self, types_in: PartTypes) -> PartTypes:
        """vLLM applies an adapter called "text" or "image" to every chat with such a part."""
        return lambda handler, request: types_in(handler, request) - self._ours


def _keeping_versions_apart(identify: MediaKey) -> MediaKey:
    """vLLM caches a picture's encoding under the adapter's name, and a new version reuses that."""

    def identify_by_version(media_hash: str, adapter: LoRARequest) -> str:
        key = identify(media_hash, adapter)
        return key if key == media_hash else f"{adapter.lora_int_id}:{key}"

    return identify_by_version
