"""The on-disk cache of compiled kernels.

Numba's own cache misses changes to a callee or a constant in another file. It also writes an index
before the data, so a power loss or a concurrent writer can pair a signature with the wrong code.
Here each signature has one self-validating file, and any invalid file is a cache miss.
"""

import hashlib
import importlib
import pickle
import sys
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache, _cache_log
from numba.core.runtime import rtsys
from numba.extending import is_jitted

HEADER_BYTES = 36  # A SHA-256 fingerprint and a CRC-32.


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Stores a kernel's machine code in the directory that Numba selects for its cache."""

    def __init__(self, kernel: Any) -> None:
        """Raises RuntimeError if no cache directory is writable."""
        super().__init__(kernel.py_func)
        self._kernel = kernel

    def load_overload(self, signature: Sequence[Any], target_context: Any) -> Any:
        """Return the compilation result for `signature`, or None if no valid one is stored."""
        path = self._get_path(signature)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[HEADER_BYTES:]
        if content[:HEADER_BYTES] != self._compute_header(signature, payload):
            return None
        # Machine code needs only the runtime, and for string hashes the symbols of one module.
        # Numba's `refresh` would import every lowering rule and SciPy's BLAS, to compile.
        if b"_numba_hashsecret" in payload:
            importlib.import_module("numba.cpython.hashing")
        rtsys.initialize(target_context)
        _cache_log("[cache] data loaded from %r", str(path))
        return self._impl.rebuild(target_context, pickle.loads(payload))

    def save_overload(self, signature: Sequence[Any], result: Any) -> None:
        """Store the compilation `result` atomically. A full or read-only disk is not an error."""
        if not self._impl.check_cachable(result):
            return
        payload = serialize.dumps(self._impl.reduce(result))
        path = self._get_path(signature)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            try:
                temporary_path.write_bytes(self._compute_header(signature, payload) + payload)
                temporary_path.replace(path)
                _cache_log("[cache] data saved to %r", str(path))
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, signature: Sequence[Any]) -> Path:
        """Return the file for `signature` on this processor model."""
        target = self._kernel.targetctx.codegen().magic_tuple()
        key = hashlib.sha256(f"{tuple(signature)}{target}".encode()).hexdigest()[:16]
        module_name = self._kernel.__module__.rpartition(".")[2]
        return Path(self.cache_path, f"{module_name}.{self._kernel.__name__}.{key}.nbc")

    def _compute_header(self, signature: Sequence[Any], payload: bytes) -> bytes:
        """Return a fingerprint of every input of the compiler, and a checksum of `payload`."""
        inputs = sys.version_info[:2], numba.__version__, np.__version__, self._kernel, *signature
        description = "\n".join(_describe_value(inputs, (), set()))
        return hashlib.sha256(description.encode()).digest() + zlib.crc32(payload).to_bytes(4)


def _describe_value(value: Any, names: Sequence[str], visited: set[object]) -> Iterator[str]:
    """Yield text that changes with anything in `value` that Numba compiles into machine code.

    `names` are the attributes that the referring code may read from a module.
    """
    children: Sequence[object] = ()
    match value:
        case _ if is_jitted(value):
            options = value.targetoptions
            yield repr(
                sorted((k, sorted(v) if isinstance(v, set) else v) for k, v in options.items())
            )
            children = [value.py_func]
        case FunctionType() if value not in visited and not _is_library(value.__module__):
            visited.add(value)
            names = _list_names(value.__code__)
            children = [
                (value.__module__, value.__code__, value.__defaults__),
                *(cell.cell_contents for cell in value.__closure__ or ()),
                *(value.__globals__.get(name) for name in names),
            ]
        case ModuleType() if (value, names) not in visited and not _is_library(value.__name__):
            visited.add((value, names))
            children = [vars(value).get(name) for name in names]
        case CodeType():
            children = value.co_code, value.co_names, value.co_varnames, value.co_consts
        case numba.types.BaseTuple():
            children = getattr(value, "instance_class", None), *value.types
        case tuple():
            yield f"{len(value)} {getattr(value, '_fields', '')}"
            children = value
        case type():  # A named tuple, an enumeration or a scalar type.
            yield f"{value} {getattr(value, '_fields', '')} {getattr(value, '__members__', '')}"
        case np.ndarray():
            children = value.dtype, value.shape, value.tobytes()
        case frozenset():
            children = sorted(value, key=repr)
        case None | int() | float() | str() | bytes() | slice() | np.generic() | np.dtype():
            yield repr(value)
    for child in children:
        yield from _describe_value(child, names, visited)


def _list_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.co_names + tuple(name for child in nested for name in _list_names(child))


def _is_library(module_name: str) -> bool:
    """Return whether the versions of Python, Numba and NumPy determine the module's contents."""
    package_name = module_name.partition(".")[0]
    return package_name in ("numba", "numpy") or package_name in sys.stdlib_module_names
