"""Prints, as JSON, what the installed vLLM accepts. `facts.py` runs this and keeps the answer."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import typing
from collections.abc import Callable, Iterator
from enum import Enum

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.vllm_facts.facts import FORMAT, Flag, Kind
from vllm_worker.vllm_facts.flag_names import FlagName

_BOUNDS = {"ge": "minimum", "gt": "above", "le": "maximum", "lt": "below"}
# These flags' choices depend on the device, and the facts may be made on a host without one.
_DEVICE_DEPENDENT = {FlagName.MM_PROCESSOR_DEVICE}


def describe() -> dict[str, object]:
    import vllm
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm import envs
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.sampling_params import SamplingParams
    from vllm.transformers_utils import config
    from vllm.transformers_utils.chat_templates.registry import CHAT_TEMPLATES_DIR

    from vllm_worker.engine.request_fields import request_fields

    replace("vllm_facts")
    parser = make_parser()  # first, because it loads the plugins that add to the registries
    return {
        "format": FORMAT,
        "vllm_version": vllm.__version__,
        "flags": [dataclasses.asdict(flag) for flag in _flags(parser)],
        "sampling_params": [n for n in SamplingParams.__struct_fields__ if not n.startswith("_")],
        "request_fields": request_fields(parser.parse_args([])),
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "model_types": sorted({*CONFIG_MAPPING_NAMES, *config._CONFIG_REGISTRY}),
        **_quantization_facts(),
        "variables": sorted(envs.environment_variables),
        "chat_templates": sorted(path.name for path in CHAT_TEMPLATES_DIR.glob("*.jinja")),
    }


def _quantization_facts() -> dict[str, list[str]]:
    """Each method's class is asked which checkpoints it takes besides those of its own name."""
    from vllm.model_executor.layers.quantization import (
        QUANTIZATION_METHODS,
        get_quantization_config,
    )

    stored, universal = set(QUANTIZATION_METHODS), set()
    for name in QUANTIZATION_METHODS:
        with contextlib.suppress(Exception):  # one that cannot load here keeps its own name
            claims = get_quantization_config(name).override_quantization_method
            # The names that it could know are among the strings in its code.
            words = {word for word in claims.__code__.co_consts if isinstance(word, str)}
            stored |= {word for word in words if _is_claimed(claims, word, None)}
            if _is_claimed(claims, "never heard of", name):
                universal.add(name)
    return {"stored_quantizations": sorted(stored), "universal_quantizations": sorted(universal)}


def _is_claimed(claims: Callable[..., object], stored: str, asked: str | None) -> bool:
    try:
        return claims({"quant_method": stored}, asked) is not None
    except Exception:  # it needs more of the config than a name
        return False


def make_parser() -> argparse.ArgumentParser:
    from vllm_worker.engine.arguments import new_parser

    return new_parser()


def _flags(parser: argparse.ArgumentParser) -> Iterator[Flag]:
    import vllm.config

    registered = _registered_names()
    for group in parser._action_groups:
        # vLLM titles each group after the config class that holds its limits.
        config = getattr(vllm.config, group.title or "", None)
        for action in group._group_actions:
            if action.option_strings and action.dest != "help":
                field = getattr(config, "__pydantic_fields__", {}).get(action.dest)
                flag = _flag(action, field, registered.get(action.dest, []), _off(parser, action))
                yield dataclasses.replace(flag, frontend=group.title == "Frontend")


def _off(parser: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, ...]:
    """The options that turn a flag off.

    Each is tried, since 0.35 pairs `--enable-x` with `--disable-x`, and hides `--no-enable-x`.
    """
    negations = []
    for option, owner in parser._option_string_actions.items():
        if owner is action and action.nargs == 0:
            result = argparse.Namespace()
            action(parser, result, None, option)
            if getattr(result, action.dest) is False:
                negations.append(option)
    return tuple(negations)


def _registered_names() -> dict[str, list[str]]:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.model_executor.model_loader import LoadFormats
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    return {
        FlagName.TOOL_CALL_PARSER: ToolParserManager.list_registered(),
        FlagName.REASONING_PARSER: ReasoningParserManager.list_registered(),
        FlagName.QUANTIZATION: list(QUANTIZATION_METHODS),
        FlagName.LOAD_FORMAT: list(typing.get_args(LoadFormats)),
    }


def _flag(
    action: argparse.Action, field: object, registered: list[str], off: tuple[str, ...]
) -> Flag:
    options = [option for option in action.option_strings if option not in off]
    options.sort(key=lambda option: not option.startswith("--"))
    choices = [str(choice) for choice in action.choices or () if choice is not None]
    # A list in the metavar means "these, or any other string".
    suggested = registered or (action.metavar if isinstance(action.metavar, list) else [])
    bounds = {
        name: getattr(limit, key)
        for limit in getattr(field, "metadata", ())
        for key, name in _BOUNDS.items()
        if hasattr(limit, key)
    }
    kind = _kind(action)
    many = action.nargs in ("+", "*")
    return Flag(
        name=options[0].removeprefix("--").replace("-", "_"),
        kind=kind,
        options=tuple(options),
        negations=off,
        default=_plain(action.default),
        words="repeated" if type(action) is argparse._AppendAction else "many" if many else "one",
        choices=tuple(choices or map(str, suggested)),
        open_choices=not choices or action.dest in _DEVICE_DEPENDENT,
        keys=_keys(field) if kind == "json" else (),
        **bounds,
    )


def _kind(action: argparse.Action) -> Kind:
    """vLLM wraps its converters in closures, so only trying them tells what they take."""
    if action.nargs == 0:
        return "bool"

    def converted(text: str) -> object:
        try:
            return action.type(text) if callable(action.type) else text
        except Exception:
            return None

    number, braces = converted("7"), converted("{}")
    if number is None:
        return "json"  # a config class
    if isinstance(braces, dict):
        return "json_or_str" if isinstance(number, str) else "json"
    if isinstance(number, float):
        return "float"
    return "int" if isinstance(number, int) else "str"


def _keys(field: object) -> tuple[str, ...]:
    hint = getattr(field, "annotation", None)
    classes = [member for member in typing.get_args(hint) or [hint] if member is not type(None)]
    if len(classes) != 1 or not dataclasses.is_dataclass(classes[0]):
        return ()
    if getattr(classes[0], "__pydantic_config__", {}).get("extra") != "forbid":
        return ()
    return tuple(classes[0].__dataclass_fields__)


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        value = value.value
    if value is argparse.SUPPRESS or not isinstance(value, bool | int | float | str | list):
        return None
    return value


if __name__ == "__main__":
    # vLLM logs to stdout, which must carry the answer alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        json.dump(describe(), answer)
