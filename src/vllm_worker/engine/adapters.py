"""Adds adapters to a running engine, and takes them away."""

import asyncio
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest

_POLL_SECONDS = 0.02


class EngineAdapters:
    """An adapter's name is all that it takes to use it, so ours are in no list that callers see."""

    def __init__(self, llm: Any, state: Any) -> None:
        self._llm, self._models = llm, state.openai_serving_models
        self._ours: set[str] = set()
        self._hide_from_listing()
        if llm.vllm_config.lora_config:
            self._hide_from_metrics()
            self._keep_versions_apart()
            for handler in state._state.values():
                if hasattr(type(handler), "_get_message_types"):
                    self._apply_only_by_name(handler)

    def is_the_owners(self, name: str) -> bool:
        return name in self._models.lora_requests and name not in self._ours

    async def load(self, name: str, path: Path) -> None:
        """Raises ValueError if the engine refuses it. `name` may be the base model's own."""
        request = LoRARequest(name, self._models.lora_id_counter.inc(1), str(path))
        try:
            await self._llm.add_lora(request)
        except Exception as error:
            raise ValueError(str(error)) from None
        self._models.lora_requests[name] = request
        self._ours.add(name)

    async def unload(self, name: str) -> None:
        self._ours.discard(name)
        if request := self._models.lora_requests.pop(name, None):
            # A request whose caller has hung up may still be on its way out of the engine.
            states = self._llm.output_processor.request_states
            while not self._llm.errored and any(s.lora_name == name for s in states.values()):
                await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._llm.remove_lora(request.lora_int_id)
            except Exception as error:
                raise ValueError(str(error)) from None

    def _hide_from_listing(self) -> None:
        listing = self._models.show_available_models

        async def list_without_ours() -> Any:
            found = await listing()
            found.data = [
                card for card in found.data if not (card.parent and card.id in self._ours)
            ]
            return found

        self._models.show_available_models = list_without_ours

    def _hide_from_metrics(self) -> None:
        update = self._llm.output_processor.update_scheduler_stats

        def update_without_ours(stats: Any) -> None:
            update(stats)
            if stats is not None:
                for counts in (stats.running_lora_adapters, stats.waiting_lora_adapters):
                    for name in [name for name in counts if not self.is_the_owners(name)]:
                        del counts[name]

        self._llm.output_processor.update_scheduler_stats = update_without_ours

    def _keep_versions_apart(self) -> None:
        """vLLM caches what an adapted tower made of a picture by name, and names get reused."""
        identify = self._llm.input_processor._get_mm_identifier

        def identify_by_version(media_hash: str, adapter: Any) -> str:
            key: str = identify(media_hash, adapter)
            return key if key == media_hash else f"{adapter.lora_int_id}:{key}"

        self._llm.input_processor._get_mm_identifier = identify_by_version

    def _apply_only_by_name(self, handler: Any) -> None:
        """vLLM applies an adapter called "text" or "image" to every chat with such a part."""
        types_in = handler._get_message_types
        handler._get_message_types = lambda request: types_in(request) - self._ours
