"""Adds an adapter whole on every rank, or on none. Each way of loading one ends here.

A rank returns its refusal and never raises it: at an exception, vLLM leaves the other ranks'
replies in their queues, where later calls would read them as their own.
"""

import functools
import logging
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.engine.adapter_fit.refusal import MERGE, Refusal
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.patches.import_hooks import patch_module

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Verdict:
    refusal: Refusal | None = None
    placed: set[str] = field(default_factory=set)
    strays: dict[str, Refusal] = field(default_factory=dict)


@functools.cache
def install() -> None:
    patch_module("vllm.v1.executor.abstract", _guard)


def _guard(module: Any) -> None:
    module.Executor.add_lora = add_adapter


def add_adapter(executor: Any, request: Any) -> bool:
    refusal = _refusal_in(executor.collective_rpc(_read, args=(request,)))
    if refusal:
        executor.collective_rpc(_discard)
    elif refusal := _refusal_in(executor.collective_rpc(_add, args=(request,))):
        executor.remove_lora(request.lora_int_id)
    if refusal:
        raise ValueError(refusal.text(request.lora_name))
    return True


def _refusal_in(verdicts: list[_Verdict]) -> Refusal | None:
    refusals = [verdict.refusal for verdict in verdicts if verdict.refusal]
    # A stage of a pipeline has only some of the layers.
    placed = {name for verdict in verdicts for name in verdict.placed}
    refusals += [
        why for each in verdicts for name, why in each.strays.items() if name not in placed
    ]
    return refusals[0] if refusals else None


def _read(worker: Any, request: Any) -> _Verdict:
    try:
        from vllm_worker.engine.adapter_fit.loader import checking_loader

        manager = getattr(worker.model_runner, "lora_manager", None)
        if manager is None:
            raise Refusal("LoRA is turned off.", "Set ENABLE_LORA=true on the endpoint.")
        if not hasattr(manager, "pending_adapter"):
            # It stays, since vLLM reads an adapter again whenever that has left its memory.
            manager._lora_model_cls = checking_loader(manager._adapter_manager)
            manager.pending_adapter = None
        lora = manager.pending_adapter = manager._load_adapter(request)
        return _Verdict(None, lora.placed, lora.strays)
    except Exception as error:
        return _refused(error)


def _discard(worker: Any) -> None:
    manager: Any = getattr(worker.model_runner, "lora_manager", None)
    if hasattr(manager, "pending_adapter"):
        manager.pending_adapter = None


def _add(worker: Any, request: Any) -> _Verdict:
    manager = worker.model_runner.lora_manager
    lora, manager.pending_adapter = manager.pending_adapter, None
    manager._load_adapter = lambda _: lora  # so that the file is read once
    try:
        worker.add_lora(request)
    except Exception as error:
        return _refused(error)
    finally:
        del manager._load_adapter
    return _Verdict()


def _refused(error: Exception) -> _Verdict:
    if isinstance(error, Refusal):
        return _Verdict(error)
    logger.warning("vLLM could not load an adapter", exc_info=error)
    return _Verdict(Refusal(Cause.of(error).text[:1000], MERGE))
