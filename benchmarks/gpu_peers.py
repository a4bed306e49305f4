"""Peers on a GPU. Like those in `peers.py`, each takes the initial states, the end time and a
relative tolerance, and returns the final states on the host.
"""

import re

import diffrax
import numpy as np
from equations import compiled
from peers import scalar_namespace

# Dormand-Prince with one run to a thread, written out so that every number stays in a register.
_KERNEL = """
def kernel(states, t1, rtol):
    run = cuda.grid(1)
    if run >= states.shape[1]:
        return
    y, trial = cuda.local.array(size, real), cuda.local.array(size, real)
    {rates}
    for i in range(size):
        y[i] = states[i, run]
    t, h = real(0), real(1e-3)
    field(t, y, k0)
    while t < t1 and t + h > t:
        h = min(h, t1 - t)
{stages}
        error = square = real(0)
        for i in range(size):
            allowed = rtol * (real(0.01) + max(abs(y[i]), abs(trial[i])))
            share = np.float32(h * ({error})) / np.float32(allowed)
            error += share * share
        if error <= real(size):
            t += h
            for i in range(size):
                y[i], k0[i] = trial[i], k6[i]
            for i in range({states}):
                square += y[i] * y[i]
            if square > real({escape}):
                break
        growth = np.float32(0.9) * fast_powf(np.float32(error) / np.float32(size), np.float32(-0.1))
        h *= min(np.float32(10), max(np.float32(0.2), growth))
    for i in range(size):
        states[i, run] = y[i]
"""
_STAGE = """\
        for i in range(size):
            trial[i] = y[i] + h * ({total})
        field(t + real({node}) * h, trial, k{stage})"""


def numba_cuda_source(equations):
    def total(weights):
        return " + ".join(f"real({float(w)!r}) * k{j}[i]" for j, w in enumerate(weights) if w)

    tableau = diffrax.Dopri5.tableau
    stages = enumerate(zip(tableau.a_lower, tableau.c, strict=True), 1)
    return _KERNEL.format(
        rates="; ".join(f"k{j} = cuda.local.array(size, real)" for j in range(7)),
        stages="\n".join(_STAGE.format(total=total(a), node=c, stage=j) for j, (a, c) in stages),
        error=total(tableau.b_error),
        states=equations.states,
        escape=equations.case.escape**2,
    )


def with_numba_cuda(equations, precision="float64"):
    """The step is chosen in float32, and memory on both sides is kept from call to call."""
    np.row_stack = np.vstack  # numba-cuda still asks for what NumPy 2.5 removed
    from numba import cuda
    from numba.cuda.libdevice import fast_powf

    real = getattr(np, precision)
    device = cuda.jit(device=True, fastmath=precision == "float64")
    typed = re.sub(r"\((-?[\d.][\d.e+-]*)\)", r"real(\1)", equations.source())
    field = device(compiled(typed, scalar_namespace(device) | {"real": real}))
    scope = {"cuda": cuda, "np": np, "real": real, "size": equations.size, "field": field}
    exec(numba_cuda_source(equations), scope := scope | {"fast_powf": fast_powf})
    kernel, kept = cuda.jit(scope["kernel"], fastmath=precision == "float64"), {}

    def solve(y0, t1, rtol):
        if kept.get("given") is not y0:
            host = cuda.pinned_array(y0.shape[::-1], real)
            host[:] = y0.T
            ends, states = cuda.pinned_array_like(host), cuda.device_array_like(host)
            kept.update(given=y0, host=host, ends=ends, states=states)
        kept["states"].copy_to_device(kept["host"])
        kernel[-(-len(y0) // 128), 128](kept["states"], real(t1), real(rtol))
        return kept["states"].copy_to_host(kept["ends"]).T

    return solve
