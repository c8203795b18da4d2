"""Builds the Worker around a started engine, with its status route and its pool of adapters."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_worker import __version__
from vllm_worker.jobs import JobContext
from vllm_worker.jobs.routes import INFERENCE_ROUTES
from vllm_worker.privacy.secrets import MASK
from vllm_worker.serving.adapter_pool import AdapterPool
from vllm_worker.serving.worker import Worker
from vllm_worker.settings import Settings
from vllm_worker.startup.cluster import Cluster
from vllm_worker.startup.models.model_files import Models, access_for
from vllm_worker.startup.models.preparation import Files
from vllm_worker.startup.parsers import Parsers
from vllm_worker.startup.phases import Phases
from vllm_worker.store.adapter_sources import AdapterSources, Base
from vllm_worker.system.environment import is_switched_on
from vllm_worker.vllm_facts.facts import Facts
from vllm_worker.vllm_facts.flag_names import FlagName

if TYPE_CHECKING:
    from vllm_worker.engine.async_engine import Engine


def assemble_worker(
    settings: Settings,
    facts: Facts,
    flags: Mapping[str, object],
    files: Files,
    engine: "Engine",
    cluster: Cluster,
    phases: Phases,
    parsers: Parsers,
) -> Worker:
    served, *aliases = settings.flags[FlagName.SERVED_MODEL_NAME]
    description = {
        "version": __version__,
        "vllm_version": facts.vllm_version,
        "model": served,
        "context_length": engine.context_length,
        "vocabulary_size": engine.vocabulary_size,
        "routes": sorted(engine.routes.keys() & INFERENCE_ROUTES),
        "has_chat_template": files.models.has_chat_template,
        "files": _for_callers(files.models.report, (served, *aliases)),
        FlagName.TOOL_CALL_PARSER: parsers.tools or flags.get(FlagName.TOOL_CALL_PARSER),
        FlagName.REASONING_PARSER: flags.get(FlagName.REASONING_PARSER),
    }

    async def status() -> dict[str, object]:
        timing = {"seconds": round(phases.total, 2), "phases": phases.seconds}
        return worker.status() | {"startup": timing | {"cache": files.cache_state}}

    engine.add_route("/worker/status", status)
    if parsers.tools:
        engine.parse_tool_calls(parsers.tools)
    adapters = [adapter["name"] for adapter in settings.flags.get(FlagName.LORA_MODULES, ())]
    context = JobContext(
        served_model=served,
        other_models=(*aliases, *adapters),
        has_adapters=bool(settings.flags.get(FlagName.ENABLE_LORA)),
        routes=engine.routes,
        facts=facts,
        native_stream_format=settings.native_stream_format,
        raw_openai_output=settings.raw_openai_output,
        allowed_routes=settings.allowed_routes,
        has_chat_template=files.models.has_chat_template,
        context_length=engine.context_length,
        limits=settings.limits,
        allows_transfers=settings.allow_transfer_params,
        no_tools_because=parsers.no_tools_because,
        allows_background=is_switched_on(settings.variables, "VLLM_ENABLE_RESPONSES_API_STORE"),
    )
    pool = _adapter_pool(settings, flags, files.models, engine)
    worker = Worker(settings, engine, context, description, cluster.lost_node, pool)
    cluster.on_node_lost(worker.lose_engine)
    return worker


def _for_callers(report: Mapping[str, Any], served_names: Sequence[str]) -> dict[str, object]:
    """A repo, bucket or folder is named only if callers know the model by that name anyway."""
    models = [
        {"name": entry["name"] if entry["name"] in served_names else MASK}
        | {key: entry[key] for key in ("role", "revision", "commit", "from_cache", "sources")}
        for entry in report["models"]
    ]
    return {"commit": report["commit"], "models": models}


def _adapter_pool(
    settings: Settings, flags: Mapping[str, Any], models: Models, engine: "Engine"
) -> AdapterPool | None:
    if not settings.lora_sources:
        return None
    names = [entry["name"] for entry in models.report["models"] if entry["role"] == "model"]
    hub_ids = [name for name in names if not name.startswith("/") and "://" not in name]
    if hub_ids:
        hub_ids += settings.flags[FlagName.SERVED_MODEL_NAME]
    base = Base(hub_ids, flags[FlagName.MAX_LORA_RANK])
    sources = AdapterSources(settings.lora_sources, access_for(settings), base)
    return AdapterPool(sources, engine.adapters, settings.local_cache_dir)
