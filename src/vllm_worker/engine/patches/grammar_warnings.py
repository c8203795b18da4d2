"""Silences xgrammar's warnings, which quote a job's regex or schema.

Its C++ writes them to std::cerr, past any logger, and has no switch. That stream is shut only
while a grammar is read, since torch reports a GPU's faults on it. Python's stderr is another.
"""

import ctypes
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

from vllm_worker.engine.patches.import_hooks import patch_module
from vllm_worker.privacy.tracebacks import may_log_jobs

_GOOD, _BAD = 0, 1


class _ErrorStream:
    def __init__(self) -> None:
        library = ctypes.CDLL("libstdc++.so.6")
        stream = ctypes.c_void_p.in_dll(library, "_ZSt4cerr")
        # Its state is in a virtual base, whose offset the C++ ABI keeps 3 words before the vtable.
        offset = ctypes.c_ssize_t.from_address((stream.value or 0) - 3 * ctypes.sizeof(stream))
        clear = library._ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate
        base = ctypes.c_void_p(ctypes.addressof(stream) + offset.value)
        self._set_state = functools.partial(clear, base)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._readers = threading.Lock(), 0
        self._set_state(_GOOD)

    def shut_during(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def quiet(*args: Any, **options: Any) -> Any:
            self._count(1)
            try:
                return function(*args, **options)
            finally:
                self._count(-1)

        return quiet

    def _count(self, change: int) -> None:
        with self._lock:
            self._readers += change
            self._set_state(_BAD if self._readers else _GOOD)


@functools.cache
def install() -> None:
    if not may_log_jobs():
        patch_module("xgrammar", _patch)


def _patch(xgrammar: Any) -> None:
    stream = _ErrorStream()
    for owner, prefix in ((xgrammar.Grammar, "from_"), (xgrammar.GrammarCompiler, "compile_")):
        for name in [name for name in vars(owner) if name.startswith(prefix)]:
            quiet = stream.shut_during(getattr(owner, name))
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            setattr(owner, name, staticmethod(quiet) if is_static else quiet)
