"""Reads the worker's own variables, as opposed to those that set vLLM's flags."""

import ipaddress
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_worker.settings.draft import Draft, describe_fault
from vllm_worker.settings.hub_url import split_hub_url
from vllm_worker.settings.model import OWN_VARIABLES
from vllm_worker.settings.paths import lora_source
from vllm_worker.settings.values import BadValue, convert
from vllm_worker.vllm_facts.flag_names import FlagName

# These fields of Settings can also be set as vLLM options, such as --model.
ALSO_FLAGS = (FlagName.MODEL, FlagName.HF_TOKEN)


def read_own(draft: Draft, given: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the values by field of Settings, and the faults that concern only the listener."""
    own: dict[str, Any] = {}
    listener_faults: list[str] = []
    for field, variable in OWN_VARIABLES.items():
        for name in [name for name in variable.names.split() if name in given][:1]:
            try:
                value = convert(variable.shape, given[name])
                if value is not None:
                    target = draft.flags if field in ALSO_FLAGS else own
                    target[field], draft.sources[field] = _refine_own(field, value), name
            except BadValue as error:
                faults = listener_faults if variable.listener else draft.faults
                faults = draft.warnings if variable.platforms else faults
                faults.append(describe_fault(name, given[name], error))
    return own, listener_faults


def _refine_own(field: str, value: Any) -> Any:
    """Normalises and checks the value of one field. Raises BadValue if it is invalid."""
    if field in ("base_path", "local_cache_dir"):
        return Path(os.path.abspath(os.path.expanduser(value)))
    if field == "startup_cache_home":
        if "://" not in value:
            return os.path.abspath(os.path.expanduser(value))
        if not value.lower().startswith(("s3://", "tos://")):
            raise BadValue("must be a folder, s3://bucket/prefix or tos://bucket/prefix")
    if field == "model_origin":
        return repo_on_main(value, "MODEL_REVISION")
    if field == "lora_sources":
        return list(map(lora_source, value))
    if field == "lora_base_model":
        return repo_on_main(value, "revision in adapter_config.json")
    if field == "allowed_routes":
        return ["/" + route.lstrip("/") for route in value]
    if field == "health_check_path":
        return "/" + value.partition("?")[0].lstrip("/")
    if field == "api_key":
        return token(value)
    if field == "host" and value != "localhost":
        try:
            return str(ipaddress.ip_address(value.strip("[]")))
        except ValueError:
            # Some shells and conda set HOST to something else altogether.
            raise BadValue("must be an IP address, such as 0.0.0.0") from None
    return value


def token(value: str) -> str:
    if not value.isascii() or not value.isprintable() or " " in value:
        raise BadValue("must be one word of ASCII; check that a secret's name was resolved")
    return value


def repo_on_main(reference: str, instead: str) -> str:
    """Returns the repo's id. A revision in it is refused, and `instead` says where to give it."""
    repo, revision = split_hub_url(reference)
    if revision:
        raise BadValue(f"names a revision; give the id alone, and the revision as {instead}")
    return repo
