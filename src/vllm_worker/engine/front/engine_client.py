"""The subclass of vLLM's engine that the worker builds, so that every prompt passes its guards."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from vllm.engine.async_llm_engine import AsyncLLMEngine

from vllm_worker.engine.call import current_call
from vllm_worker.engine.front.protocols import EnginePrompt, Outputs, SamplingParams, VllmConfig
from vllm_worker.engine.front.renderer import GuardedRenderer, register_renderers
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.versions import unsupported, vllm_version

if TYPE_CHECKING:  # these are imported later, while the engine loads its weights
    from vllm_worker.engine.front.generation import Generation
    from vllm_worker.engine.front.request_ids import SentRequests


class GuardedEngine(AsyncLLMEngine):  # type: ignore[misc]
    # `fit_front` sets these before the first call.
    generation: "Generation"
    sent_requests: "SentRequests"

    @classmethod
    def from_vllm_config(cls, config: VllmConfig, **options: object) -> Self:
        replace("engine_client")
        register_renderers()
        engine: Self = super().from_vllm_config(config, **options)
        if not isinstance(engine.renderer, GuardedRenderer):
            engine.shutdown()
            raise unsupported(vllm_version(), "it does not take its renderer from the registry.")
        return engine

    def generate(
        self,
        prompt: EnginePrompt,
        sampling_params: SamplingParams,
        request_id: str,
        **options: object,
    ) -> Outputs:
        return self._guarded(super().generate, prompt, sampling_params, request_id, options)

    def encode(
        self,
        prompt: EnginePrompt,
        pooling_params: SamplingParams,
        request_id: str,
        **options: object,
    ) -> Outputs:
        return self._guarded(super().encode, prompt, pooling_params, request_id, options)

    async def abort(self, request_id: str | Iterable[str], internal: bool = False) -> None:
        own_ids = None if internal else self.sent_requests.own_ids(request_id)
        if own_ids is None:
            await super().abort(request_id, internal=internal)
        else:
            await super().abort(own_ids, internal=True)

    def _guarded(
        self,
        method: Callable[..., Outputs],
        prompt: EnginePrompt,
        params: SamplingParams,
        request_id: str,
        options: dict[str, object],
    ) -> Outputs:
        call = current_call.get()
        if call is None:
            return method(prompt, params, request_id, **options)
        return self.generation.run(call, method, prompt, params, request_id, options)
