"""Gives requests with tools a parser, and leaves all others as they would be without one.

Some of vLLM's parsers strip their markup from every reply, so its flag would change those too.
"""

import copy
import functools
from typing import Any

from starlette.datastructures import State
from vllm.parser import ParserManager

from vllm_worker.engine.call import current_call
from vllm_worker.engine.parsers.answer_guard import guarded


def parse_tool_calls(app: Any, parser_name: str) -> None:
    plain = app.state
    # Importing the parser is left to the first request that needs it.
    twins = functools.cache(lambda: _twins_with_parser(plain, parser_name))

    class StateByRequest(State):
        def __getattr__(self, key: str) -> Any:
            call = current_call.get()
            if call and call.request.has_tools and key in twins():
                return twins()[key]
            return super().__getattr__(key)

    app.state = StateByRequest(plain._state)


def _twins_with_parser(state: Any, parser_name: str) -> dict[str, Any]:
    """Shallow copies of vLLM's handlers, so they share its adapters and stored responses."""
    renderer, args = state.online_renderer, state.args
    before = getattr(renderer.parser, "tool_parser_cls", None)
    parser = ParserManager.get_parser(
        tool_parser_name=parser_name,
        reasoning_parser_name=args.structured_outputs_config.reasoning_parser,
        enable_auto_tools=True,
        tool_strict_level=args.tool_strict_level,
        is_harmony=renderer.use_harmony,
        tokenizer=renderer.renderer.tokenizer,
    )
    if renderer.use_harmony:  # vLLM has one class for it, and has just changed that
        own, parser.tool_parser_cls = parser.tool_parser_cls, before
        parser = type("WithTools", (parser,), {"tool_parser_cls": own})
    parser = guarded(parser)
    twins = {
        key: copy.copy(handler)
        for key, handler in state._state.items()
        if hasattr(handler, "enable_auto_tools")
    }
    changes = {"enable_auto_tools": True, "online_renderer": twins["online_renderer"]}
    changes |= {"parser": parser, "parser_cls": parser}
    for twin in twins.values():
        vars(twin).update({name: value for name, value in changes.items() if name in vars(twin)})
    return twins
