"""Gives a tool parser to the requests that have tools, and to no others.

vLLM's flag for a tool parser applies to every request, and some of its parsers strip their markup
from every reply. So requests with tools go to copies of vLLM's handlers, which have the parser.
"""

import copy
import functools

from fastapi import FastAPI
from starlette.datastructures import State
from vllm.parser import ParserManager

from vllm_worker.engine.call import current_call
from vllm_worker.engine.parsers.answer_guard import guarded
from vllm_worker.engine.patches.missing_names import require
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature


def parse_tool_calls(app: FastAPI, parser_name: str) -> None:
    plain = app.state
    if plain.vllm_config.model_config.runner_type != "generate":
        return
    # The parser is imported by the first request that needs it, and not during the start.
    with_parser = functools.cache(lambda: _handlers_with_parser(plain, parser_name))

    class StateByRequest(State):
        def __getattr__(self, key: str) -> object:
            call = current_call.get()
            if call and call.request.has_tools and key in with_parser():
                return with_parser()[key]
            return super().__getattr__(key)

    replace(
        "tool_calls",
        {"FastAPI.state": lambda _: StateByRequest(plain._state)},
        on={"FastAPI": app, "State": plain},
    )


def _handlers_with_parser(state: State, parser_name: str) -> dict[str, object]:
    """The copies are shallow, so they share vLLM's adapters and stored responses."""
    parser = guarded(_parser_class(state, parser_name))
    copies: dict[str, object] = {
        key: copy.copy(handler)
        for key, handler in state._state.items()
        if hasattr(handler, "enable_auto_tools")
    }
    changes = {"enable_auto_tools": True, "online_renderer": copies["online_renderer"]}
    changes |= {"parser": parser, "parser_cls": parser}
    for handler in copies.values():
        fields = vars(handler)
        fields.update({name: value for name, value in changes.items() if name in fields})
    return copies


def _parser_class(state: State, parser_name: str) -> type:
    renderer, args = state.online_renderer, state.args
    get_parser = functools.partial(
        ParserManager.get_parser,
        tool_parser_name=parser_name,
        reasoning_parser_name=args.structured_outputs_config.reasoning_parser,
        enable_auto_tools=True,
        tool_strict_level=args.tool_strict_level,
        is_harmony=renderer.use_harmony,
        tokenizer=renderer.renderer.tokenizer,
    )
    if not renderer.use_harmony:
        parser: type = get_parser()
        return parser
    # For gpt-oss, vLLM has a single class and writes the tool parser into it. This undoes it.
    with replace("harmony_tools", {"HarmonyParser.tool_parser_cls": lambda present: present}):
        require(Feature.TOOL_CALLS)
        shared = get_parser()
        return type("WithTools", (shared,), {"tool_parser_cls": shared.tool_parser_cls})
