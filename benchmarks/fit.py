"""A warm fit of two cascaded tanks to a made log, against SciPy, CasADi and diffrax.

Every peer descends from the same one guess, and stops at about the same distance from the minimum.
The rows with fixed steps have no error control: one RK4 step a sample is enough for this plant.
"""

from harness import machine, print_table, race  # isort: skip

import contextlib
import functools
import tempfile

import casadi
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.integrate
import scipy.optimize

import adaptivectl as ac

SAMPLES, PERIOD, RTOL, FTOL = 1024, 4.0, 1e-6, 1e-7
TIMES = np.arange(SAMPLES) * PERIOD
# k1, k3, k4 and the two starts.
TRUTH, GUESS = np.array([0.054, 0.09, 0.075, 14, 5.1]), np.array([0.05, 0.05, 0.05, 5, 5])


def rates(x, u, k, sqrt):
    between = k[0] * sqrt(x[0])
    return [k[2] * u - between, between - k[1] * sqrt(x[1])]


def by_solve_ivp(p, pump):
    states = [p[3:]]
    for u in pump[:-1]:
        options = {"rtol": RTOL, "atol": 1e-8, "first_step": PERIOD, "args": (u, p, np.sqrt)}
        run = scipy.integrate.solve_ivp(lambda t, *a: rates(*a), (0, PERIOD), states[-1], **options)
        states.append(run.y[:, -1])
    return np.array(states)[:, 1]


random = np.random.default_rng(0)
PUMP = 2.8 + 0.25 * np.sin(np.outer(TIMES, random.uniform(0.002, 0.06, 16)) + np.arange(16)).sum(1)
LEVEL = by_solve_ivp(TRUTH, PUMP) + 0.1 * random.normal(size=SAMPLES)


class Tanks(ac.Plant):
    k: ac.Real
    state_names, input_names, output_names = ("x1", "x2"), ("pump",), ("x2",)

    def dynamics(self, t, x, u):
        return jnp.array(rates(x, u[0], self.k, jnp.sqrt))

    def outputs(self, t, x):
        return x[1:]


def ours(guesses):
    log = ac.Log(TIMES, PUMP, LEVEL, start=GUESS[3:])
    return ac.fit(Tanks(GUESS[:3]), log, ["plant.k", "x1", "x2"], guesses=guesses).rmse


def least_squares(errors, jacobian="2-point"):
    found = scipy.optimize.least_squares(errors, GUESS, jacobian, ftol=FTOL, x_scale=GUESS)
    return np.sqrt(np.mean(found.fun**2))


def rk4(field, x):
    a = field(x)
    b = field(x + PERIOD / 2 * a)
    c = field(x + PERIOD / 2 * b)
    return x + PERIOD / 6 * (a + 2 * b + 2 * c + field(x + PERIOD * c))


@functools.cache
def casadi_functions(fixed):
    """The errors and their Jacobian. With fixed steps they are compiled C."""
    x, u, k = casadi.SX.sym("x", 2), casadi.SX.sym("u"), casadi.SX.sym("k", 3)
    p = casadi.MX.sym("p", 5)

    def field(x):
        return casadi.vertcat(*rates(x, u, k, casadi.sqrt))

    if fixed:
        step = casadi.Function("step", [x, u, k], [rk4(field, x)])
        states = step.mapaccum(SAMPLES - 1, {"base": 32})(p[3:], PUMP[None, :-1], p[:3])
    else:
        equations = {"x": x, "u": u, "p": k, "ode": field(x)}
        tolerances = {"reltol": RTOL, "abstol": 1e-8, "linear_multistep_method": "adams"}
        run = casadi.integrator("run", "cvodes", equations, 0, TIMES[1:], tolerances)
        states = run(x0=p[3:], u=PUMP[None, :-1], p=p[:3])["xf"]
    errors = casadi.vertcat(p[4], states[1, :].T) - LEVEL
    slopes = casadi.densify(casadi.jtimes(errors, p, casadi.DM.eye(5)))
    options = {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2", "-march=native"]}}
    options |= {"jit_cleanup": False}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return [
            in_place(casadi.Function(name, [p], [value], options if fixed else {}))
            for name, value in (("errors", errors), ("slopes", slopes))
        ]


def in_place(function):
    """Calls that skip CasADi's conversions of arrays, which would take most of its time."""
    buffer, evaluate = function.buffer()
    given, found = np.zeros(5), np.zeros(function.size_out(0)[::-1])
    buffer.set_arg(0, memoryview(given))
    buffer.set_res(0, memoryview(found))

    def call(p, keep=buffer):
        given[:] = p
        evaluate()
        return found.T.squeeze().copy()

    return call


def jax_errors(p, fixed):
    def field(x, u):
        return jnp.array(rates(x, u, p, jnp.sqrt))

    if fixed:

        def step(x, u):
            return rk4(lambda x: field(x, u), x), x[1]

        return jax.lax.scan(step, p[3:], PUMP)[1] - LEVEL
    pump = jnp.asarray(PUMP)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, x, _: field(x, pump[(t / PERIOD).astype(int)])),
        diffrax.Tsit5(),
        *(0.0, TIMES[-1], PERIOD, p[3:]),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.ClipStepSizeController(
            diffrax.PIDController(RTOL, 1e-8), jump_ts=TIMES[1:]
        ),
        adjoint=diffrax.ForwardMode(),
        throw=False,
    )
    return solution.ys[:, 1] - LEVEL


@functools.partial(jax.jit, static_argnums=1)
def by_optimistix(guess, fixed):
    def errors(shares, _):
        return jax_errors(shares * guess, fixed)

    solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
    found = optimistix.least_squares(errors, solver, jnp.ones(5), throw=False)
    return jnp.sqrt(jnp.mean(errors(found.value, None) ** 2))


METHODS = {
    "adaptivectl, one guess": lambda: ours(1),
    "adaptivectl, the default 16 guesses": lambda: ours(16),
    "SciPy over solve_ivp": lambda: least_squares(lambda p: by_solve_ivp(p, PUMP) - LEVEL),
    "CasADi, CVODES": lambda: least_squares(*casadi_functions(fixed=False)),
    "diffrax with optimistix": lambda: float(by_optimistix(GUESS, False)),
    "CasADi, fixed steps in C": lambda: least_squares(*casadi_functions(fixed=True)),
    "lax.scan with optimistix, fixed steps": lambda: float(by_optimistix(GUESS, True)),
}

if __name__ == "__main__":
    print(machine(), end="\n\n")
    timings = race(METHODS, budget=2.0)
    one = timings["adaptivectl, one guess"].best
    rows = [
        (name, f"{t.result:.6f}", f"{t.first:.2f}", f"{1e3 * t.best:.1f}", f"{t.best / one:.2f}")
        for name, t in timings.items()
    ]
    print_table(["Method", "RMSE", "First call, s", "Warm, ms", "Over ours from one guess"], rows)
