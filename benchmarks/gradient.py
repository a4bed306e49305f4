"""The gradient of a cart-pendulum cost from 256 starts, by each method, on one core.

The cost is the integral of t (u^2 + 0.01 |x|^2) over 30 s, and the derivatives are with respect
to the logarithms of the single neuron's five gains. heyoka and CasADi run at the loosest
tolerance that keeps every start within 1e-4 of the reference, and heyoka also at our default.
Plain diffrax runs at our default only, where its gradient is wrong.

Then the gradient by every weight of a network that steers a pendulum, from 256 starts over 10 s.
Give `gains` or `networks` to run one part alone.
"""

from harness import machine, print_table, race, timed  # isort: skip

import functools
import sys

import casadi
import diffrax
import equinox as eqx
import heyoka as hy
import jax
import jax.numpy as jnp
import numpy as np

import adaptivectl as ac

T1, WANTED = 30.0, 1e-4
GAINS = np.array([40, 5, 1, 1, 50.0])
STARTS = np.random.default_rng(0).uniform(-0.5, 0.5, (256, 4)) * [1, 0.2, 0.4, 0.2]
# The plant's four states, the neuron's five weights, and the cost.
INITIAL = np.pad(STARTS, ((0, 0), (0, 6)))
# The peers are given 1 / c, which saves them four divisions.
PEER_GAINS = np.append(1 / GAINS[:4], GAINS[4])
TO_LOGARITHMS = PEER_GAINS * [-1, -1, -1, -1, 1]


def field(t, y, gains, tanh):
    (_, z2, w1, w2), features = y[:4], [*y[:4], 1.0]
    u = tanh(sum(w * x for w, x in zip(y[4:9], features, strict=True)))
    surface = sum(k * x for k, x in zip(gains[:4], y[:4], strict=True)) + u
    learning = -gains[4] * surface * (1 - u**2)
    plant = [z2, w1 + w1 * w2**2 * (1 + w1**2) ** -1.5, w2, u]
    return [*plant, *(learning * x for x in features), t * (u**2 + 0.01 * sum(x**2 for x in y[:4]))]


def ours(**options):
    neuron = ac.controllers.SingleNeuron(c=GAINS[:4], eta=GAINS[4])
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), neuron)
    cost = ac.metrics.itse("u") + 0.01 * ac.metrics.itse("x")

    def run():
        _, grads = ac.gradient(
            loop, STARTS, t1=T1, cost=cost, wrt="controller", per_start=True, threads=1, **options
        )
        return np.column_stack(list(grads.values())) * GAINS

    return run


def with_heyoka(tolerance, width=16, fast_math=False):
    @functools.cache
    def build():
        y = hy.make_vars(*(f"y{k}" for k in range(10)))
        rates = field(hy.time, y, [hy.par[k] for k in range(5)], hy.tanh)
        system = hy.var_ode_sys(list(zip(y, rates, strict=True)), hy.var_args.params)
        taylor = hy.taylor_adaptive_batch(
            system,
            np.zeros((10, width)),
            pars=np.tile(PEER_GAINS[:, None], width),
            tol=tolerance,
            fast_math=fast_math,
        )
        return taylor, taylor.get_vslice(order=1, component=9)

    def run():
        (taylor, of_cost), slopes = build(), []
        for batch in INITIAL.reshape(-1, width, 10):
            taylor.state[:10], taylor.state[10:] = batch.T, 0
            taylor.set_time(0.0)
            taylor.propagate_until(T1)
            slopes.append(taylor.state[of_cost].T * TO_LOGARITHMS)
        return np.concatenate(slopes)

    return run


def with_diffrax(tolerance):
    """Each start has its own copy of the gains, so that one `grad` gives every start's gradient."""

    def cost(gains, y0):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack(field(t, list(y), list(gains), jnp.tanh))),
            diffrax.Tsit5(),
            0.0,
            T1,
            None,
            y0,
            stepsize_controller=diffrax.PIDController(tolerance, tolerance / 100),
        )
        return solution.ys[0, -1]

    slopes = jax.jit(jax.grad(lambda gains: jax.vmap(cost)(gains, INITIAL).sum()))
    return lambda: np.asarray(slopes(np.tile(PEER_GAINS, (len(STARTS), 1)))) * TO_LOGARITHMS


def with_casadi(tolerance, forward=False):
    @functools.cache
    def build():
        t, y, gains = casadi.SX.sym("t"), casadi.SX.sym("y", 9), casadi.SX.sym("gains", 5)
        *rates, running = field(t, casadi.vertsplit(y), casadi.vertsplit(gains), casadi.tanh)
        problem = {"t": t, "x": y, "p": gains, "ode": casadi.vertcat(*rates), "quad": running}
        options = {"reltol": tolerance, "abstol": tolerance / 100, "quad_err_con": True}
        solver = casadi.integrator("loop", "cvodes", problem, 0, T1, options)
        y0, p = casadi.MX.sym("y0", 9), casadi.MX.sym("p", 5)
        cost = solver(x0=y0, p=p)["qf"]
        slope = casadi.jtimes(cost, p, casadi.MX.eye(5)).T if forward else casadi.gradient(cost, p)
        return casadi.Function("slope", [y0, p], [slope]).map(len(STARTS))

    return lambda: np.array(build()(INITIAL[:, :9].T, PEER_GAINS)).T * TO_LOGARITHMS


def worst_error(slopes, reference):
    return (np.linalg.norm(slopes - reference, axis=1) / np.linalg.norm(reference, axis=1)).max()


def loosest(make, tolerances, reference):
    """The first of `tolerances` at which the method is accurate enough."""
    return next(each for each in tolerances if worst_error(make(each)(), reference) < WANTED)


def gains():
    # So that the time to compile is real, although each method is tried before it is timed.
    hy.llvm_state.set_diskcache_enabled(False)
    our_first_call = timed(ours())[1]
    reference = with_heyoka(1e-15, width=4)()
    taylor = loosest(with_heyoka, (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8), reference)
    widths = {width: with_heyoka(taylor, width) for width in (4, 8, 16, 32)}
    width = min((timing.best, width) for width, timing in race(widths, rounds=3).items())[1]
    cvodes = {
        name: (make, loosest(make, (1e-4, 1e-5, 1e-6, 1e-7, 1e-8), reference))
        for name, make in (
            ("adjoint", with_casadi),
            ("forward", functools.partial(with_casadi, forward=True)),
        )
    }
    matched = loosest(lambda rtol: ours(rtol=rtol), (1e-2, 1e-3, 1e-4), reference)
    methods = {
        "adaptivectl, defaults": ours(),
        f"adaptivectl, rtol {matched:g}": ours(rtol=matched),
        "adaptivectl, reverse mode": ours(mode="reverse"),
        "heyoka, variational batch, tol 1e-06": with_heyoka(1e-6, width),
        f"heyoka, variational batch, tol {taylor:g}": with_heyoka(taylor, width),
        "grad(vmap(diffeqsolve)), rtol 1e-06": with_diffrax(1e-6),
        **{f"CasADi, CVODES {name}, rtol {t:g}": make(t) for name, (make, t) in cvodes.items()},
    }
    hy.llvm_state.clear_memcache()
    timings = race(methods, rounds=15, budget=2.0)
    timings["adaptivectl, defaults"].first = our_first_call
    base = timings["adaptivectl, defaults"].best
    print(f"{machine()}; heyoka's batch width is {width}\n")
    print_table(
        ("Method", "Time (ms)", "Against ours", "Worst error of a start", "Compiling (s)"),
        [
            (
                name,
                f"{1e3 * timing.best:.1f}",
                f"{timing.best / base:.2f}",
                f"{worst_error(timing.result, reference):.1e}",
                f"{timing.compile:.1f}",
            )
            for name, timing in timings.items()
        ],
    )


SWINGS, SWING_TIME = np.random.default_rng(0).uniform(-1, 1, (256, 2)), 10.0
# The width and the number of hidden layers.
NETWORKS = ((25, 1), (20, 2), (68, 2))


def swing(x, u, sin):
    """The pendulum's rates, and that of the cost."""
    return [x[1], u - sin(x[0]) - 0.3 * x[1], x[0] ** 2 + x[1] ** 2 + 0.1 * u**2]


class Pendulum(ac.Plant):
    state_names, input_names = ("angle", "rate"), ("u",)

    def dynamics(self, t, x, u):
        return jnp.stack(swing(x, u[0], jnp.sin)[:2])


class Neural(ac.Controller):
    network: eqx.nn.MLP

    def law(self, t, x, state, r):
        return self.network(x)


def weights_of(network):
    return jax.tree.leaves(eqx.filter(network, eqx.is_array))


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])[None]


def network_by_us(network, rtol):
    loop, cost = ac.ClosedLoop(Pendulum(), Neural(network)), ac.metrics.ise("x")
    options = {"cost": cost + 0.1 * ac.metrics.ise("u"), "wrt": "controller", "threads": 1}
    return lambda: flat(ac.gradient(loop, SWINGS, t1=SWING_TIME, rtol=rtol, **options)[1].values())


@eqx.filter_jit
@eqx.filter_grad
def _swing_slopes(network, tolerance):
    term = diffrax.ODETerm(lambda t, y, _: jnp.stack(swing(y, network(y[:2])[0], jnp.sin)))
    control = diffrax.PIDController(tolerance, tolerance / 100)

    def cost(y0):
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, SWING_TIME, None, y0, stepsize_controller=control
        ).ys[0, -1]

    return jax.vmap(cost)(np.pad(SWINGS, ((0, 0), (0, 1)))).mean()


def network_by_diffrax(network, tolerance):
    return lambda: flat(weights_of(_swing_slopes(network, np.array(tolerance))))


def network_by_casadi(network, tolerance):
    values = flat(weights_of(network))[0]
    x, p = casadi.MX.sym("x", 2), casadi.MX.sym("p", values.size)
    parts = casadi.vertsplit(p, np.cumsum([0, *(w.size for w in weights_of(network))]).tolist())
    u = x
    for depth, (matrix, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        u = casadi.tanh(u) if depth else u
        u = casadi.reshape(matrix, u.shape[0], -1).T @ u + bias
    *rates, running = swing(x, u, casadi.sin)
    problem = {"x": x, "p": p, "ode": casadi.vertcat(*rates), "quad": running}
    options = {"reltol": tolerance, "abstol": tolerance / 100, "quad_err_con": True}
    cost = casadi.integrator("swing", "cvodes", problem, 0, SWING_TIME, options)(x0=x, p=p)["qf"]
    slope = casadi.Function("slope", [x, p], [casadi.gradient(cost, p)]).map(len(SWINGS))
    return lambda: np.array(slope(SWINGS.T, values)).mean(1)[None]


def network_rows(width, depth):
    network = eqx.nn.MLP(2, 1, width, depth, jnp.tanh, key=jax.random.key(0))
    makers = {"adaptivectl": network_by_us, "grad(vmap(diffeqsolve))": network_by_diffrax}
    makers = {name: functools.partial(make, network) for name, make in makers.items()}
    first_calls = {name: timed(make(1e-6))[1] for name, make in makers.items()}
    reference = network_by_diffrax(network, 1e-11)()
    methods = {
        (name, tolerance): make(tolerance)
        for name, make in makers.items()
        for tolerance in (1e-6, loosest(make, (1e-2, 1e-3, 1e-4, 1e-5, 1e-6), reference))
    }
    if reference.size < 1000:  # beyond that it takes minutes
        methods["CasADi, CVODES adjoint", 1e-6] = network_by_casadi(network, 1e-6)
    timings = race(methods, rounds=7, budget=1.0)
    return [
        (
            reference.size,
            f"{name}, rtol {tolerance:g}",
            f"{1e3 * timing.best:.1f}",
            f"{timing.best / timings['adaptivectl', 1e-6].best:.2f}",
            f"{worst_error(timing.result, reference):.1e}",
            f"{first_calls.get(name, timing.first):.1f}",
        )
        for (name, tolerance), timing in timings.items()
    ]


def networks():
    print_table(
        ("Weights", "Method", "Time (ms)", "Against ours", "Error", "First call (s)"),
        [row for shape in NETWORKS for row in network_rows(*shape)],
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("gains", "networks"):
        {"gains": gains, "networks": networks}[part]()
