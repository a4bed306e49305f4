"""Turns JAX functions into native SIMD code. Knows nothing about ODEs."""

from ._cache import cache_compiled_code
from ._graph import Unsupported
from ._kernel import Iteration, Kernel
from ._lowering import scan_layout, subroutine
from ._sparsity import as_derivative, sparse

__all__ = [
    "Iteration",
    "Kernel",
    "Unsupported",
    "as_derivative",
    "cache_compiled_code",
    "scan_layout",
    "sparse",
    "subroutine",
]
