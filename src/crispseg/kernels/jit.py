"""The decorators that compile kernels with the project's Numba options."""

import os
import sys
import threading
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, override

import numba
from numba.core import event

from crispseg.kernels.disk_cache import KernelCache, get_cache_directory

_njit: Any = numba.njit

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_lock = threading.Lock()


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return _njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


class Kernel:
    """A function that Python calls, compiled on first use and cached on disk.

    Call it directly if its argument types never vary. Otherwise select a variant: `kernel[dtype](...)`. Each variant
    has its own cache files, because Numba can confuse signatures that two processes save concurrently.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__doc__ = function.__doc__
        self.variants: dict[Hashable, Any] = {}

    def __call__(self, *args: Any) -> Any:
        return self[""](*args)

    def __getitem__(self, variant: Hashable) -> Any:
        if variant not in self.variants:
            with _lock:
                self.variants.setdefault(variant, self._create_dispatcher(variant))
        return self.variants[variant]

    def _create_dispatcher(self, variant: Hashable) -> Any:
        function_copy = FunctionType(self._function.__code__, self._function.__globals__)
        function_copy.__qualname__ = f"{self._function.__name__}_{variant}"
        dispatcher = _njit(function_copy, **_OPTIONS)
        # The hook scans every installed package for Numba extensions, which no kernel uses.
        dispatcher._compilation_chain_init_hook = lambda: None
        if directory := get_cache_directory():
            dispatcher._cache = KernelCache(function_copy, directory)
        return dispatcher


kernel = Kernel


class _CompileNotice(event.Listener):
    """Prints one notice about the first call's compilation time, if stderr is a terminal."""

    shown = False

    @override
    def on_start(self, compile_event: Any) -> None:
        if self.shown or not str(compile_event.data["dispatcher"].py_func.__module__).startswith("crispseg."):
            return
        self.shown = True
        if sys.stderr is not None and sys.stderr.isatty():
            hint = "Later runs reuse them." if get_cache_directory() else "Set CRISPSEG_CACHE to cache them."
            print(f"crispseg is compiling its kernels for this CPU, which takes a few seconds. {hint}", file=sys.stderr)

    @override
    def on_end(self, compile_event: Any) -> None:
        pass


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


_notice = _CompileNotice()
event.register("numba:compile", _notice)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_lock)
