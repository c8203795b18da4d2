"""Puts the guard of answers around the parsers that vLLM's flags name."""

from typing import Any

from vllm_worker.engine.parsers.answer_guard import guarded


def keep_answers(app: Any) -> None:
    for handler in app.state._state.values():
        for name in ("parser", "parser_cls"):
            parser = getattr(handler, "__dict__", {}).get(name)
            if isinstance(parser, type):
                setattr(handler, name, guarded(parser))
