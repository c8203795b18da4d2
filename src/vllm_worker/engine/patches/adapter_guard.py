"""Adds an adapter to every rank or to none. All of vLLM's ways of loading an adapter end here.

Each rank first reads and checks the adapter, in hooks/worker_extension.py. A rank returns its
refusal and never raises it: after an exception, vLLM leaves the other ranks' replies in their
queues, where later calls would read them as their own.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from vllm_worker.engine.adapter_fit.refusal import Refusal
from vllm_worker.engine.patches.replacing import replace

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest


@dataclass(frozen=True)
class Verdict:
    """What one rank says about an adapter."""

    refusal: Refusal | None = None
    placed: set[str] = field(default_factory=set)  # the modules that this rank has a place for
    strays: dict[str, Refusal] = field(default_factory=dict)  # the others, and why


class Executor(Protocol):
    """`vllm.v1.executor.abstract:Executor`, which calls a method on the worker of each rank."""

    def collective_rpc(self, method: str, *, args: tuple[object, ...] = ()) -> list[Verdict]: ...
    def remove_lora(self, lora_id: int) -> bool: ...


def install() -> None:
    replace("adapter_guard", {"Executor.add_lora": lambda _: add_adapter}, at_import=True)


def add_adapter(executor: Executor, request: "LoRARequest") -> bool:
    refusal = _ask_all_ranks(executor, "read_adapter", request)
    if refusal:
        executor.collective_rpc("discard_pending_adapter")
        raise ValueError(refusal.text(request.lora_name))
    refusal = _ask_all_ranks(executor, "add_pending_adapter", request)
    if refusal:
        executor.remove_lora(request.lora_int_id)
        raise ValueError(refusal.text(request.lora_name))
    return True


def _ask_all_ranks(executor: Executor, method: str, request: "LoRARequest") -> Refusal | None:
    verdicts = executor.collective_rpc(method, args=(request,))
    refusals = [verdict.refusal for verdict in verdicts if verdict.refusal]
    # A stage of a pipeline has only some of the layers, so one rank with a place is enough.
    placed = {name for verdict in verdicts for name in verdict.placed}
    for verdict in verdicts:
        refusals += [why for name, why in verdict.strays.items() if name not in placed]
    return refusals[0] if refusals else None
