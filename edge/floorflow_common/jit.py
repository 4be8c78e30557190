"""The Numba decorators with which every kernel is compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba

from .kernel_cache import KernelCache


def jit_kernel[**P, R](
    function: Callable[P, R], *, fastmath: frozenset[str] = frozenset()
) -> Callable[P, R]:
    """Compile `function` on first use, and cache it on disk so that this happens once per install.

    Kernels release the GIL, so a thread pool runs them in parallel.
    """
    # A called kernel is optimized twice: alone, and again as a copy in its caller. A process that
    # compiles them runs the first, and one that loads the cache runs the second. With `fastmath`
    # the two round differently, so such a kernel is always inlined, which leaves only the copy.
    kernel = numba.njit(
        function,
        nogil=True,
        error_model="numpy",
        fastmath=set(fastmath),
        forceinline=bool(fastmath),
    )
    if kernel is not function:  # With NUMBA_DISABLE_JIT, it is the plain function.
        with suppress(RuntimeError):  # No cache directory is writable.
            kernel._cache = KernelCache(kernel)
    return cast("Callable[P, R]", kernel)


def jit_reduction_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Compile a kernel whose floating-point sums may be reordered, as vectorization requires."""
    return jit_kernel(function, fastmath=frozenset({"reassoc", "contract", "nsz"}))
