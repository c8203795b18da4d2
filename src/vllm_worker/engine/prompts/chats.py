"""Checks and repairs each chat before it is rendered, and each prompt before it is run."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from vllm import envs

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.protocols import (
    Adapter,
    ChatParams,
    Llm,
    OnlineRenderer,
    Prompt,
    SamplingParams,
    ServedModels,
)
from vllm_worker.engine.front.refusals import refuse, refusing
from vllm_worker.engine.front.tokenizer_threads import separate_pool
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.prompts.form import Message
from vllm_worker.engine.prompts.template import NotYetKnown, Template
from vllm_worker.engine.prompts.templates import Templates
from vllm_worker.engine.prompts.tokenizer_checks import token_without_embedding
from vllm_worker.errors import WorkerError

T = TypeVar("T")
_Preprocess = Callable[..., Awaitable[object]]
_Prepared = tuple[list[list[Message]], ChatParams]


@dataclass(frozen=True)
class _Asked:
    """What a request says that vLLM does not pass on to its renderer."""

    adapter: Adapter | None = None
    needs_tools: bool = True


_asked: ContextVar[_Asked | None] = ContextVar("asked", default=None)


class Chats:
    def __init__(self, llm: Llm, online: OnlineRenderer, models: ServedModels) -> None:
        self._renderer, self._model, self._models = llm.renderer, llm.model_config, models
        self._templates = Templates(llm, online, models)
        self._turn_ends: weakref.WeakKeyDictionary[Call, str] = weakref.WeakKeyDictionary()
        # With this thread, an adapter's slow template holds up no job that uses the model's.
        self._adapters_pool = ThreadPoolExecutor(1, "adapter-templates")
        replace(
            "chat_requests",
            {"OnlineRenderer.preprocess_chat": self._noting_the_request},
            on={"OnlineRenderer": online},
        )

    def _noting_the_request(self, preprocess: _Preprocess) -> _Preprocess:
        async def preprocess_chat(request: object, *args: object, **options: object) -> object:
            adapter = self._models.lora_requests.get(getattr(request, "model", None))
            with _set(_asked, _Asked(adapter, _needs_tools(request))):
                return await preprocess(request, *args, **options)

        return preprocess_chat

    @contextlib.asynccontextmanager
    async def prepared(
        self, conversations: Sequence[list[Message]], params: ChatParams
    ) -> AsyncIterator[_Prepared]:
        """Yields the chats and parameters to render. Render them inside the block."""
        asked, given = _asked.get() or _Asked(), list(map(_readable, conversations))
        with refusing(), self._pool_for(asked.adapter):
            template, chats = await self._known_or_tried(
                lambda may_try: self._fit(given, params, asked, may_try)
            )
            call = current_call.get()
            if call:
                self._turn_ends[call] = template.form.turn_end
            yield chats, template.applied_to(params)

    def prepare_in_thread(
        self, conversations: Sequence[list[Message]], params: ChatParams
    ) -> _Prepared:
        with refusing():
            given = list(map(_readable, conversations))
            template, chats = self._fit(given, params, _Asked(), may_try=True)
        return chats, template.applied_to(params)

    def _fit(
        self, chats: list[list[Message]], params: ChatParams, asked: _Asked, may_try: bool
    ) -> tuple[Template, list[list[Message]]]:
        has_tools = bool(params.chat_template_kwargs.get("tools"))
        template = self._templates.find(
            asked.adapter, params.chat_template, has_tools=has_tools, may_try=may_try
        )
        return template, [
            template.fitted(chat, params, needs_tools=asked.needs_tools, may_try=may_try)
            for chat in chats
        ]

    async def params_for(
        self, call: Call, prompt: Prompt, params: SamplingParams, adapter: Adapter | None
    ) -> SamplingParams:
        """Checks a prompt's tokens, and makes its reply stop where the template ends a turn."""
        ids = prompt.get("prompt_token_ids") or ()
        if ids and not prompt.get("mm_placeholders") and "prompt_embeds" not in prompt:
            self._check_embedded(ids)
        if not hasattr(params, "stop_token_ids"):  # a pooling request
            return params
        turn_end = self._turn_ends.get(call)
        if turn_end is None:
            turn_end = await self._turn_end_in(ids, adapter)
        return self._stopping_at(turn_end, params) if turn_end and not params.ignore_eos else params

    def _check_embedded(self, ids: Sequence[int]) -> None:
        """vLLM accepts every id of the tokenizer, but one with no embedding kills the engine."""
        tokenizer, size = self._renderer.tokenizer, self._model.get_vocab_size()
        if 0 < size <= tokenizer.max_token_id:
            highest = max(ids)
            if size <= highest <= tokenizer.max_token_id:
                [token] = tokenizer.convert_ids_to_tokens([highest])
                refuse(token_without_embedding(str(token), highest, size))

    async def _turn_end_in(self, ids: Sequence[int], adapter: Adapter | None) -> str:
        """A plain prompt that holds the end-of-turn token is a chat that its caller rendered."""
        if not ids:
            return ""
        given = self._templates.owners_template
        try:
            with self._pool_for(adapter):
                template = await self._known_or_tried(
                    lambda may: self._templates.find(adapter, given, has_tools=False, may_try=may)
                )
        except WorkerError:  # a fault in the template must fail only chats
            return ""
        mark = template.form.turn_end
        return mark if mark and self._templates.vocabulary.marks.get(mark) in ids else ""

    def _stopping_at(self, mark: str, params: SamplingParams) -> SamplingParams:
        params, id = params.clone(), self._templates.vocabulary.marks.get(mark)
        if id is None:
            if params.detokenize:
                params.stop = [*params.stop, mark]
        elif id < self._model.get_vocab_size():
            params.update_from_generation_config({"eos_token_id": id})
        return params

    def _pool_for(self, adapter: Adapter | None) -> contextlib.AbstractContextManager[None]:
        is_apart = self._templates.may_be_an_adapters(adapter)
        return _set(separate_pool, self._adapters_pool if is_apart else None)

    async def _known_or_tried(self, work: Callable[[bool], T]) -> T:
        """Runs `work(False)` here. If it needs a trial render, a thread runs `work(True)`."""
        with contextlib.suppress(NotYetKnown):
            return work(False)
        executor = self._renderer._executor
        trial = asyncio.wrap_future(executor.submit(work, True))
        try:
            return await asyncio.wait_for(trial, envs.VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT or None)
        except TimeoutError:
            executor.replace_inner()  # as vLLM does: the thread cannot be stopped
            message, hint = "The chat template took too long.", "Send a shorter chat, or mend it."
            raise WorkerError(Code.CHAT_TEMPLATE_UNUSABLE, message, hint) from None


@contextlib.contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _readable(chat: Sequence[Message]) -> list[Message]:
    """Pydantic leaves some lists as iterators, which can be read only once."""
    return [
        {key: list(value) if isinstance(value, Iterator) else value for key, value in m.items()}
        for m in chat
    ]


def _needs_tools(request: object) -> bool:
    """Whether the prompt must list the request's tools.

    It need not if no tool may be called, or if a grammar forces the one possible call.
    """
    choice, tools = getattr(request, "tool_choice", None), getattr(request, "tools", None) or ()
    if choice == "none":
        return False
    functions = [getattr(tool, "function", tool) for tool in tools]
    # Some templates take the list under a name of their own, such as `xml_tools`.
    variables = getattr(request, "chat_template_kwargs", None) or {}
    given = str([value for name, value in variables.items() if name != "tools"])
    if variables and all(str(getattr(f, "name", None)) in given for f in functions[:100]):
        return False
    if choice != "required":
        name = getattr(getattr(choice, "function", choice), "name", None)
        functions = [f for f in functions if name and getattr(f, "name", None) == name]
    return not (len(functions) == 1 and getattr(functions[0], "strict", None))
