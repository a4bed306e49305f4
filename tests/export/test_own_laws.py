"""Users' laws: their operations against XLA, their names, and what is refused."""

import random
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exporting import Compiled, sampled

import adaptivectl as ac
from adaptivectl.plants import IntegratorChain

_GRID = np.linspace(-2, 2, 12)


class Own(ac.Controller):
    """The next state is `function(x, w, p)`, so all of it can be seen."""

    function: object = eqx.field(static=True)
    p: ac.Real = np.sin(np.arange(48.0)).reshape(12, 4) + 0.1

    def initial_state(self, t, x, r):
        w = jnp.cos(jnp.arange(12.0))
        return {"w": w, "out": jnp.zeros_like(self.function(x, w, self.p), float)}

    def law(self, t, x, state, r):
        return ac.Action(x[0], jax.tree.map(jnp.zeros_like, state))

    def next_state(self, t, x, state, r, sample_time):
        return {"w": jnp.roll(state["w"], 1), "out": self.function(x, state["w"], self.p)}


def joined(*parts):
    return jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])


def elementary(x, w, p):
    names = "sin cos tan sinh cosh tanh arctan arcsinh exp expm1 exp2 cbrt floor ceil rint sign"
    unit, special = jnp.tanh(x), jax.scipy.special
    return joined(
        *(getattr(jnp, name)(x) for name in names.split()),
        *(f(1 + x**2) for f in (jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, jnp.arccosh)),
        *(f(unit) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, special.erf, special.erfc)),
        *(f(x, w[:4]) for f in (jnp.arctan2, jnp.remainder, jnp.fmod, jnp.hypot, jnp.copysign)),
        *(f(x) for f in (jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.softmax)),
        jnp.abs(x) ** w[0],
    )


def integers(x, w, p):
    whole = (x * 1000).astype(jnp.int32)
    seed = whole.astype(jnp.uint32) * jnp.uint32(2654435761)
    return joined(
        *(whole // 7, whole % 7, whole // (whole % 3), abs(whole), -whole, whole >> 2),
        *(whole * 1103515245 >> 20, (seed ^ (seed << 5)) >> 20, whole.astype(jnp.int8) * 3),
        (x > 0) ^ (w[:4] > 0),
        jnp.sum(w > x[0]),
    )


def tables(x, w, p):
    row = jnp.argmax(w * x[0])
    return joined(
        jnp.interp(x, _GRID, p[:, 1]),
        jnp.interp(x[0], _GRID, _GRID**3),
        *(p[row], p[::-1, 0][row], (2 * p[:, 0])[row], w[row], w.at[row].set(x[1])),
        jnp.sort(x),
    )


def matrices(x, w, p):
    covariance = jnp.outer(w, w) + jnp.eye(12)
    gain = covariance @ (p @ x)
    return joined(
        covariance - jnp.outer(gain, gain) / (1 + gain @ gain),
        jnp.linalg.solve(p.T @ p + jnp.diag(x**2), x),
        jnp.tanh(p.T @ jnp.tanh(p @ x + w)),
        jnp.exp(-jnp.sum((x - p) ** 2, axis=1)) / jnp.max(jnp.abs(w * x[0])),
    )


def flow(x, w, p):
    last, steps = jax.lax.scan(lambda c, a: (jnp.sin(c + a), c), x[0], jnp.tile(w, 40))
    return joined(
        *(last, steps[::37], jnp.cumsum(w * x[0]), jnp.prod(w + x[1]), jnp.min(w * x[2])),
        jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, w),
        jnp.all(w > x[0]) | jnp.any(w < x[1] - 1),
        jax.grad(lambda w: jnp.sum(jnp.tanh(w * x[0]) ** 2))(w),
    )


def iterations(x, w, p):
    def turn(k, pair):
        inner = jax.lax.fori_loop(0, 40, lambda _, v: jnp.cos(v * x[0]) + 0.1, pair[1])
        return pair[1], jnp.tanh(pair[0] + inner * k + p[0, 0])

    square = jax.lax.fori_loop(0, 5, lambda _, a: jnp.tanh(a @ a), p[:4])
    return joined(*jax.lax.fori_loop(0, 7, turn, (w, w + x[1]))[:1], w + x[1], square @ x)


def agrees(function, folder, precision="float64", tolerance=1e-12):
    own = Own(function)
    law = Compiled(sampled(IntegratorChain(4), own), folder, precision).init(np.zeros(4))
    expected = jax.jit(function)
    for x in np.random.default_rng(0).normal(size=(6, 4)).astype(precision).astype(float):
        w = law.state["w"].astype(float)
        law.step(x)
        assert not law.skipped
        wanted = expected(x, w, own.p)
        np.testing.assert_allclose(law.state["out"], wanted, rtol=tolerance, atol=tolerance)
        np.testing.assert_array_equal(law.state["w"], np.roll(w, 1))
    return law


@pytest.mark.parametrize("function", [elementary, integers, tables, matrices, flow, iterations])
def test_operations_agree_with_xla(function, tmp_path):
    agrees(function, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("function", [elementary, integers, tables, matrices, flow, iterations])
def test_operations_in_float32(function, tmp_path):
    assert "double" not in agrees(function, tmp_path, "float32", 1e-4).code


_MOVES = [
    lambda a, b: a + b,
    lambda a, b: jnp.tanh(a * b),
    lambda a, b: jnp.where(a > b + 0.01, a, b[::-1]),
    lambda a, b: a - jnp.mean(b),
    lambda a, b: jnp.concatenate([a[:5], b[:7]]),
    lambda a, b: a[np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])] * b,
    lambda a, b: jnp.outer(a[:3], b[:4]).T.ravel(),
    lambda a, b: jnp.sin(a[:, None] - b).sum(axis=1),
    lambda a, b: (a.reshape(3, 4) @ b.reshape(4, 3) @ a.reshape(3, 4)).ravel() / 9,
    lambda a, b: a * np.array([0, 1, 2, 1, 0, -1] * 2) + b[0],
    lambda a, b: jnp.maximum(a, jnp.max(b.reshape(4, 3), axis=1).repeat(3)),
]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(4, 40))]
)
def test_random_array_programs_survive_being_rolled_into_loops(seed, tmp_path):
    def function(x, w, p):
        chance, values = random.Random(seed), [jnp.tile(x, 3), w, p[:, 0], p[:3].ravel()]
        for _ in range(10):
            values.append(chance.choice(_MOVES)(*chance.choices(values[-5:], k=2)))
        return jnp.stack(values[-3:])

    agrees(function, tmp_path, tolerance=1e-11)


def test_the_code_does_not_grow_with_the_number_of_weights(tmp_path):
    def lines(count):
        features = ac.adaptation.RandomSigmoidNetwork.seeded(8, count)
        loop = sampled(
            ac.plants.BallAndBeam(), ac.controllers.TwoStageNeural(network=features), 0.5
        )
        code = Compiled(loop, tmp_path / str(count)).code
        return code[code.index("void controller_step") :].count(";")

    assert lines(10) == lines(300) < 150


def test_matrix_products_need_no_tables_of_indices(tmp_path):
    law = agrees(lambda x, w, p: p[:4] @ p[:4] * x[0] + jnp.outer(p[8:] @ x, p[8:] @ x), tmp_path)
    assert re.findall(r"short (order.*) =", law.code) == ["order[12]"]  # that of the rolled w


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_float32_in_other_units(size, tmp_path):
    law = ac.controllers.PID(2 / size, 1 / size, 0.5 / size)
    compiled = Compiled(sampled(IntegratorChain(2), law, size), tmp_path, "float32")
    unit = ac.Stepper(sampled(IntegratorChain(2), ac.controllers.PID(2, 1, 0.5), 1.0))
    compiled.init([0, 0], size)
    for y in np.sin(np.arange(20) / 5):
        wanted = unit.step([y, 0], 1)
        assert compiled.step([size * y, 0], size) == pytest.approx(wanted, rel=1e-4)


class Named(ac.Plant):
    state_names = ("θ */ #error", "count", "COUNT")
    input_names = ("v??/",)
    units = {"θ */ #error": "rad /* \\", "v??/": "µV\n"}  # noqa: RUF012

    def dynamics(self, t, x, u):
        return u - x


class Awkward(ac.Controller):
    double: float = 2.0
    M_PI: float = 3.0
    λ: float = 5.0
    units = {"double": "N m", "sample": "*/ s"}  # noqa: RUF012

    def initial_state(self, t, x, r):
        return {"sample": 0.0, "a b": 0.0, "a_b": 0.0, "1": jnp.zeros(0)}

    def law(self, t, x, state, r):
        tanh = jnp.tanh(x[0] * self.double + x[1] * self.M_PI) + len("*/ ??/ //")
        measured = tanh * tanh + self.λ * jnp.tanh(x[2])
        i = measured * measured
        return ac.Action(i + i, jax.tree.map(lambda value: value + i, state))


def test_names_and_units_stay_text(tmp_path):
    law = Compiled(sampled(Named(), Awkward()), tmp_path).init([0, 0, 0])
    assert law.step([0, 0, 0]) == 2 * 9**4
    assert list(law.parameters) == ["double_", "M_PI_", "lamda"]
    assert re.search(r"double_; +/\* controller.double \[N m\] \*/", law.header)
    assert re.search(r"COMMAND_V = 0, +/\* .*\[µV", law.header)


def search(x, w, p):
    return jax.lax.while_loop(lambda v: v < 1, lambda v: 2 * v + 0.1, x[0] ** 2)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (search, r"'while' \(test_own_laws.py, line \d+: return jax.lax.while_loop"),
        (lambda x, w, p: jnp.linalg.eigvalsh(jnp.outer(x, x)), "'eigh'"),
        (lambda x, w, p: jax.pure_callback(np.sin, x, x), "'pure_callback'"),
    ],
)
def test_a_refusal_names_the_operation(function, named, tmp_path):
    with pytest.raises(ac.InputError, match=f"Own cannot be exported.*{named}"):
        ac.export_c(sampled(IntegratorChain(4), Own(function)), tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_hard_work_on_parameters_alone_is_built_in(tmp_path):
    law = agrees(lambda x, w, p: jnp.linalg.eigvalsh(p.T @ p) * x, tmp_path)
    assert not law.parameters
    assert "cannot change: controller.p" in law.header


class Reads(ac.Controller):
    read: object = eqx.field(static=True)

    def law(self, t, x, state, r):
        return self.read(t, r)


@pytest.mark.parametrize(
    ("read", "complaint", "expected"),
    [
        (lambda t, r: r(t + 0.5), "at a time other than", 2 * np.sin(0.52)),
        (lambda t, r: r.amplitude * t, "reads r.amplitude", 0.04),
    ],
)
def test_a_law_that_looks_beyond_the_sample_needs_the_loops_reference(
    read, complaint, expected, tmp_path
):
    loop = sampled(IntegratorChain(1), Reads(read), ac.waveforms.Sine(2))
    with pytest.raises(ac.InputError, match=f"{complaint}.*reference_from"):
        ac.export_c(loop, tmp_path)
    law = Compiled(loop, tmp_path, reference_from="loop").init(0)
    assert [law.step(0) for _ in range(3)][-1] == pytest.approx(expected)


def test_the_caller_supplies_the_derivatives_that_are_read(tmp_path):
    reads = Reads(lambda t, r: r.derivative(t, 2)[0] + 10 * jax.jacfwd(r)(t)[1])
    law = Compiled(sampled(IntegratorChain(2), reads, [0, 0]), tmp_path).init([0, 0], range(6))
    assert law.step([0, 0], range(6)) == 34
    assert "CONTROLLER_REFERENCE_X2_DERIVATIVE_1 = 3" in law.header


class Filters(ac.Controller):
    """A filter that is stepped exactly, a slow task, and a decay that the reference sets."""

    pace: float = 150.0
    every: float = 3

    def initial_state(self, t, x, r):
        return {"filter": jnp.zeros(2), "slow": 0.0, "decay": 1.0}

    def tasks(self, t, x, state, r):
        return [ac.Task(self.every, {"slow": state["slow"] + x[0]})]

    def law(self, t, x, state, r):
        (z, speed), pace = state["filter"], self.pace
        rate = jnp.array([speed, pace**2 * (x[0] - z) - 2 * pace * speed])
        rates = {"filter": rate, "slow": 0.0, "decay": -50 * r(t)[0] * state["decay"]}
        return ac.Action(state["decay"] - z - state["slow"], rates)


@pytest.mark.thorough
@pytest.mark.parametrize("reference", [1.0, ac.waveforms.Step(1.0)])
def test_tasks_and_exact_steps_are_those_of_the_simulation(reference, tmp_path):
    loop = sampled(IntegratorChain(1), Filters(), reference)
    run = ac.simulate(loop, [0.3], t1=0.2, ts=np.arange(0.005, 0.2, 0.01))
    law = Compiled(loop, tmp_path).init(0.3, 1)
    commands = [law.step(measured, 1) for measured in run.signals["measured"]]
    np.testing.assert_allclose(commands, run.signals["command"], rtol=0, atol=1e-13)


def test_noise_stays_outside_the_law(tmp_path):
    noisy = ac.waveforms.Step() + ac.waveforms.Noise(0.1, 1.0)
    loop = sampled(IntegratorChain(1), ac.controllers.PID(2), noisy)
    assert Compiled(loop, tmp_path).init(0, 1).step(0, 1) == 2
    with pytest.raises(ac.InputError, match="cannot be exported"):
        ac.export_c(loop, tmp_path / "c", reference_from="loop")
