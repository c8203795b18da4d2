"""The subclass of vLLM's renderer that the worker registers. It checks chats and prompts.

vLLM has a renderer for each tokenizer mode, and finds its class through a registry. The worker
registers a subclass for every mode, which is built only when vLLM asks for it.
"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm.renderers import registry
from vllm.renderers.base import BaseRenderer
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_worker.engine.front.media_names import check_media_of
from vllm_worker.engine.front.protocols import ChatMessage, ChatParams, Prompt, TokenizeParams
from vllm_worker.engine.front.refusals import refusing
from vllm_worker.engine.patches.replacing import replace

if TYPE_CHECKING:  # these are imported later, while the engine loads its weights
    from vllm_worker.engine.front.tokenizer_limits import TokenizerLimits
    from vllm_worker.engine.prompts.chats import Chats

# For each class name that was registered, the full name of the class of vLLM's that it extends.
_BASES: dict[str, str] = {}


class GuardedRenderer(BaseRenderer):  # type: ignore[misc]
    # `fit_front` sets these. Until then, only vLLM's own warm-up uses the renderer.
    chats: "Chats | None" = None
    tokenizer_limits: "TokenizerLimits | None" = None

    def render_chat(
        self,
        conversations: Sequence[list[ChatMessage]],
        chat_params: ChatParams,
        *args: object,
        **options: object,
    ) -> object:
        """The pooling routes call this one, in a thread."""
        if self.chats:
            conversations, chat_params = self.chats.prepare_in_thread(conversations, chat_params)
        return super().render_chat(conversations, chat_params, *args, **options)

    async def render_chat_async(
        self,
        conversations: Sequence[list[ChatMessage]],
        chat_params: ChatParams,
        *args: object,
        **options: object,
    ) -> object:
        if not self.chats:
            return await super().render_chat_async(conversations, chat_params, *args, **options)
        async with self.chats.prepared(conversations, chat_params) as (chats, params):
            return await super().render_chat_async(chats, params, *args, **options)

    def tokenize_prompt(self, prompt: Prompt, params: TokenizeParams) -> object:
        if self.tokenizer_limits:
            prompt = self.tokenizer_limits.bound(prompt, params)
        return super().tokenize_prompt(prompt, params)

    async def tokenize_prompt_async(self, prompt: Prompt, params: TokenizeParams) -> object:
        if self.tokenizer_limits:
            prompt = await self.tokenizer_limits.bound_async(prompt, params)
        return await super().tokenize_prompt_async(prompt, params)

    async def tokenize_prompts_async(
        self, prompts: Sequence[Prompt], params: TokenizeParams
    ) -> object:
        if self.tokenizer_limits:
            return await self.tokenizer_limits.tokenize_in_batches(prompts, params)
        return await super().tokenize_prompts_async(prompts, params)

    def process_for_engine(self, prompt: Prompt, *args: object, **options: object) -> object:
        check_media_of(prompt)
        return super().process_for_engine(prompt, *args, **options)

    async def process_for_engine_async(
        self, prompt: Prompt, *args: object, **options: object
    ) -> object:
        with refusing():
            check_media_of(prompt)
        return await super().process_for_engine_async(prompt, *args, **options)


def register_renderers() -> None:
    """Call this before the engine is built, and after other plugins have registered theirs."""
    replace("renderer")
    # vLLM warns of each entry that is registered a second time.
    log = logging.getLogger(registry.__name__)
    level = log.level
    log.setLevel(logging.ERROR)
    for mode, (module, class_name) in list(registry.RENDERER_REGISTRY.renderers.items()):
        if module != __name__:
            _BASES[f"Guarded_{mode}"] = f"{module}.{class_name}"
            registry.RENDERER_REGISTRY.register(mode, __name__, f"Guarded_{mode}")
    log.setLevel(level)


def __getattr__(name: str) -> type:
    """Builds a registered class. To build them all would import every renderer's packages."""
    if name not in _BASES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = resolve_obj_by_qualname(_BASES[name])
    # vLLM tells renderers apart by these two names.
    return type(base.__name__, (GuardedRenderer, base), {"__module__": base.__module__})
