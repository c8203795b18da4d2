"""Logs the effective settings and where each came from, with secrets masked."""

import json
import logging

from pydantic import SecretStr

from vllm_worker.privacy.secrets import MASK, mask_secrets, shown
from vllm_worker.settings.model import OWN_VARIABLES, Settings
from vllm_worker.system.logs import is_quiet
from vllm_worker.system.wording import shorten

logger = logging.getLogger(__name__)

_LONGEST_VALUE = 300


def log_settings(settings: Settings) -> None:
    own = {
        variable.names.split()[0]: (getattr(settings, field), settings.sources.get(field))
        for field, variable in OWN_VARIABLES.items()
        if not variable.listener or field in settings.sources
    }
    own |= {
        n.upper(): (v, n.upper()) for n, v in vars(settings.limits).items() if n in settings.sources
    }
    flags = {n.upper(): (value, settings.sources.get(n)) for n, value in settings.flags.items()}
    defaults = []
    for name, (value, source) in {**own, **flags}.items():
        if source and not is_quiet():
            origin = "environment" if source == name else source
            logger.info("setting %s=%s (%s)", name, _shown(name, value), origin)
        elif value not in (None, ()):
            defaults.append(f"{name}={_shown(name, value)}")
    if not is_quiet():
        logger.info("defaults: %s", " ".join(defaults))
    for warning in settings.warnings:
        logger.warning("%s", warning)


def _shown(name: str, value: object) -> str:
    if name == "CHAT_TEMPLATE" and isinstance(value, str) and "{" in value:
        return f"<a template of {len(value)} characters>"  # it may hold a system prompt
    masked = _masked(name, value)
    text = masked if isinstance(masked, str) and masked.isprintable() else json.dumps(masked)
    return shorten(mask_secrets(text), _LONGEST_VALUE)


def _masked(name: str, value: object) -> object:
    if isinstance(value, SecretStr):
        return MASK
    if isinstance(value, dict):
        return {key: _masked(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(name, item) for item in value]
    if isinstance(value, bool | int | float | None):
        return value
    return shown(name, str(value))
