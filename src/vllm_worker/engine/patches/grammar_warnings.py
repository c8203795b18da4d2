"""Silences xgrammar's warnings, which quote a job's regex or schema.

xgrammar's C++ code writes them to std::cerr, where no logger sees them, and has no switch for that.
We shut that stream only while a grammar is read, because torch reports a GPU's faults on it.
Python's sys.stderr is not affected.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

from vllm_worker.engine.patches.replacing import replace
from vllm_worker.privacy.tracebacks import may_log_jobs

_READERS = (
    "Grammar.from_ebnf",
    "Grammar.from_json_schema",
    "Grammar.from_lark",
    "Grammar.from_regex",
    "Grammar.from_structural_tag",
    "XgrammarBackend.compile_grammar",
)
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

    def shut_during(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def quiet(*args: object, **options: object) -> object:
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


def install() -> None:
    if not may_log_jobs():
        replace("grammar_warnings", dict.fromkeys(_READERS, _quiet), at_import=True)


def _quiet(function: Callable[..., object]) -> Callable[..., object]:
    return _error_stream().shut_during(function)


@functools.cache
def _error_stream() -> _ErrorStream:
    return _ErrorStream()
