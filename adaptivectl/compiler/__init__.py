"""Turns JAX functions into native code for processors and GPUs. Knows nothing about ODEs."""

from .graph._coupling import Coupling, coupling
from .graph._lowering import scan_layout, subroutine
from .graph._nodes import Unsupported
from .graph._rings import Ring, in_rings, without_rings
from .graph._sparsity import as_derivative, sparse
from .targets._cache import cache_compiled_code, remembered
from .targets._program import Program
from .targets.ptx._census import Census
from .targets.ptx._cuda import JOBS_AT_ONCE, Gpu, gpus
from .targets.ptx._kernel import Counting, GpuJob, GpuKernel, disagreement
from .targets.ptx._rows import Formula, Recipe
from .targets.simd._kernel import Kernel
from .targets.simd._lockstep import Lockstep
