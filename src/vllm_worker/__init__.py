"""A serverless vLLM worker for RunPod. docs/handlers.md shows how these names are used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_worker.api import annotate, generate, handler, stream
    from vllm_worker.errors import WorkerError
    from vllm_worker.modes.launch import start

__version__ = "0.2.0"
__all__ = ["WorkerError", "annotate", "generate", "handler", "start", "stream"]

_MODULES = {"WorkerError": "errors", "start": "modes.launch"}


def __getattr__(name: str) -> object:
    # Loaded on first use, as every command and every process of the engine imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}")
    return globals().setdefault(name, getattr(module, name))
