"""Keeps a reply's answer in `content`, whichever of vLLM's parsers reads it.

Most reasoning parsers take a reply for a thought until they meet its end, so they lose the answer
of a model that does not think. Some tool parsers hold back a stream that begins like a call, and
never let it go.
"""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.abstract_parser import DelegatingParser

from vllm_worker.engine.parsers.marks import marks_of


def guarded(parser_class: Any) -> Any:
    """A parser that reads the whole reply in its own way, as gpt-oss's does, stays as it is."""
    ways = ("parse", "parse_delta", "extract_reasoning", "extract_reasoning_streaming")
    if any(getattr(parser_class, way, None) is not getattr(DelegatingParser, way) for way in ways):
        return parser_class
    plain = type("Plain", (parser_class,), {"reasoning_parser_cls": None})
    return type("Guarded", (_AnswerGuard, parser_class), {"_plain_class": plain})


class _AnswerGuard(DelegatingParser):  # type: ignore[misc]
    """A reply with reasoning in it, but no thought that anyone opened, is read again as plain."""

    _plain_class: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._made_with = (args, kwargs)
        self._marks = marks_of(self)
        self._prompt: Sequence[int] | None = None
        self._plain: Any = None  # reads in this one's place, once the reply has shown no thought
        # Of a stream:
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._sent: list[str] = []
        self._has_reasoned = self._has_called = self._is_settled = False

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt = prompt_token_ids

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return 0 if self._plain else int(super().count_reasoning_tokens(token_ids))

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> Any:
        given = (model_output, request, enable_auto_tools, model_output_token_ids)
        reasoning, content, calls = super().parse(*given)
        self._plain = None
        if not reasoning or self._has_thought(request, model_output_token_ids):
            return reasoning, content, calls
        self._plain = self._another(self._plain_class)
        return self._plain.parse(*given)

    def extract_reasoning_streaming(self, *args: Any, **kwargs: Any) -> Any:
        # Noted here, because a request can have the reasoning left out of what parse_delta gives.
        delta = super().extract_reasoning_streaming(*args, **kwargs)
        self._has_reasoned |= bool(delta and delta.reasoning)
        return delta

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        self._prompt = self._prompt or prompt_token_ids
        self._texts.append(delta_text)
        self._tokens += delta_token_ids
        reader: Any = self._plain or super()
        delta = reader.parse_delta(
            delta_text, delta_token_ids, request, prompt_token_ids, finished=finished
        )
        if not self._is_settled:
            delta = self._settle(delta, request, finished)
        if delta:
            self._sent.append(delta.content or "")
            self._has_called |= bool(delta.tool_calls)
        if finished and not self._has_called and (rest := self._held_back(request)):
            delta = delta or DeltaMessage()
            delta.content = (delta.content or "") + rest
        return delta

    def _settle(self, delta: Any, request: Any, finished: bool) -> Any:
        """Decides by a stream's first words who reads it, and gives what to send for them."""
        if not (self._has_reasoned or (delta and delta.reasoning)):
            self._is_settled = bool(delta and (delta.content or delta.tool_calls))
            return delta
        if self._marks is None or self._has_thought(request, self._tokens):
            self._is_settled = self._has_reasoned = True
            return delta
        so_far = self._marks.reply_text(self.model_tokenizer, self._tokens)
        if self._marks.start.startswith(so_far) and not finished:
            return None
        self._is_settled, self._has_reasoned = True, False
        self._plain = self._another(self._plain_class)
        return self._plain.parse_delta(
            "".join(self._texts), list(self._tokens), request, self._prompt, finished=finished
        )

    def _has_thought(self, request: Any, reply: Sequence[int]) -> bool:
        if self._marks is None or self._prompt is None or not reply:
            return True  # nothing to go by but the parser's word
        is_open = self._marks.are_open_after(self.model_tokenizer, self._prompt)
        if is_open and not _must_answer_at_once(request):
            return True
        text = self._marks.reply_text(self.model_tokenizer, reply)
        return text.startswith(self._marks.start) or self._marks.end in text

    def _held_back(self, request: Any) -> str:
        """What the answer of an ended stream lacks of the one that it has when read whole."""
        whole = self._another(self._plain_class if self._plain else type(self))
        reasoning, content, calls = whole.parse("".join(self._texts), request, True, self._tokens)
        if calls or (self._has_reasoned and not reasoning):  # some call a cut thought the answer
            return ""
        answer, sent = (content or "").lstrip(), "".join(self._sent).lstrip()
        rest = answer[len(sent) :]
        return rest if answer.startswith(sent) and rest.strip() else ""

    def _another(self, parser_class: Any) -> Any:
        args, kwargs = self._made_with
        parser = parser_class(*args, **kwargs)
        if self._prompt is not None:
            parser.set_prompt_token_ids(self._prompt)
        return parser


def _must_answer_at_once(request: Any) -> bool:
    """vLLM holds a chat that wants no reasoning to its format from the first token."""
    if not isinstance(request, ChatCompletionRequest) or request.include_reasoning:
        return False
    constraint = request.extract_structured_outputs()
    return constraint is not None and constraint.structural_tag is None
