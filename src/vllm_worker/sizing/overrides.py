"""Applies HF_OVERRIDES to a model's config, as far as that affects the model's sizes."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from vllm_worker.sizing.config import Config, Flags, section, text_model
from vllm_worker.vllm_facts.flag_names import FlagName

_ROPE = ("rope_scaling", "rope_parameters")


def with_overrides(config: Config, flags: Flags) -> dict[str, Any]:
    overrides = section(flags, FlagName.HF_OVERRIDES)
    result = copy.deepcopy(dict(config))
    text = cast(dict[str, Any], text_model(result))
    # transformers gives some flat configs a "text_config", so the overrides may have one even if
    # the file does not.
    _update(result, {key: overrides[key] for key in overrides if key != "text_config"})
    _update(text, section(overrides, "text_config"))
    # Rope settings always apply to the language model, at whichever level they are given.
    rope = _rope_of(text_model(config))
    for place in (overrides, text_model(overrides)):
        for key in _ROPE:
            if key in place:
                _update(rope, _rope_of({key: place[key] or {"rope_type": "default"}}))
    if rope:
        text.pop("rope_scaling", None)
        text["rope_parameters"] = rope
    return result


def _rope_of(text: Config) -> dict[str, object]:
    rope = copy.deepcopy(dict(section(text, *_ROPE)))
    for scheme in (rope, *rope.values()):
        if isinstance(scheme, dict) and "type" in scheme:
            scheme.setdefault("rope_type", scheme.pop("type"))
    return rope


def _update(target: dict[str, Any], changes: Config) -> None:
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(target.get(key), dict):
            _update(target[key], value)
        else:
            target[key] = copy.deepcopy(value)
