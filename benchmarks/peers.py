"""The peers, each at its best settings.

A peer is made from `Equations`, and called with the initial states, the end time and a relative
tolerance; the absolute one is a hundredth of that. It returns the final states. Peers look at
nothing on the way, so they do less than adaptivectl, which also finds each settling time.
"""

import functools
import math
import operator
import types

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
from equations import FUNCTIONS, compiled

COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "differ": operator.ne}


def scalar_namespace(wrap=lambda function: function):
    logic = {
        "select": lambda condition, yes, no: yes if condition else no,
        "both": lambda a, b: a != 0 and b != 0,
        "either": lambda a, b: a != 0 or b != 0,
    }
    functions = {name: getattr(math, name, abs) for name in FUNCTIONS}
    return functions | COMPARISONS | {name: wrap(function) for name, function in logic.items()}


def with_heyoka(equations, width=16):
    """Taylor's method on SIMD batches. Events and `fast_math` each slow it, so both are off."""
    import heyoka as hy

    def lifted(function):
        return lambda *args: function(*map(hy.expression, args))

    functions = {name: getattr(hy, name, None) for name in FUNCTIONS} | {
        "abs": lambda x: hy.relu(x) + hy.relu(-x),
        "pow": operator.pow,
        "select": hy.select,
        "both": lambda *args: hy.logical_and(args),
        "either": lambda *args: hy.logical_or(args),
        **{"lt": hy.lt, "le": hy.lte, "eq": hy.eq, "differ": hy.neq},
    }
    source = equations.source()
    y, rates = hy.make_vars(*(f"y{k}" for k in range(equations.size))), [0] * equations.size
    compiled(source, {name: lifted(f) for name, f in functions.items()})(hy.time, y, rates)
    system = list(zip(y, map(hy.expression, rates), strict=True))
    # Unrolled, a large system takes many minutes to compile.
    compact = source.count("\n") > 500

    @functools.cache
    def integrator(rtol):
        start = np.zeros((equations.size, width))
        return hy.taylor_adaptive_batch(system, start, tol=rtol, compact_mode=compact)

    def solve(y0, t1, rtol):
        taylor = integrator(rtol)
        batches = np.resize(y0, (math.ceil(len(y0) / width), width, equations.size))
        for batch in batches:
            taylor.state[:] = batch.T
            taylor.set_time(0.0)
            taylor.propagate_until(float(t1))
            batch[:] = taylor.state.T
        return batches.reshape(-1, equations.size)[: len(y0)]

    return solve


def numba_field(equations):
    import numba

    jit = numba.njit(fastmath=True, error_model="numpy")
    return jit(compiled(equations.source(), scalar_namespace(jit)))


def with_numba(equations):
    """A Dormand-Prince loop with its sizes fixed at compile time, which stops at `escape`."""
    import numba

    field, size, states = numba_field(equations), equations.size, equations.states
    escape = equations.case.escape
    tableau = diffrax.Dopri5.tableau
    a = np.array([np.pad(row, (0, 6 - len(row))) for row in tableau.a_lower])
    c, e = np.array(tableau.c), np.array(tableau.b_error)

    @numba.njit(fastmath=True, error_model="numpy")
    def solve(y0, t1, rtol):
        ends, k, trial = y0.copy(), np.zeros((7, size)), np.empty(size)
        for y in ends:
            t, h = 0.0, 1e-3
            field(t, y, k[0])
            while t < t1:
                h = min(h, t1 - t)
                for s in range(6):
                    for i in range(size):
                        total = 0.0
                        for j in range(6):
                            total += a[s, j] * k[j, i]
                        trial[i] = y[i] + h * total
                    field(t + c[s] * h, trial, k[s + 1])
                error = square = 0.0
                for i in range(size):
                    total = 0.0
                    for j in range(7):
                        total += e[j] * k[j, i]
                    error += (h * total / (rtol * (0.01 + max(abs(y[i]), abs(trial[i]))))) ** 2
                if error <= size:
                    t += h
                    for i in range(size):
                        y[i], k[0, i] = trial[i], k[6, i]
                    for i in range(states):
                        square += y[i] ** 2
                    if square > escape**2:
                        break
                h *= min(10.0, max(0.2, 0.9 * (error / size + 1e-30) ** -0.1))
        return ends

    return lambda y0, t1, rtol: solve(y0, float(t1), rtol)


def with_diffrax(equations, mapping="lax.map", solver=None):
    def escaped(t, y, args, **_):
        return jnp.sum(y[: equations.states] ** 2) > equations.case.escape**2

    def one(t1, rtol, y0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: equations.field(t, y)),
            solver or diffrax.Tsit5(),
            0.0,
            t1,
            None,
            y0,
            stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            event=diffrax.Event(escaped),
            max_steps=None,
            throw=False,
        ).ys[0]

    @jax.jit
    def solve(y0, t1, rtol):
        each = functools.partial(one, t1, rtol)
        return jax.vmap(each)(y0) if mapping == "vmap" else jax.lax.map(each, y0)

    return lambda y0, t1, rtol: np.asarray(solve(y0, float(t1), rtol))


def with_casadi(equations, stiff=False):
    """CVODES on scalar expressions: Adams with functional iteration, or BDF if `stiff`."""
    import casadi as ca

    functions = {name: getattr(ca, name, ca.fabs) for name in FUNCTIONS} | COMPARISONS
    functions |= {"pow": operator.pow, "select": ca.if_else}
    functions |= {"both": ca.logic_and, "either": ca.logic_or}
    t, y, rates = ca.SX.sym("t"), ca.SX.sym("y", equations.size), [0] * equations.size
    compiled(equations.source(), functions)(t, y, rates)
    method = {"linear_multistep_method": "adams", "nonlinear_solver_iteration": "functional"}

    @functools.cache
    def integrator(t1, rtol):
        options = {"reltol": rtol, "abstol": rtol / 100, "max_num_steps": 10**7}
        problem = {"t": t, "x": y, "ode": ca.vertcat(*rates)}
        return ca.integrator("run", "cvodes", problem, 0, t1, options | ({} if stiff else method))

    return lambda y0, t1, rtol: np.array(integrator(t1, rtol)(x0=y0.T)["xf"]).T


def with_scipy(equations):
    """LSODA through `odeint`, which keeps its loop out of Python, on a field compiled by Numba."""
    field, out = numba_field(equations), np.empty(equations.size)

    def rates(y, t):
        field(t, y, out)
        return out

    def solve(y0, t1, rtol):
        options = {"rtol": rtol, "atol": rtol / 100, "mxstep": 10**7}
        return np.array([scipy.integrate.odeint(rates, y, [0, t1], **options)[1] for y in y0])

    return solve


def with_python_control(equations):
    import control

    field = compiled(equations.source(), scalar_namespace())

    def rates(t, y, u, parameters):
        out = np.empty(equations.size)
        field(t, y, out)
        return out

    system = control.nlsys(rates, None, inputs=0, states=equations.size)

    def one(y, t1, rtol):
        options = {"rtol": rtol, "atol": rtol / 100}
        response = control.input_output_response(
            system, [0, t1], 0, y, solve_ivp_method="LSODA", solve_ivp_kwargs=options
        )
        return response.states[:, -1]

    return lambda y0, t1, rtol: np.array([one(y, t1, rtol) for y in y0])


def with_gradsolve(equations, device="cpu"):
    """Its fused kernel. None if it cannot translate the field: it would then call diffrax."""
    import gradsolve
    from gradsolve.warp.jax_field import UnsupportedRHS

    functions = {name: getattr(jnp, name) for name in FUNCTIONS} | COMPARISONS
    functions |= {"select": jnp.where, "both": jnp.logical_and, "either": jnp.logical_or}
    scalar_field = compiled(equations.source(), functions)

    def field(t, y, parameters):
        rates = [0.0] * equations.size
        scalar_field(t, y, rates)
        return jnp.stack(rates)

    def solve(y0, t1, rtol, engine):
        problem = types.SimpleNamespace(
            name="benchmark", dim=equations.size, t0=0.0, t1=float(t1), is_stiff=False, f_jax=field
        )
        options = {"engine": engine, "device": device, "rtol": rtol, "atol": rtol / 100}
        return np.asarray(gradsolve.solve(problem, y0, np.zeros((len(y0), 1)), **options).y_final)

    try:
        gradsolve.register_jax_field("benchmark", field, equations.size, 1)
        solve(np.zeros((1, equations.size)), 1e-3, 1e-3, "warp_ode")
    except UnsupportedRHS:
        return None
    return functools.partial(solve, engine="warp_ode")
