"""Merges the owner's rope (rotary embedding) settings into those of the model.

transformers keeps the base frequency (theta) and the scaling in one dict. An override that replaced
that dict to change the scaling would lose the theta.
"""

import copy
from collections.abc import Mapping
from typing import Any

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError

Rope = dict[str, Any]

TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
SCALARS = ("rope_theta", "partial_rotary_factor")
_DICTS = ("rope_scaling", "rope_parameters")
# These describe one kind of scaling, and mean nothing under another.
_OF_THE_SCALING = (
    *("factor", "original_max_position_embeddings", "attention_factor", "attn_factor", "alpha"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "extrapolation_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)
# The layers that see the whole context, which transformers too scales alone.
_GLOBAL_LAYERS = "full_attention"


def split_overrides(overrides: Mapping[str, Any]) -> tuple[list[Rope], dict[str, Any]]:
    """The language model's rope settings, weakest first, and the overrides without them."""
    rest = dict(overrides)
    changes: list[Rope] = []
    for key in SCALARS:
        value = rest.pop(key, None)
        if value is not None:
            changes.append({key: value})
    for key in _DICTS:
        if key in rest:
            change = rest.pop(key) or {"rope_type": "default"}
            if not isinstance(change, dict):
                raise refusal(f"{key} must be a JSON object.")
            changes.append(change)
    for name in TEXT_SECTIONS:
        if isinstance(rest.get(name), dict):
            inner, rest[name] = split_overrides(rest[name])
            changes += inner
            if not rest[name]:
                del rest[name]
    return changes, rest


def is_per_layer(rope: Rope) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def schemes(rope: Rope) -> list[Rope]:
    return [part for part in rope.values() if isinstance(part, dict)] or [rope]


def kind_of(rope: Rope) -> str | None:
    kind = rope.get("rope_type") or rope.get("type")
    return {"mrope": "default", "su": "longrope"}.get(str(kind), kind)


def merged(own: Rope, change: Rope) -> Rope:
    if not is_per_layer(own):
        if is_per_layer(change):
            return {layers: part and _overlaid(own, part) for layers, part in change.items()}
        return _overlaid(own, change)
    result = copy.deepcopy(own)
    for layers, part in (change if is_per_layer(change) else {_GLOBAL_LAYERS: change}).items():
        if layers not in own:
            kinds = ", ".join(own)
            raise refusal(f"This model takes them for each kind of layer, under the keys {kinds}.")
        result[layers] = part and _overlaid(own[layers] or {}, part)
    return result


def _overlaid(own: Rope, change: Rope) -> Rope:
    own_kind = kind_of(own) or "default"
    kind = kind_of(change) or own_kind
    if kind == "default" and change.get("factor") not in (None, 1):
        raise refusal("They have a factor, but no rope_type that says how to scale.")
    kept = {key: own[key] for key in own if kind == own_kind or key not in _OF_THE_SCALING}
    given = {key: value for key, value in change.items() if value is not None}
    result = kept | given | {"rope_type": kind}
    result.pop("type", None)
    return result


def yarn_context(rope: Rope) -> int:
    """The length that YaRN stretches the context to, or 0."""
    lengths = [
        int(scheme["original_max_position_embeddings"] * scheme["factor"])
        for scheme in schemes(rope)
        if kind_of(scheme) == "yarn"
        and scheme.get("factor")
        and scheme.get("original_max_position_embeddings")
    ]
    return max(lengths, default=0)


def refusal(problem: str) -> WorkerError:
    return WorkerError(
        Code.INVALID_SETTINGS,
        f"The rope settings cannot be applied. {problem}",
        'Correct ROPE_SCALING, ROPE_THETA or HF_OVERRIDES. A scaling looks like {"rope_type": '
        '"yarn", "factor": 4, "original_max_position_embeddings": 32768}.',
        Blame.DEPLOYMENT,
    )
