"""Stands where every route renders a chat, and where every prompt enters the engine."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm import envs

from vllm_worker.codes import Code
from vllm_worker.engine.call import Call, current_call
from vllm_worker.engine.front.refusals import refuse, refusing
from vllm_worker.engine.front.tokenizer_limits import own_lane
from vllm_worker.engine.prompts.form import Message
from vllm_worker.engine.prompts.template import NotYetKnown, Template
from vllm_worker.engine.prompts.templates import Templates
from vllm_worker.engine.prompts.tokenizer_checks import token_without_embedding
from vllm_worker.errors import WorkerError

T = TypeVar("T")


@dataclass(frozen=True)
class _Asked:
    """What vLLM's renderer is not told of a request."""

    adapter: Any = None
    needs_tools: bool = True


_asked: ContextVar[_Asked | None] = ContextVar("asked", default=None)


class Chats:
    def __init__(self, llm: Any, state: Any) -> None:
        self._renderer, self._model = llm.renderer, llm.model_config
        self._online, self._models = state.online_renderer, state.openai_serving_models
        self._templates = Templates(llm, self._online, self._models)
        self._turn_ends: weakref.WeakKeyDictionary[Call, str] = weakref.WeakKeyDictionary()
        # A slow template of one adapter then holds up no job that uses the model's.
        self._adapters_lane = ThreadPoolExecutor(1, "adapter-templates")
        self._vllms_preprocess = self._online.preprocess_chat
        self._online.preprocess_chat = self._preprocess_chat
        self._vllms_render_async = self._renderer.render_chat_async
        self._renderer.render_chat_async = self._render_chat_async
        self._vllms_render = self._renderer.render_chat
        self._renderer.render_chat = self._render_chat
        self._vllms_add_request = llm.add_request
        llm.add_request = self._add_request

    async def _preprocess_chat(self, request: Any, *args: Any, **options: Any) -> Any:
        adapter = self._models.lora_requests.get(getattr(request, "model", None))
        with _set(_asked, _Asked(adapter, _needs_tools(request))):
            return await self._vllms_preprocess(request, *args, **options)

    async def _render_chat_async(
        self, conversations: Sequence[Any], chat_params: Any, *args: Any, **options: Any
    ) -> Any:
        asked, given = _asked.get() or _Asked(), list(map(_readable, conversations))
        with refusing(), self._lane_for(asked.adapter):
            template, chats = await self._known_or_tried(
                lambda may_try: self._fit(given, chat_params, asked, may_try)
            )
            if call := current_call.get():
                self._turn_ends[call] = template.form.turn_end
            params = template.applied_to(chat_params)
            return await self._vllms_render_async(chats, params, *args, **options)

    def _render_chat(
        self, conversations: Sequence[Any], chat_params: Any, *args: Any, **options: Any
    ) -> Any:
        """The pooling routes call this one, in a thread."""
        with refusing():
            given = list(map(_readable, conversations))
            template, chats = self._fit(given, chat_params, _Asked(), may_try=True)
        return self._vllms_render(chats, template.applied_to(chat_params), *args, **options)

    def _fit(
        self, chats: list[list[Message]], params: Any, asked: _Asked, may_try: bool
    ) -> tuple[Template, list[list[Message]]]:
        has_tools = bool(params.chat_template_kwargs.get("tools"))
        template = self._templates.find(
            asked.adapter, params.chat_template, has_tools=has_tools, may_try=may_try
        )
        return template, [
            template.fitted(chat, params, needs_tools=asked.needs_tools, may_try=may_try)
            for chat in chats
        ]

    async def _add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **options: Any
    ) -> Any:
        ids = (prompt.get("prompt_token_ids") or ()) if isinstance(prompt, dict) else ()
        if ids and not prompt.get("mm_placeholders") and "prompt_embeds" not in prompt:
            self._check_embedded(ids)
        if (call := current_call.get()) and hasattr(params, "stop_token_ids"):
            turn_end = self._turn_ends.get(call)
            if turn_end is None:
                turn_end = await self._turn_end_in(ids, options.get("lora_request"))
            if turn_end and not params.ignore_eos:
                params = self._stopping_at(turn_end, params)
        return await self._vllms_add_request(request_id, prompt, params, *args, **options)

    def _check_embedded(self, ids: Sequence[int]) -> None:
        """vLLM takes any id of the tokenizer's, and one with no embedding ends the engine."""
        tokenizer, size = self._renderer.tokenizer, self._model.get_vocab_size()
        if 0 < size <= tokenizer.max_token_id:
            highest = max(ids)
            if size <= highest <= tokenizer.max_token_id:
                [token] = tokenizer.convert_ids_to_tokens([highest])
                refuse(token_without_embedding(str(token), highest, size))

    async def _turn_end_in(self, ids: Sequence[int], adapter: Any) -> str:
        """A plain prompt that holds the mark is a chat which its caller has rendered."""
        if not ids:
            return ""
        given = self._online.chat_template
        try:
            with self._lane_for(adapter):
                template = await self._known_or_tried(
                    lambda may: self._templates.find(adapter, given, has_tools=False, may_try=may)
                )
        except WorkerError:  # which concerns chats alone
            return ""
        mark = template.form.turn_end
        return mark if mark and self._templates.vocabulary.marks.get(mark) in ids else ""

    def _stopping_at(self, mark: str, params: Any) -> Any:
        params, id = params.clone(), self._templates.vocabulary.marks.get(mark)
        if id is None:
            if params.detokenize:
                params.stop = [*params.stop, mark]
        elif id < self._model.get_vocab_size():
            params.update_from_generation_config({"eos_token_id": id})
        return params

    def _lane_for(self, adapter: Any) -> contextlib.AbstractContextManager[None]:
        is_apart = self._templates.may_be_an_adapters(adapter)
        return _set(own_lane, self._adapters_lane if is_apart else None)

    async def _known_or_tried(self, work: Callable[[bool], T]) -> T:
        """`work` is told whether it may try the template."""
        with contextlib.suppress(NotYetKnown):
            return work(False)
        loop, executor = asyncio.get_running_loop(), self._renderer._executor
        trial = loop.run_in_executor(executor, work, True)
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


def _needs_tools(request: Any) -> bool:
    """Not if none may be called, or if a grammar spells out the one call, as for a JSON schema."""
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
