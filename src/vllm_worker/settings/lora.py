"""Parses LORA_MODULES, in every form that vLLM or worker-vllm has accepted."""

import json
import re

from vllm_worker.settings.hub_url import split_hub_url
from vllm_worker.settings.values import BadValue, parse_json
from vllm_worker.system.variable_text import clean, is_blank
from vllm_worker.system.wording import did_you_mean

_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_FORMS = 'name=path, {"name": ..., "path": ...}, or a list of either'


def parse_lora_modules(value: object) -> list[dict[str, object]] | None:
    adapters = [_adapter(entry) for entry in _entries(value)]
    names = [adapter["name"] for adapter in adapters]
    for name in names:
        if names.count(name) > 1:
            raise BadValue(f"names two adapters {name}")
    return adapters or None


def _entries(value: object) -> list[dict[str, object]]:
    if is_blank(value) or value == "auto":
        return []
    if isinstance(value, list):
        return [entry for item in value for entry in _entries(item)]
    if isinstance(value, dict):
        if any(key in _KEYS for key in value):
            return [value]
        return [{"name": name, "path": path} for name, path in value.items()]
    if not isinstance(value, str):
        raise BadValue(f"must be {_FORMS}")
    text = clean(value)
    if text.startswith(("{", "[")):
        return _entries(_json_values(text))
    if re.fullmatch(rf"(?:{_QUOTED}[,\s]*)+", text):
        return _entries([word[1:-1] for word in re.findall(_QUOTED, text)])
    # A new pair starts only at `name=`, so a path may hold spaces.
    pairs = re.split(r"[,\s]+(?=[^=,\s]+=)", re.sub(r"\s*=\s*", "=", text.rstrip(",")))
    if not all("=" in pair for pair in pairs):
        raise BadValue(f"must be {_FORMS}")
    return [dict(zip(("name", "path"), clean(pair).split("=", 1), strict=True)) for pair in pairs]


def _json_values(text: str) -> object:
    try:
        return parse_json(text)
    except BadValue as error:
        # Several objects in a row, as on vLLM's command line.
        joined = re.sub(r"\}['\s,]*\{", "},{", text)
        try:
            return json.loads(f"[{joined}]")
        except (ValueError, RecursionError):
            raise error from None


def _adapter(entry: dict[str, object]) -> dict[str, object]:
    for key in entry:
        if key not in _KEYS:
            raise BadValue(f"has the unknown key {key}{did_you_mean(str(key), _KEYS)}")
    adapter = {key: value for key, value in entry.items() if not is_blank(value)}
    name, path = _required_text(adapter, "name"), _required_text(adapter, "path")
    if "://" in name and "?" in name:  # a signed URL with no name, split at its first =
        raise BadValue(f"has an adapter without a name; it must be {_FORMS}")
    path, revision = split_hub_url(path)
    if revision:
        raise BadValue(f"asks for revision {revision} of an adapter; only main can be loaded")
    return adapter | {"name": name, "path": path}


def _required_text(adapter: dict[str, object], key: str) -> str:
    value = adapter.get(key)
    if not isinstance(value, str):
        raise BadValue(f"has an adapter without a {key}; it must be {_FORMS}")
    return clean(value)
