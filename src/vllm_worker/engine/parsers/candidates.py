"""vLLM's parsers that can be tried on a model, in the order that breaks ties between them."""

import os
import re
from collections.abc import Iterable
from typing import Any

from vllm.parser import ParserManager

from vllm_worker.engine.parsers.answer_guard import guarded
from vllm_worker.engine.parsers.subject import fold

# The plainest reader of each common form, best first. Others add habits of their own family.
_GENERAL = (
    *("hermes", "qwen3_coder", "llama3_json", "pythonic", "mistral"),
    *("deepseek_r1", "qwen3", "deepseek_v3"),
)
_LINEAGE = re.compile(r"([a-z]*)\D*(\d?)")


def new_parser_class(tokenizer: Any, tools: str | None, reasoning: str | None) -> Any:
    """As the worker would serve it. Raises if it needs tokens or a package that are not here."""
    return guarded(
        ParserManager.get_parser(
            tool_parser_name=tools,
            reasoning_parser_name=reasoning,
            enable_auto_tools=True,
            tokenizer=tokenizer,
        )
    )


def parser_class(tokenizer: Any, tools: str | None = None, reasoning: str | None = None) -> Any:
    try:
        return new_parser_class(tokenizer, tools, reasoning)
    except Exception:
        return None


def in_order(names: Iterable[str], model_type: str) -> list[str]:
    """Those named for the model come first, then the general ones."""

    def place(name: str) -> tuple[int, int]:
        generality = _GENERAL.index(name) if name in _GENERAL else len(_GENERAL)
        return -_likeness(name, model_type), generality

    return sorted(sorted(names), key=place)


def family(name: str) -> str:
    return _lineage(name)[0]


def _likeness(parser: str, model_type: str) -> int:
    (name, generation), (model, models_generation) = _lineage(parser), _lineage(model_type)
    if name != model or (generation and models_generation and generation != models_generation):
        return 0
    return len(os.path.commonprefix([fold(parser), fold(model_type)]))


def _lineage(name: str) -> tuple[str, str]:
    """The family and the generation: ("deepseek", "3") for deepseek_v31."""
    return _LINEAGE.findall(name)[0]  # type: ignore[no-any-return]
