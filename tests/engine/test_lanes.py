"""Stiff runs, derivatives, precision and devices."""

import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from models import Cubic, Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl.engine import Accuracy
from adaptivectl.engine._lanes import Lanes
from adaptivectl.engine.backends._backends import full_precision, mapped_diffrax, refilled_lanes
from adaptivectl.engine.methods._methods import from_diffrax
from adaptivectl.engine.methods._rosenbrock import Rosenbrock
from adaptivectl.engine.methods._verner import VERNER
from adaptivectl.runs._plan import Plan
from adaptivectl.runs._sweep import Sweep


@pytest.mark.parametrize(
    ("method", "orders", "step"),
    [
        (VERNER, (6, 5), 0.1),
        (from_diffrax(diffrax.Tsit5()), (5, 4), 0.04),
        (from_diffrax(diffrax.Heun()), (2, 2), 0.04),
        (Rosenbrock(), (5, 4), 0.04),
    ],
    ids=["verner", "tsit5", "heun", "rodas"],
)
def test_step_and_interpolant_have_their_orders(method, orders, step):
    def field(t, y):
        return jnp.cos(t) * y**2

    def exact(t):
        return jnp.array([1 / (2 - jnp.sin(t))])

    def errors(step, t=0.7):
        attempt = method.attempt(field, t, step, exact(t), field(t, exact(t)))
        return attempt.y - exact(t + step), attempt.dense(0.4) - exact(t + 0.4 * step)

    coarse, fine = np.abs(jax.jit(jax.vmap(errors))(jnp.array([step, step / 2]))).T[0]
    assert (np.log2(coarse / fine) > np.add(orders, 0.7)).all()


@pytest.mark.parametrize("engine", ["native", "xla"])
@pytest.mark.thorough
def test_learning_rates_up_to_ten_thousand_match_lsoda(chain, engine):
    def field(t, y, eta):
        features = np.append(y[:3], 1)
        u = np.tanh(y[3:] @ features)
        return np.r_[y[1:3], u, -eta * (y[:3] @ [1, 2, 2] + u) * (1 - u**2) * features]

    etas, start = [0.1, 10, 1e3, 1e4], [0.4, -0.2, 0.1]
    metrics = {"end": ac.metrics.final("x")}
    table = ac.sweep(
        chain, start, t1=10, over={"controller.eta": etas}, metrics=metrics, engine=engine
    )
    for eta, end in zip(etas, table["end"].values, strict=True):
        y0 = np.r_[start, np.zeros(4)]
        exact = scipy.integrate.solve_ivp(
            field, (0, 10), y0, "LSODA", args=(eta,), rtol=1e-11, atol=1e-13
        )
        np.testing.assert_allclose(end[0], exact.y[:3, -1], rtol=1e-4, atol=1e-7)
    assert table.attrs["stiff_runs"] >= 1
    assert table["steps"][-1] < 500


@pytest.mark.parametrize("engine", ["native", "xla"])
@pytest.mark.thorough
def test_derivatives_match_the_closed_form_even_when_stiff(engine):
    poles = np.array([0.5, 3, 1e4])
    plan = Plan(ac.ClosedLoop(Lag()), ac.Points({"plant.pole": poles}, x=2.0), None)
    sweep = Sweep(plan, 60, {"cost": ac.metrics.ise("x")}, {"engine": engine}, wrt=(0, 1))
    _, derivatives = sweep.batch.run(plan.count, plan.rows)
    # The cost is x^2 / (2 pole).
    expected = np.column_stack([2 / poles, -2 / poles**2])
    np.testing.assert_allclose(derivatives["metrics"]["cost"], expected, rtol=1e-4)


def test_float32_ends_on_a_fast_oscillator(engine):
    loop = ac.ClosedLoop(SecondOrder(frequency=30, damping=0))
    options = {"precision": "float32", "rtol": 1e-5, "atol": 1e-6, "engine": engine}
    table = ac.sweep(loop, [1, 0], t1=600, metrics={"peak": ac.metrics.peak("position")}, **options)
    assert (table["reason"].item(), table["end_time"].item()) == (ac.Reason.NONE, 600)
    assert table["peak"].dtype == np.float32
    assert table["peak"].item() == pytest.approx(1, abs=0.1)


def test_float32_labels_agree_with_float64(chain):
    starts = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=2000)
    double = ac.region_of_attraction(chain, starts, t1=60, escape=50)
    single = ac.region_of_attraction(
        chain, starts, t1=60, escape=50, precision="float32", rtol=1e-5
    )
    assert single.attrs["path"] == "native"
    assert (single["outcome"] == double["outcome"]).mean() > 0.998


@pytest.mark.parametrize("kind", ["explicit", "stiff", "derivatives", "sampled", "diffrax"])
@pytest.mark.thorough
def test_batched_programs_lower_for_cuda_without_host_calls(chain, kind):
    noisy = {"hardware.sample_time": 0.01, "hardware.noise": 0.1, "hardware.delay": 0.02}
    plan = Plan(chain.with_parameters(noisy if kind == "sampled" else {}), [0, 0, 0], None)
    trial = plan.trial({"cost": ac.metrics.itse("u")}, t1=1, tolerance=1e-3, escape=None)
    accuracy = Accuracy.checked(1e-6, 1e-8, None, None)
    lanes = Lanes(trial, accuracy, (0,) * (kind == "derivatives"), implicit=kind == "stiff")
    program = functools.partial(
        *((mapped_diffrax, True) if kind == "diffrax" else (refilled_lanes, 64))
    )
    arrays, rest = eqx.partition(lanes, eqx.is_array)
    traced = jax.jit(lambda a, *rows: program(eqx.combine(a, rest), *rows))
    with full_precision("gpu"):
        traced = traced.trace(arrays, np.zeros((64, 3 + lanes.implicit)), np.int32(5))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products or kind != "stiff"
    assert all("HIGHEST" in line for line in products)
    assert "stablehlo.while" in text
    assert "callback" not in text


class Decays(ac.Controller):
    """Weights that each decay at their own rate, and whose mean is the command."""

    rates: ac.Real

    def initial_state(self, t, x, r):
        return jnp.ones_like(self.rates)

    def law(self, t, x, state, r):
        return ac.Action(state.mean()[None], -self.rates * state)


@pytest.mark.thorough
def test_a_long_state_runs_through_xla_one_row_at_a_time():
    rates, starts = np.linspace(2, 5, 600), np.linspace(-1, 1, 300)
    loop, end = ac.ClosedLoop(Lag(), Decays(rates)), ac.metrics.final("x")
    table = ac.sweep(loop, starts, t1=2, metrics={"end": end}, threads=1)
    assert table.attrs["path"] == "xla"
    assert "601 states" in table.attrs["path_reason"]
    forced = np.mean((np.exp(-2) - np.exp(-2 * rates)) / (rates - 1))
    np.testing.assert_allclose(table["end"].squeeze(), starts * np.exp(-2) + forced, atol=1e-6)
    _, slopes = ac.gradient(loop, [0.5], t1=2, cost=end, wrt="x")
    assert slopes["x"] == pytest.approx(np.exp(-2), rel=1e-6)


@pytest.mark.thorough
def test_only_a_vast_dense_matrix_is_left_to_xla():
    def run(matrix):
        loop = autonomous(lambda x: -(matrix @ jnp.tile(x, len(matrix))).mean()[None])
        table = ac.sweep(loop, [1], t1=2, metrics={"end": ac.metrics.final("state")})
        assert table["end"].item() == pytest.approx(np.exp(-2), rel=1e-5)
        return table.attrs["path"]

    assert run(np.full((300, 300), 1 / 300)) == "xla"
    assert run(np.full((120, 120), 1 / 120)) == "native"
    assert run(np.eye(120)) == "native"


def test_a_blow_up_that_time_cannot_resolve_ends_promptly():
    starts = np.linspace(1.001, 2, 200)
    options = {"t1": 20, "precision": "float32", "escape": np.inf}
    roa = ac.region_of_attraction(ac.ClosedLoop(Cubic()), starts, **options)
    assert (roa["reason"] == ac.Reason.STEP_TOO_SMALL).all()
    assert roa["steps"].max() < 1000
