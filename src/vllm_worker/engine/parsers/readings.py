"""What a parser of vLLM makes of a sample, when it is driven as vLLM's chat route drives it."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from vllm_worker.engine.parsers.samples import ANSWER, QUESTION, TOOLS, Sample

# Among them is what parsers mistake for the start of a call or of a mark.
_ANSWERS = (ANSWER, '{"coat": "warm"}', "[1] Take it:\n\n  - if (2 < 3) <")


@dataclass(frozen=True)
class Reading:
    reasoning: str
    content: str
    calls: list[tuple[str, Any]]


def read(parser_class: Any, tokenizer: Any, sample: Sample) -> list[Reading]:
    """Whole and streamed. A reading in which the parser raised is empty."""
    readings = []
    for way in (_whole, _streamed):
        try:
            readings.append(way(_Run(parser_class, tokenizer, sample)))
        except Exception:
            readings.append(Reading("", "", []))
    return readings


def keeps_answer(parser_class: Any, tokenizer: Any, plain: Sample) -> bool:
    """Whether answers in the place of this one come back as they are, whole and streamed."""
    for answer in _ANSWERS:
        sample = dataclasses.replace(plain, output=plain.output.replace(ANSWER, answer))
        # Marks that the template puts around the answer may stay or go.
        unchanged = [Reading("", text, []) for text in (answer, sample.output.strip())]
        if any(reading not in unchanged for reading in read(parser_class, tokenizer, sample)):
            return False
    return True


def waits_for_thought(parser_class: Any, tokenizer: Any, sample: Sample) -> bool:
    run = _Run(parser_class, tokenizer, sample)
    return not run.parser.is_reasoning_end(run.prompt)


class _Run:
    def __init__(self, parser_class: Any, tokenizer: Any, sample: Sample) -> None:
        request = ChatCompletionRequest(
            messages=[{"role": "user", "content": QUESTION}],
            chat_template_kwargs=dict(sample.arguments),
            **({"tools": TOOLS} if sample.tools else {}),
        )

        def new_parser() -> Any:
            return parser_class(tokenizer, request.tools, chat_template_kwargs={**sample.arguments})

        self.request, self.parser = new_parser().adjust_request(request), new_parser()
        self._tokenizer = tokenizer
        self.prompt = tokenizer.encode(sample.prompt, add_special_tokens=False)
        self.tokens = tokenizer.encode(sample.output, add_special_tokens=False)

    def text(self, count: int) -> str:
        skip = self.request.skip_special_tokens
        return str(self._tokenizer.decode(self.tokens[:count], skip_special_tokens=skip))


def _whole(run: _Run) -> Reading:
    run.parser.set_prompt_token_ids(run.prompt)
    reasoning, content, calls = run.parser.parse(
        run.text(len(run.tokens)),
        run.request,
        enable_auto_tools=True,
        model_output_token_ids=run.tokens,
    )
    return _reading(reasoning, content, [(call.name, call.arguments) for call in calls or ()])


def _streamed(run: _Run) -> Reading:
    reasoning = content = sent = ""
    calls: dict[int, tuple[str, str]] = {}
    for count, token in enumerate(run.tokens, 1):
        text = run.text(count).rstrip("\ufffd")
        finished = count == len(run.tokens)
        delta = run.parser.parse_delta(
            text[len(sent) :], [token], run.request, run.prompt, finished=finished
        )
        sent = text
        if delta is None:
            continue
        reasoning, content = reasoning + (delta.reasoning or ""), content + (delta.content or "")
        for call in delta.tool_calls:
            if part := call.function:
                name, arguments = calls.get(call.index, ("", ""))
                calls[call.index] = (name + (part.name or ""), arguments + (part.arguments or ""))
    return _reading(reasoning, content, list(calls.values()))


def _reading(reasoning: str | None, content: str | None, calls: list[tuple[str, str]]) -> Reading:
    parsed = [(name, json.loads(arguments)) for name, arguments in calls]
    return Reading((reasoning or "").strip(), (content or "").strip(), parsed)
