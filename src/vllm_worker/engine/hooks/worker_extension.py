"""The class that vLLM mixes into the worker of each rank (--worker-extension-cls).

vLLM looks it up in each process that holds a part of the model, after it has loaded all plugins and
before it loads the model. --worker-cls is left to the owner and to vLLM's platform.
"""

import functools
import logging
from typing import TYPE_CHECKING

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_worker.engine import plugin
from vllm_worker.engine.adapter_fit.refusal import MERGE, Refusal
from vllm_worker.engine.child_faults import Cause
from vllm_worker.engine.hooks.class_names import base_named_by, qualified_name
from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.adapter_guard import Verdict
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature
from vllm_worker.engine.protocols import AdapterReader

if TYPE_CHECKING:
    from collections.abc import Callable

    from vllm.config import VllmConfig
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest

logger = logging.getLogger(__name__)


def name_of_extension(owners_extension: str) -> str:
    return qualified_name(__name__, owners_extension)


def __getattr__(attribute: str) -> type:
    base = base_named_by(attribute)
    plugin.require_loaded()
    from vllm_worker.engine.hooks.loaders import register_loaders

    register_loaders()
    return _extending(base) if base else WorkerExtension


@functools.cache
def _extending(base: str) -> type:
    return type("WorkerExtension", (WorkerExtension, resolve_obj_by_qualname(base)), {})


class WorkerExtension:
    """What the worker asks of one rank. patches/adapter_guard.py adds an adapter in these steps."""

    # vLLM's worker has these three.
    vllm_config: "VllmConfig"
    model_runner: object
    add_lora: "Callable[[LoRARequest], bool]"

    pending_adapter: "LoRAModel | None" = None
    _checks_adapters = False

    def has_cuda_graphs(self) -> bool:
        return bool(self.vllm_config.compilation_config.cudagraph_mode)

    def read_adapter(self, request: "LoRARequest") -> Verdict:
        try:
            reader = self._adapter_reader()
            if not self._checks_adapters:
                _check_what_is_read_by(reader)
                self._checks_adapters = True
            lora = self.pending_adapter = reader._load_adapter(request)
        except Exception as error:
            return _refused(error)
        return Verdict(None, lora.placed, lora.strays)

    def discard_pending_adapter(self) -> None:
        self.pending_adapter = None

    def add_pending_adapter(self, request: "LoRARequest") -> Verdict:
        lora, self.pending_adapter = self.pending_adapter, None
        makers = {"WorkerLoRAManager._load_adapter": lambda _: lambda request: lora}
        try:
            live = {"WorkerLoRAManager": self._adapter_reader()}
            with replace("adapter_read_once", makers, on=live):
                self.add_lora(request)
        except Exception as error:
            return _refused(error)
        return Verdict()

    def _adapter_reader(self) -> AdapterReader:
        reader: AdapterReader | None = getattr(self.model_runner, "lora_manager", None)
        if reader is None:
            raise Refusal("LoRA is turned off.", "Set ENABLE_LORA=true on the endpoint.")
        return reader


def _check_what_is_read_by(reader: AdapterReader) -> None:
    """This is never undone, since vLLM reads an adapter again whenever that has left its memory."""
    from vllm_worker.engine.adapter_fit.loader import checking_loader

    replace(
        "adapter_fit",
        {"WorkerLoRAManager._lora_model_cls": lambda _: checking_loader(reader._adapter_manager)},
        on={
            "WorkerLoRAManager": reader,
            "LoRAModelManager": getattr(reader, "_adapter_manager", None),
        },
    )
    missing_names.require(Feature.ADAPTERS)


def _refused(error: Exception) -> Verdict:
    if isinstance(error, Refusal):
        return Verdict(error)
    logger.warning("vLLM could not load an adapter", exc_info=error)
    return Verdict(Refusal(Cause.of(error).text[:1000], MERGE))
