"""One chat template in vLLM's renderer, and what has been learnt about it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from vllm.renderers.hf import HfRenderer, resolve_chat_template

from vllm_worker.engine.front.refusals import refusing
from vllm_worker.engine.prompts import messages
from vllm_worker.engine.prompts.adapter_template import RENDER, AdapterTemplate
from vllm_worker.engine.prompts.form import Form, Message, Vocabulary, learn_form

logger = logging.getLogger(__name__)

_MOST_SHAPES = 1000


class NotYetKnown(Exception):
    """The template has to be tried, which is no work for the event loop."""


class Template:
    def __init__(
        self,
        renderer: Any,
        usual: Any,
        vocabulary: Vocabulary | None,
        own: AdapterTemplate | None,
    ) -> None:
        """`usual` is vLLM's ChatParams, with the owner's variables and none of a job's.

        With no `vocabulary`, the form is left as it is.
        """
        self._renderer, self._usual, self._own = renderer, usual, own
        self._name = own.name if own else "The model's chat template"
        self._has_tools = bool(usual.chat_template_kwargs.get("tools"))
        self._text = self._source = ""
        if own:
            self._text, self._source = own.stand_in(self._has_tools), own.source(self._has_tools)
        elif isinstance(renderer, HfRenderer):
            tools = usual.chat_template_kwargs.get("tools")
            found = resolve_chat_template(
                renderer.tokenizer, usual.chat_template, tools, model_config=renderer.model_config
            )
            self._text = self._source = found or ""
        self._writes_any_role: bool | None = None
        self._moves_instructions: dict[int, bool] = {}  # by the chat's shape
        self.form = Form()
        if vocabulary and self._text:
            self.form = learn_form(self._sample, vocabulary)
        if self.form.opening:
            self._text = self.form.repaired(self._text)
            logger.warning("%s does not open the model's turn; the worker does.", self._name)
        if self.form.turn_end:
            logger.warning(
                "%s ends a turn with %s, which is no eos_token; replies end there too.",
                *(self._name, self.form.turn_end),
            )

    def applied_to(self, params: Any) -> Any:
        """A job's ChatParams, changed to render with this template."""
        if own := self._own:
            variables = params.chat_template_kwargs

            def render(**given: Any) -> str:
                with refusing():
                    return own.render(variables | given)

            return dataclasses.replace(
                params,
                chat_template=self._text,
                chat_template_content_format="openai" if own.takes_parts else "string",
                chat_template_kwargs=variables | {RENDER: render},
            )
        return (
            dataclasses.replace(params, chat_template=self._text) if self.form.opening else params
        )

    def fitted(
        self, chat: list[Message], params: Any, *, needs_tools: bool, may_try: bool
    ) -> list[Message]:
        """The chat as the template must get it. Raises if a part of it would be lost."""

        def writes_any_role() -> bool:
            if self._writes_any_role is None:
                if not may_try:
                    raise NotYetKnown
                self._writes_any_role = messages.writes_any_role(self._sample)
            return self._writes_any_role

        chat = messages.with_known_roles(chat, self._source, writes_any_role)
        # What writes its prompts in code may take the tools by another way.
        needs_tools = needs_tools and self._has_tools and bool(self._text)
        # A job's variables can change what is written, so what one job showed holds for no others.
        variables = {k: v for k, v in params.chat_template_kwargs.items() if k != "tools"}
        shape = hash((messages.shape_of(chat), needs_tools, repr(variables)))
        moves = self._moves_instructions.get(shape)
        if moves is None:
            if not may_try:
                raise NotYetKnown
            moves = self._try(chat, params, shape, needs_tools=needs_tools)
        return messages.with_instructions_first(chat) if moves else chat

    def _try(self, chat: list[Message], params: Any, shape: int, *, needs_tools: bool) -> bool:
        """Whether the chat's instructions have to be moved to its start."""
        if self._has_tools:
            tools = {"tools": self._usual.chat_template_kwargs["tools"]}
            params = _with_variables(params, tools)
        text = self._render(messages.numbered(chat), params)
        if not text:
            return False  # the template will say what it has against the chat itself
        role = messages.dropped_role(chat, text)
        moves = role in messages.INSTRUCTING
        if moves:
            moved = messages.with_instructions_first(chat)
            if again := self._render(messages.numbered(moved), params):
                role, text = messages.dropped_role(moved, again), again
        if role is not None:
            raise messages.dropped_message(role, self._name)
        if needs_tools and messages.TOOL_NAME not in text:
            raise messages.unlisted_tools(self._name)
        if len(self._moves_instructions) >= _MOST_SHAPES:
            self._moves_instructions.clear()
        self._moves_instructions[shape] = moves
        return moves

    def _sample(self, chat: list[Message], asks: bool) -> str:
        return self._render(chat, _with_variables(self._usual, {"add_generation_prompt": asks}))

    def _render(self, chat: list[Message], params: Any) -> str:
        try:
            _, prompt = self._renderer.render_messages(chat, self.applied_to(params))
        except Exception:  # a template may refuse in any way
            return ""
        if "prompt_token_ids" in prompt and not prompt.get("prompt"):
            return str(self._renderer.tokenizer.decode(prompt["prompt_token_ids"]))
        return str(prompt["prompt"]) or " "  # to write nothing is not to refuse


def _with_variables(params: Any, variables: Mapping[str, Any]) -> Any:
    changed = {**params.chat_template_kwargs, **variables}
    return dataclasses.replace(params, chat_template_kwargs=changed)
