"""A differentiable sandbox for adaptive control."""

import os
import sys

import lazy_loader

# High-gain loops are wrong or hang in float32, and a scoped switch would break a caller's
# `jit` and `grad`. JAX reads the variable on import, which keeps this import light.
if "JAX_ENABLE_X64" not in os.environ:
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", True)
    else:
        os.environ["JAX_ENABLE_X64"] = "1"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
