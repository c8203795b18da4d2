"""Chooses the tool and reasoning parsers: from the settings, the start-up cache, or by trials."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from vllm_worker.engine.parsers.subject import Choice, Subject
from vllm_worker.errors import WorkerError
from vllm_worker.settings import Settings
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.system import environment
from vllm_worker.system.child_process import Child, Report
from vllm_worker.vllm_facts.facts import Facts, load_facts
from vllm_worker.vllm_facts.flag_names import FlagName

logger = logging.getLogger(__name__)

_METHOD = 2  # raise it when the same subject may get another choice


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


def known_choice(
    settings: Settings, subject: Subject, cache: StartupCache, facts: Facts | None = None
) -> Choice | None:
    """The choice, if the settings or the start-up cache give it. None if trials are needed."""
    is_needed = settings.tool_parser == "auto" or settings.chooses_reasoning_parser
    if settings.flags.get(FlagName.SKIP_TOKENIZER_INIT) or not subject.may_have_markup():
        return Choice()
    note = cache.recall(_topic(subject))
    if note:
        choice = _choice_in(note, facts or load_facts())
        if choice:
            return choice
        logger.warning("The start-up cache's note names no parser of this vLLM, and is ignored.")
    return None if is_needed else Choice(has_reasoning_markup="</think>" in subject.template_text())


def _choice_in(note: Mapping[str, object], facts: Facts) -> Choice | None:
    try:
        choice = msgspec.convert(note, Choice)
    except msgspec.ValidationError:
        return None
    tools = {None, *facts.flags[FlagName.TOOL_CALL_PARSER].choices}
    reasoning = {None, *facts.flags[FlagName.REASONING_PARSER].choices}
    is_real = {choice.tools, choice.nearest} <= tools and choice.reasoning in reasoning
    return choice if is_real and note.keys() <= dataclasses.asdict(choice).keys() else None


def tool_parser_for(settings: Settings, choice: Choice) -> Parsers:
    if settings.tool_parser == "off":
        hint = "The endpoint's owner can set TOOL_CALL_PARSER=auto."
        return Parsers(None, ("Tool calls are switched off on this endpoint.", hint))
    if settings.tool_parser != "auto":
        return Parsers(settings.tool_parser)
    if choice.tools:
        return Parsers(choice.tools)
    return Parsers(None, _why_none_fits(choice))


def _why_none_fits(choice: Choice) -> tuple[str, str]:
    if not choice.writes_calls:
        return (
            "No tool parser fits this model: its chat template writes no tool calls.",
            "If the model was trained to call tools, the endpoint's owner can set"
            " CUSTOM_CHAT_TEMPLATE to a template with tools, and a parser is then chosen for it.",
        )
    if choice.lacking_package:
        hint = (
            f"vLLM's parsers for this family need the Python package {choice.lacking_package}."
            " The endpoint's owner can add it to the image, and set TOOL_CALL_PARSER."
        )
    elif choice.nearest:
        hint = (
            f"The nearest is {choice.nearest}, which misreads some replies. The endpoint's owner"
            " can set TOOL_CALL_PARSER to it, or TOOL_PARSER_PLUGIN to a parser of their own."
        )
    else:
        hint = (
            "None of vLLM's parsers comes near. The endpoint's owner can set TOOL_PARSER_PLUGIN"
            " to a parser of their own, and TOOL_CALL_PARSER to its name."
        )
    cause = "none reads back the calls that its chat template writes"
    return f"No tool parser fits this model: {cause}.", hint


class ParserChoice:
    """Runs the trials in a child process while the engine starts. vLLM must be imported."""

    def __init__(
        self, settings: Settings, subject: Subject, cache: StartupCache, facts: Facts
    ) -> None:
        self._settings, self._subject, self._cache = settings, subject, cache
        self._choice = known_choice(settings, subject, cache, facts)
        self._how = "from the start-up cache"
        self._has_failed = False
        if self._choice is None:
            self._how = "by trial on the chat template"
            self._child = Child("chooses the parsers", functools.partial(_try_parsers, subject))

    def reasoning_flags(self) -> dict[str, object]:
        """The engine needs the reasoning parser as a flag, so this waits for the trials."""
        if not self._settings.chooses_reasoning_parser:
            return {}
        choice = self._wait()
        if choice.reasoning:
            logger.info("reasoning parser: %s, chosen %s", choice.reasoning, self._how)
            flags: dict[str, object] = {FlagName.REASONING_PARSER: choice.reasoning}
            if choice.may_never_think:  # or a request's format would wait for a thought to end
                given = self._settings.flags.get(FlagName.STRUCTURED_OUTPUTS_CONFIG) or {}
                flags[FlagName.STRUCTURED_OUTPUTS_CONFIG] = {"enable_in_reasoning": True, **given}
            return flags
        logger.warning("REASONING_PARSER=auto: none fits the chat template, so none is used")
        return {}

    def finish(self) -> Parsers:
        settings, choice = self._settings, self._wait()
        parsers = tool_parser_for(settings, choice)
        if self._has_failed and settings.tool_parser == "auto":
            hint = "The worker's log has the cause. The endpoint's owner can set TOOL_CALL_PARSER."
            parsers = Parsers(None, ("No tool parser could be chosen as the worker started.", hint))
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
                self._choice = self._child.result()
                self._cache.remember(_topic(self._subject), dataclasses.asdict(self._choice))
            except WorkerError as error:  # all else can still be served
                logger.warning("No parser could be chosen. %s", error.message)
                self._choice, self._has_failed = Choice(), True
        return self._choice


def _topic(subject: Subject) -> object:
    return ["parsers", _METHOD, subject.identity()]


def _try_parsers(subject: Subject, report: Report[Choice]) -> None:
    # The engine is measuring the GPU's free memory meanwhile.
    environment.write({"CUDA_VISIBLE_DEVICES": ""})
    from vllm_worker.engine.parsers.choice import choose

    report(choose(subject))
