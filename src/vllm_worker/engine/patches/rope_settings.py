"""Applies the owner's rope (rotary embedding) settings to a model's config while vLLM loads it.

Only then are the defaults of the config's class known.
"""

import contextlib
import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import PreTrainedConfig
from vllm.transformers_utils.config import patch_rope_parameters

from vllm_worker.engine import rope
from vllm_worker.engine.patches.replacing import replace

logger = logging.getLogger(__name__)

_LENGTH = "max_position_embeddings"


@contextlib.contextmanager
def keeping_the_models_rope(args: Namespace) -> Iterator[None]:
    """Takes the rope settings out of `args`, for the first config that is loaded: the model's."""
    changes, args.hf_overrides = rope.split_overrides(args.hf_overrides or {})

    def with_rope(load: Callable[..., PreTrainedConfig]) -> Callable[..., PreTrainedConfig]:
        def load_with_rope(model: str, *more: object, **options: object) -> PreTrainedConfig:
            config = load(model, *more, **options)
            text = config.get_text_config()
            wanted = [*_lost_from_file(Path(model, "config.json"), config), *changes]
            if wanted:
                _apply(text, wanted)
            is_longer_asked = (args.max_model_len or 0) > (getattr(text, _LENGTH, None) or 0)
            if (changes or is_longer_asked) and _LENGTH not in args.hf_overrides:
                _stretch_context(text)
            changes.clear()
            return config

        return load_with_rope

    with replace("rope_settings", {"get_config": with_rope}):
        yield


def _lost_from_file(path: Path, config: PreTrainedConfig) -> list[rope.Rope]:
    """Model cards say to add `rope_scaling` to config.json. In newer layouts of that file,
    transformers then drops either it or the other rope settings. This returns what was dropped.
    """
    try:
        top = inner = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return []  # vLLM has read another file
    for name in rope.TEXT_SECTIONS:
        if isinstance(inner.get(name), dict):
            inner = inner[name]
    loaded = getattr(config.get_text_config(), "rope_parameters", None)
    if not loaded:
        return []
    lost = []
    saved, added = inner.get("rope_parameters"), inner.get("rope_scaling")
    if saved and added and saved != added and not rope.is_per_layer(loaded):
        lost.append(rope.merged(saved, added))
    outer = top.get("rope_scaling") or top.get("rope_parameters") or {}
    is_unscaled = all(rope.kind_of(scheme) == "default" for scheme in rope.schemes(loaded))
    if top is not inner and is_unscaled and rope.kind_of(outer) not in (None, "default"):
        lost.append(outer)
    return lost


def _apply(text: PreTrainedConfig, changes: list[rope.Rope]) -> None:
    parameters = getattr(text, "rope_parameters", None) or {}
    # Only for its own classes does transformers know that a model without them has no rope.
    if not parameters and type(text).__module__.startswith("transformers.models."):
        raise rope.refusal(f"A {text.model_type} model has no rotary embedding.")
    for change in changes:
        parameters = rope.merged(parameters, change)
    has_theta = all("rope_theta" in scheme for scheme in rope.schemes(parameters))
    text.rope_parameters = parameters
    for key in rope.SCALARS:
        if key in parameters and hasattr(text, key):  # where older models' code reads it
            setattr(text, key, parameters[key])
    try:
        patch_rope_parameters(text)
    except (KeyError, TypeError, ValueError) as error:
        raise rope.refusal(str(error)) from error
    if not has_theta and parameters.get("rope_theta") is None:
        parameters.pop("rope_theta", None)  # a None would hide the default in the model's code
    logger.info("rope parameters: %s", text.rope_parameters)


def _stretch_context(text: PreTrainedConfig) -> None:
    """vLLM lengthens the context by itself for other kinds of scaling, but not for YaRN."""
    stretched = rope.yarn_context(getattr(text, "rope_parameters", None) or {})
    if stretched > (getattr(text, _LENGTH, None) or stretched):
        setattr(text, _LENGTH, stretched)
