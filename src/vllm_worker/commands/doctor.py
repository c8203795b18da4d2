"""`vllm-worker doctor`: reports where a model's files are and what is wrong with them.

It downloads no model and changes no cache.
"""

import argparse
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any

from vllm_worker.commands.doctor_parsers import parsers_report
from vllm_worker.commands.doctor_prompts import prompt_notes
from vllm_worker.engine.device import find_device
from vllm_worker.errors import WorkerError
from vllm_worker.privacy.secrets import mask_secrets
from vllm_worker.serving.handler_file import find_handler_file
from vllm_worker.serving.handler_trial import check_handler_file
from vllm_worker.settings import load_settings
from vllm_worker.startup.models.inventories import Surveyed, check_it_can_run, survey_models
from vllm_worker.startup.models.model_files import open_store
from vllm_worker.store import Places, Store
from vllm_worker.store.cache.places import Cache
from vllm_worker.store.cache.snapshots import PLATFORM_LABEL, CachedRepo
from vllm_worker.store.inventory import Inventory
from vllm_worker.store.survey import with_promises
from vllm_worker.store.verdict import inventory_error, warnings_of
from vllm_worker.system import environment
from vllm_worker.system.disk import format_size, nearest_existing
from vllm_worker.vllm_facts.facts import facts_with_or_without_vllm

_FORMAT_VERSION = 1
Report = dict[str, Any]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-worker doctor",
        description="Show where a model's files are, and what is wrong. It changes nothing.",
        epilog="example: vllm-worker doctor /workspace/outputs",
    )
    parser.add_argument("model", nargs="?", help="a Hub id, folder or URI (default: MODEL_NAME)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    arguments = parser.parse_args(argv)
    report = _examine(
        {**environment.read(), **({"MODEL_NAME": arguments.model} if arguments.model else {})}
    )
    print(
        mask_secrets(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    )
    return 0 if report["ok"] else 1


def _examine(environ: dict[str, str]) -> Report:
    report: Report = {"format_version": _FORMAT_VERSION, "ok": False, "caches": [], "models": []}
    report["warnings"] = []
    try:
        facts = facts_with_or_without_vllm()
        settings = load_settings(environ, facts)
    except WorkerError as error:
        return {**report, "error": error.to_owners_dict()}
    store = open_store(settings)
    caches = list(store.places.caches)
    if store.places.platform_store:
        caches.append(Cache(PLATFORM_LABEL, store.places.platform_store))
    report["caches"] = [_cache(store.places, cache) for cache in caches]
    report["warnings"] = list(settings.warnings)
    try:
        surveyed = survey_models(store, settings, facts)
        report["models"] = [model for item in surveyed for model in _models(store, item)]
        if any(model["error"] for model in report["models"]):
            return {**report, "error": None}
        inventories = {
            p.wanted.key: with_promises(p.inventory)
            for p in surveyed
            if isinstance(p.inventory, Inventory)
        }
        device = find_device(settings.variables)
        check_it_can_run(settings, facts, inventories, device.gpus)
        handler_file = find_handler_file(None, environ)
        if handler_file:
            check_handler_file(handler_file)
        report["prompts"] = prompt_notes(settings, inventories)
        report["parsers"] = parsers_report(settings, facts, device, inventories)
    except WorkerError as error:
        return {**report, "error": error.to_owners_dict()}
    return {**report, "ok": True, "error": None}


def _cache(places: Places, cache: Cache) -> Report:
    writable = places.can_write(cache.root)
    return {
        "label": cache.label,
        "path": str(cache.root),
        "exists": os.path.isdir(cache.root),
        "writable": writable,
        "free_bytes": shutil.disk_usage(nearest_existing(cache.root)).free if writable else None,
        "takes_downloads": [cache] == places.writable_targets()[:1],
    }


def _models(store: Store, surveyed: Surveyed) -> list[Report]:
    wanted, inventory = surveyed.wanted, surveyed.inventory
    try:
        if isinstance(inventory, WorkerError):
            raise inventory
        return [_model(store, each) for each in (inventory, *store.survey_code(inventory).values())]
    except WorkerError as error:
        return [_entry(wanted.needs.role, wanted.name, error)]


def _entry(role: str, name: str, error: WorkerError | None) -> Report:
    return {
        "role": role,
        "name": name,
        "commit": None,
        "download_bytes": 0,
        **{key: [] for key in ("copies", "files", "faults", "warnings")},
        "error": error.to_owners_dict() if error else None,
    }


def _model(store: Store, inventory: Inventory) -> Report:
    faults = [str(fault) for fault in inventory.findings.faults] if inventory.files.copies else []
    inventory = with_promises(inventory)
    error = inventory_error(inventory) or store.lack_of_room(inventory)
    visible = sorted(inventory.files.names - inventory.findings.hidden)
    remote = inventory.remote
    files: list[Report] = [
        {"name": name, "source": holder.label, "path": str(holder.folder / name)}
        for name, holder in inventory.files.holders(visible).items()
    ]
    files += [{"name": f.name, "source": "download", "path": None} for f in inventory.missing]
    return {
        **_entry(inventory.needs.role, str(inventory.reference), error),
        "commit": inventory.commit,
        "download_bytes": sum(file.size for file in inventory.missing),
        "copies": CachedRepo(store.places, remote).describe_copies() if remote else [],
        "files": files,
        "faults": faults,
        "warnings": warnings_of(inventory),
    }


def _lines(report: Report) -> Iterator[str]:
    if report["caches"]:
        yield "Caches, in the order they are searched:"
    for cache in report["caches"]:
        state = "absent" if not cache["exists"] else "present" if cache["writable"] else "read-only"
        if cache["writable"] and (cache["exists"] or cache["takes_downloads"]):
            state += f", {format_size(cache['free_bytes'])} free"
        state += ", takes downloads" if cache["takes_downloads"] else ""
        yield f"  {cache['label']:<16}{cache['path']} ({state})"
    for model in report["models"]:
        yield ""
        yield f"{model['role']} {model['name']}" + (
            f" at {model['commit']}" if model["commit"] else ""
        )
        for copy in model["copies"]:
            refs = ", ".join(copy["refs"]) or "no ref"
            yield f"  copy in {copy['label']}: {copy['commit']} ({refs}), {copy['files']} files"
        width = max((len(file["name"]) for file in model["files"]), default=0)
        yield from (f"  {file['name']:<{width}}  {file['source']}" for file in model["files"])
        yield from (f"  fault: {fault}" for fault in model["faults"])
        yield from (f"  warning: {warning}" for warning in model["warnings"])
        if model["error"]:
            yield from _error_lines(model["error"])
        elif model["download_bytes"]:
            size = format_size(model["download_bytes"])
            yield f"A worker would fetch {size}. Fix: none needed; `vllm-worker fetch` does it now."
    yield from report.get("prompts", ())
    parsers = report.get("parsers")
    if parsers:
        tools, reasoning = parsers["tools"] or "none", parsers["reasoning"] or "none"
        yield f"tool parser: {tools}; reasoning parser: {reasoning}"
        yield from (f"  {note}" for note in parsers["notes"])
    yield from (f"warning: {warning}" for warning in report["warnings"])
    if report["ok"] and not any(model["download_bytes"] for model in report["models"]):
        yield "Ready to start."
    if report["error"]:
        yield from _error_lines(report["error"])


def _error_lines(error: Report) -> Iterator[str]:
    yield f"{error['code']}: {error['message']}"
    yield f"Fix: {error['hint']}"
