"""Settles the tool and reasoning parsers: by the settings, the cache, or a child's trials."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker import environment
from vllm_worker.engine.parsers.families import nearest_tool_parser
from vllm_worker.engine.parsers.subject import Choice, Subject
from vllm_worker.errors import WorkerError
from vllm_worker.flag_names import FlagName
from vllm_worker.settings import Settings
from vllm_worker.startup.cache import StartupCache
from vllm_worker.startup.child import Child, Report

logger = logging.getLogger(__name__)

_METHOD = 1  # raise it when the same subject may get another choice


@dataclass(frozen=True)
class Parsers:
    tools: str | None  # for requests with tools; None if the flags name one, or there is none
    no_tools_because: tuple[str, str] | None = None


def subject_of(flags: Mapping[str, Any], config: Mapping[str, Any]) -> Subject:
    architectures = config.get("architectures") or [""]
    return Subject(
        tokenizer=str(flags.get(FlagName.TOKENIZER) or flags[FlagName.MODEL]),
        mode=flags.get(FlagName.TOKENIZER_MODE) or "auto",
        trust_remote_code=bool(flags.get(FlagName.TRUST_REMOTE_CODE)),
        template=flags.get(FlagName.CHAT_TEMPLATE),
        template_arguments=flags.get(FlagName.DEFAULT_CHAT_TEMPLATE_KWARGS) or {},
        model_type=str(config.get("model_type", "")),
        architecture=str(architectures[0]),
    )


def known_choice(settings: Settings, subject: Subject, cache: StartupCache) -> Choice | None:
    """One that takes no trials."""
    is_needed = settings.tool_parser == "auto" or settings.chooses_reasoning_parser
    if settings.flags.get(FlagName.SKIP_TOKENIZER_INIT) or not subject.may_have_markup():
        return Choice(nearest=nearest_tool_parser(subject))
    with contextlib.suppress(TypeError):
        if note := cache.recall(_topic(subject)):
            return Choice(**note)
    return None if is_needed else Choice(has_reasoning_markup="</think>" in subject.template_text())


def tool_parser_for(settings: Settings, choice: Choice) -> Parsers:
    if settings.tool_parser == "off":
        hint = "The endpoint's owner can set TOOL_CALL_PARSER=auto."
        return Parsers(None, ("Tool calls are switched off on this endpoint.", hint))
    if settings.tool_parser != "auto":
        return Parsers(settings.tool_parser)
    if choice.tools:
        return Parsers(choice.tools)
    message = "No tool parser fits this model: " + (
        "none reads back the calls that its chat template writes."
        if choice.writes_calls
        else "its chat template writes no tool calls."
    )
    hint = (
        f"The nearest is {choice.nearest}. The endpoint's owner can set TOOL_CALL_PARSER to it,"
        " or CUSTOM_CHAT_TEMPLATE to a template with tools."
    )
    return Parsers(None, (message, hint))


class ParserChoice:
    """Make it after vLLM's import and before the engine, beside whose start the trials run."""

    def __init__(self, settings: Settings, subject: Subject, cache: StartupCache) -> None:
        self._settings, self._subject, self._cache = settings, subject, cache
        self._choice = known_choice(settings, subject, cache)
        self._how = "from the start-up cache"
        if self._choice is None:
            self._how = "by trial on the chat template"
            self._child = Child("chooses the parsers", functools.partial(_try_parsers, subject))

    def reasoning_flags(self) -> dict[str, str]:
        """The engine needs this one too, so it waits for the trials."""
        if not self._settings.chooses_reasoning_parser:
            return {}
        if name := self._wait().reasoning:
            logger.info("reasoning parser: %s, chosen %s", name, self._how)
            return {FlagName.REASONING_PARSER: name}
        logger.warning("REASONING_PARSER=auto: none fits the chat template, so none is used")
        return {}

    def finish(self) -> Parsers:
        settings, choice = self._settings, self._wait()
        parsers = tool_parser_for(settings, choice)
        if settings.tool_parser == "auto" and parsers.tools:
            logger.info("tool parser: %s, chosen %s", parsers.tools, self._how)
        elif parsers.no_tools_because:
            logger.info("%s", parsers.no_tools_because[0])
        if choice.has_reasoning_markup and FlagName.REASONING_PARSER not in settings.sources:
            logger.info("This model reasons in its replies. REASONING_PARSER=auto sets that apart.")
        return parsers

    def _wait(self) -> Choice:
        if self._choice is None:
            try:
                self._choice = self._child.receive()
                self._cache.remember(_topic(self._subject), dataclasses.asdict(self._choice))
            except WorkerError as error:  # all else can still be served
                logger.warning("No parser could be chosen. %s", error.message)
                self._choice = Choice(writes_calls=True)
            self._child.stop()
        return self._choice


def _topic(subject: Subject) -> object:
    return ["parsers", _METHOD, subject.identity()]


def _try_parsers(subject: Subject, report: Report) -> None:
    # The engine is measuring the GPU's free memory meanwhile.
    environment.write({"CUDA_VISIBLE_DEVICES": ""})
    from vllm_worker.engine.parsers.choosing import choose

    report(choose(subject))
