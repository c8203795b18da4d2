"""Decides whether the worker chooses the tool and reasoning parsers, or the flags name them."""

from vllm_worker.settings.draft import Draft
from vllm_worker.vllm_facts.flag_names import FlagName


def settle_parsers(draft: Draft) -> dict[str, object]:
    """Returns the parser fields of Settings.

    The values "auto" and "off" are the worker's own, so they are removed from vLLM's flags.
    """
    flags = draft.flags
    tools = flags.get(FlagName.TOOL_CALL_PARSER)
    reasoning = flags.get(FlagName.REASONING_PARSER)
    enabled = flags.get(FlagName.ENABLE_AUTO_TOOL_CHOICE)
    if reasoning in ("auto", "off"):
        del flags[FlagName.REASONING_PARSER]
    if tools in (None, "auto", "off"):
        flags.pop(FlagName.TOOL_CALL_PARSER, None)
        if enabled:
            del flags[FlagName.ENABLE_AUTO_TOOL_CHOICE]
        if enabled and tools == "off":
            draft.warnings.append("ENABLE_AUTO_TOOL_CHOICE is ignored: TOOL_CALL_PARSER is off.")
        tools = tools or ("off" if enabled is False else "auto")
    elif enabled is not None:
        tools = None if enabled else "off"
    return {"tool_parser": tools, "chooses_reasoning_parser": reasoning == "auto"}
