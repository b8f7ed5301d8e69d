"""The on-disk cache of compiled kernels. A damaged entry is recompiled, and a failed write is ignored."""

import hashlib
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, override

import numba
from llvmlite.binding import parse_assembly
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from platformdirs import user_cache_path

_config: Any = numba.config


@cache
def get_cache_directory() -> Path | None:
    """Return a directory that only this user can write to, or None. Cache files are pickles, so this is required."""
    # Numba checks only the file that defines a kernel, not the files whose code it inlines.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(os.environ.get("CRISPSEG_CACHE") or user_cache_path("crispseg"))
    directory = root / f"kernels-{hashlib.sha256(sources).hexdigest()[:16]}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    status = directory.stat()
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return directory


class _MachineCodeSerializer(CompileResultCacheImpl):
    """Omits what only linking into another compiled function needs. Loading that takes longer than the machine code."""

    @override
    def reduce(self, cres: Any) -> tuple[Any, ...]:
        (name, kind, (object_code, _)), *fields, environments = super().reduce(cres)
        # The loader reads only the names of the defined symbols from the bitcode.
        symbols = parse_assembly(f'@"{cres.fndesc.llvm_cpython_wrapper_name}" = global i8 0')
        library = name, kind, (object_code, symbols.as_bitcode())
        # Each environment imports the module of an inlined function.
        return library, *fields, tuple(environment for environment in environments if environment.consts)


class KernelCache(FunctionCache):
    """Numba's cache for one function, stored in `directory`. Construction is not thread-safe."""

    _impl_class = _MachineCodeSerializer

    def __init__(self, function: Callable[..., Any], directory: Path) -> None:
        previous_directory, _config.CACHE_DIR = _config.CACHE_DIR, str(directory)
        try:
            super().__init__(function)
        finally:
            _config.CACHE_DIR = previous_directory
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    @override
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports all of Numba's implementations and SciPy, which only compilation needs.
        rtsys.initialize(target_context)
        with suppress(OSError):
            return self._load_overload(sig, target_context)
        return None

    @override
    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk must not stop a kernel that is already compiled.
            super().save_overload(sig, data)


class _VerifiedCacheFile(IndexDataCacheFile):
    """Adds a checksum, because damaged machine code can be a valid pickle and crash the process when it runs.

    Unpickling damaged bytes can raise almost any exception, so every exception counts as a cache miss.
    """

    @override
    def save(self, key: Any, data: Any) -> None:
        payload = dumps(data)
        super().save(key, (zlib.crc32(payload), payload))

    @override
    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if zlib.crc32(payload) == checksum:
                return pickle.loads(payload)
        return None

    @override
    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            index = super()._load_index()
            # Data files are numbered consecutively, so any other name indicates damage.
            if set(index.values()) == {self._data_name(number + 1) for number in range(len(index))}:
                return index
        return {}
