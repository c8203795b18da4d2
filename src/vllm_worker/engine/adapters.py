"""Adds adapters to a running engine, and takes them away."""

import asyncio
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest

_POLL_SECONDS = 0.02


class EngineAdapters:
    def __init__(self, llm: Any, models: Any) -> None:
        self._llm, self._models = llm, models
        self._ours: set[str] = set()
        listing = models.show_available_models

        async def list_without_ours() -> Any:
            """One caller has no business learning the names of another's adapters."""
            found = await listing()
            found.data = [
                card for card in found.data if not (card.parent and card.id in self._ours)
            ]
            return found

        models.show_available_models = list_without_ours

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
