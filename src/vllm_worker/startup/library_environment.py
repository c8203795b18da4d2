"""The variables that vLLM and the other libraries must find, worked out from the settings."""

from vllm_worker.engine.device import Device
from vllm_worker.engine.patches.spare_places import SHARES_ENGINE
from vllm_worker.engine.variables import PICTURE_LIMIT, engine_variables
from vllm_worker.privacy.tracebacks import LOGS_REQUESTS
from vllm_worker.serving.tracing import collector_in
from vllm_worker.settings import Settings
from vllm_worker.startup.compile_cache.cache import StartupCache
from vllm_worker.store import Places, writable_environment
from vllm_worker.system import environment
from vllm_worker.system.logs import quiet_the_libraries
from vllm_worker.vllm_facts.flag_names import FlagName


def prepare_for_store(settings: Settings, places: Places) -> None:
    """The Hub's client reads these when it is imported, and its Xet part writes logs."""
    changes: dict[str, str | None] = dict.fromkeys(settings.engine_env_removals)
    changes |= writable_environment(places, settings.variables)
    if settings.hf_token:
        changes["HF_TOKEN"] = settings.hf_token.get_secret_value()
    environment.write(changes)


def prepare_for_engine(settings: Settings, device: Device, cache: StartupCache) -> None:
    defaults = engine_variables(settings.flags, on_cpu=device.is_cpu) | PICTURE_LIMIT
    defaults |= quiet_the_libraries()
    collector = collector_in(settings.variables)
    if collector:  # vLLM reads only this variable for the protocol
        defaults["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = collector[1]
    logs_requests = settings.flags.get(FlagName.ENABLE_LOG_REQUESTS)
    if not logs_requests:
        defaults["LLGUIDANCE_LOG_LEVEL"] = "0"  # it prints parts of a grammar, past any logger
    unset = {name: value for name, value in defaults.items() if name not in settings.variables}
    shares = {SHARES_ENGINE: None if FlagName.SCHEDULING_POLICY in settings.flags else "1"}
    logs = {LOGS_REQUESTS: "1" if logs_requests else None}
    environment.write({**unset, **shares, **logs, **cache.environment(settings.variables)})
