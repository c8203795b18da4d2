"""Reads the environment into one frozen, validated `Settings`. Start reading at load.py."""

from vllm_worker.settings.argv import to_argv
from vllm_worker.settings.load import (
    DEFAULT_LOCAL_MODEL,
    check_listener,
    flags_despite_faults,
    load_settings,
)
from vllm_worker.settings.log import log_settings
from vllm_worker.settings.model import Settings

__all__ = [
    "DEFAULT_LOCAL_MODEL",
    "Settings",
    "check_listener",
    "flags_despite_faults",
    "load_settings",
    "log_settings",
    "to_argv",
]
