"""Regions with known answers, on every path."""

import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Cubic, Lag, ReversedVanDerPol, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl import Outcome, Reason
from adaptivectl.compiler import Kernel
from adaptivectl.runs._plan import Plan

AXIS = np.linspace(-3, 3, 128)


@pytest.mark.thorough
def test_chain_counts_match_the_scipy_reference(chain, engine):
    over = {"controller.eta": [2, 10, 50]}
    grid = ac.Grid(x1=AXIS, x2=AXIS)
    roa = ac.region_of_attraction(chain, grid, t1=60, over=over, escape=50, engine=engine)
    counts = [np.bincount(panel.ravel(), minlength=4) for panel in roa["outcome"].values]
    expected = [[11496, 4884, 4, 0], [12168, 4214, 2, 0], [12508, 3876, 0, 0]]
    assert np.abs(np.subtract(counts, expected)).max() <= 0.001 * 128**2
    assert roa["outcome"].dims == ("controller.eta", "x1", "x2")
    assert roa.attrs["path"] == engine
    assert json.loads(roa.attrs["loop"])["controller"]["c"] == [1, 0.5, 0.5]
    assert json.loads(roa.attrs["versions"])["jax"] == jax.__version__


@pytest.mark.parametrize(
    ("c", "eta", "x0", "expected"),
    [
        ([1, 0.5, 0.5], 10, [0.4, -0.2, 0.1], [-0.013232742, 0.008649222, 0.006382280]),
        ([1, 0.5, 0.5], 10, [0.8, 0.4, 0.2], [-0.150716849, -0.018944990, 0.177918293]),
        ([1, 0.5, 0.5], 0.5, [0.4, -0.2, 0.1], [-0.136396598, 0.015934575, 0.166197268]),
        (
            [1, 0.2, 0.1, 0.1, 0.2],
            5,
            [0.1, -0.1, 0.1, 0.1, -0.2],
            [0.116560311, -0.026053007, -0.010538944, 0.014642794, -0.003968040],
        ),
    ],
)
def test_chain_state_matches_the_scipy_reference(c, eta, x0, expected, engine):
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(len(c)), ac.controllers.SingleNeuron(c, eta))
    metrics = {"end": ac.metrics.final("x")}
    table = ac.sweep(loop, [x0], t1=5, metrics=metrics, rtol=1e-10, atol=1e-12, engine=engine)
    np.testing.assert_allclose(table["end"][0], expected, rtol=0, atol=1e-7)


def test_cubic_converges_inside_the_unit_interval(engine):
    x = np.linspace(-2.01, 2.01, 100)
    roa = ac.region_of_attraction(ac.ClosedLoop(Cubic()), ac.Grid(x=x), t1=30, engine=engine)
    expected = np.where(abs(x) < 1, Outcome.CONVERGED, Outcome.DIVERGED)
    np.testing.assert_array_equal(roa["outcome"], expected)
    # x^2 = 1 / (1 + (1 / x0^2 - 1) exp(2 t))
    inside = x[abs(x) < 1]
    exact = 0.5 * np.log((1e6 / inside**2 - 1) / (1 / inside**2 - 1))
    np.testing.assert_allclose(roa["settling_time"][abs(x) < 1], exact, atol=2e-4)


def test_van_der_pol_area():
    centres = (np.arange(300) + 0.5) / 50 - 3
    loop = ac.ClosedLoop(ReversedVanDerPol())
    roa = ac.region_of_attraction(loop, ac.Grid(x1=centres, x2=centres), t1=60)
    assert (roa["outcome"] == Outcome.CONVERGED).mean() == pytest.approx(0.381173, abs=3e-4)
    assert not (roa["outcome"] == Outcome.FAILED).any()


def test_saturated_feedback_holds_the_unit_interval(integrator):
    loop = ac.ClosedLoop(Lag(pole=-1), ac.controllers.StateFeedback([[3]], limit=1))
    x = np.linspace(-1.51, 1.51, 60)
    roa = ac.region_of_attraction(loop, x[:, None], t1=30, engine=integrator)
    np.testing.assert_array_equal(roa["outcome"] == Outcome.CONVERGED, abs(x) < 1)


def test_a_saddle_is_not_converged(integrator):
    loop = autonomous(lambda x: jnp.array([x[1], x[0] - x[0] ** 3 - 0.5 * x[1]]), 2)
    roa = ac.region_of_attraction(loop, [[1e-9, 0]], t1=60, engine=integrator)
    assert roa["outcome"].item() == Outcome.UNDECIDED


def test_a_peak_that_only_just_leaves_the_tolerance_or_a_limit_is_seen(engine):
    class Fenced(SecondOrder):
        def limits(self, t, x):
            return x[:1] + 1

    # From rest, the position has its peaks at whole half periods.
    half_period = np.pi / np.sqrt(1 - 0.1**2)
    peaks = np.exp(-0.1 * half_period * np.array([[1], [9], [10], [11]]))
    positions = np.array([[1], [1e-3], [1e-3], [1e-3]]) / peaks * [1 - 1e-4, 1 + 1e-4]
    loop = ac.ClosedLoop(Fenced(damping=0.1), reference=0)
    grid = ac.Grid(position=positions.ravel())
    roa = ac.region_of_attraction(loop, grid, t1=100, tolerance=1e-3, engine=engine)
    assert roa["reason"].values.tolist() == [Reason.NONE, Reason.LIMIT] + [Reason.NONE] * 6
    last_peak = np.floor(roa["settling_time"].values[2:] / half_period)
    assert last_peak.tolist() == [8, 9, 9, 10, 10, 11]


def test_touching_the_tolerance_is_not_converging(chain):
    slow = chain.with_parameters({"controller.eta": 0.5})
    assert ac.region_of_attraction(slow, [[1e-5, 0, 0]], t1=60)["outcome"] != Outcome.CONVERGED


def test_nan_fails_promptly_and_alone(engine):
    loop = autonomous(lambda x: -jnp.sqrt(x))
    roa = ac.region_of_attraction(loop, [[-1.0], [100.0], [0.5]], t1=5, engine=engine)
    assert roa["outcome"].values.tolist() == [Outcome.FAILED, Outcome.UNDECIDED, Outcome.FAILED]
    assert roa["reason"].values.tolist() == [Reason.NAN, Reason.NONE, Reason.NAN]
    assert roa["steps"].max() < 3000


def test_chattering_on_a_stair_is_named(engine):
    loop = autonomous(lambda x: -jnp.floor(x) - 0.5)
    roa = ac.region_of_attraction(loop, [0.9], t1=10, engine=engine)
    assert roa["reason"].item() == Reason.CHATTERING
    assert roa["steps"].item() < 50_000


@pytest.mark.thorough
def test_step_limit_is_labelled_and_a_long_run_is_not_cut(engine):
    loop = ac.ClosedLoop(SecondOrder(damping=0))
    options = {"over": {"plant.damping": [0, 0.01]}, "engine": engine}
    capped = ac.region_of_attraction(loop, [1, 0], t1=1e3, max_steps=50, **options)
    assert (capped["outcome"] == Outcome.FAILED).all()
    assert (capped["reason"] == Reason.STEP_LIMIT).all()
    t1 = 7e4 if engine == "xla" else 1.4e6
    long = ac.region_of_attraction(loop, [1, 0], t1=t1, **options)
    assert (long["reason"] == Reason.NONE).all()
    assert long["steps"].max() > 1.4 * t1


def test_a_start_gives_the_same_alone_and_in_a_batch(chain, engine):
    starts = np.random.default_rng(0).uniform(-3, 3, (150, 3))
    options = {
        "t1": 60,
        "escape": 50,
        "metrics": {"effort": ac.metrics.itse("u")},
        "engine": engine,
    }
    together = ac.sweep(chain, starts, threads=2, **options)
    for index in (0, 7, 77, 149):
        alone = ac.sweep(chain, starts[[index]], threads=1, **options)
        xr.testing.assert_equal(alone, together.isel(start=[index]))


def test_one_hard_start_does_not_slow_the_rest(engine):
    poles = ac.Points({"plant.pole": np.r_[1e4, np.ones(1023)]}, x=1.0)
    loop = ac.ClosedLoop(Lag())
    roa = ac.region_of_attraction(loop, poles, t1=20, solver=diffrax.Tsit5(), engine=engine)
    assert (roa["outcome"] == Outcome.CONVERGED).all()
    assert roa["steps"][1:].max() < 100 < 50_000 < roa["steps"][0]


class RandomPlant(ac.Plant):
    a: ac.Real
    b: ac.Real
    state_names = ("p", "q", "r")
    input_names = ("u", "v")

    def dynamics(self, t, x, u):
        return self.a @ x + self.b @ jnp.tanh(u) + 0.2 * jnp.sin(t) * x * jnp.cos(x[::-1])


@settings(max_examples=20)
@given(st.integers(0, 2**32))
@pytest.mark.thorough
def test_engines_agree_on_random_loops(seed):
    random = np.random.default_rng(seed)
    plant = RandomPlant(random.normal(size=(3, 3)) - np.eye(3), random.normal(size=(3, 2)))
    loop = ac.ClosedLoop(plant, ac.controllers.StateFeedback(random.normal(size=(2, 3)), limit=2))
    metrics = {"cost": ac.metrics.iae("u"), "peak": ac.metrics.peak("p")}
    starts = random.normal(size=(12, 3))
    reference, *others = (
        ac.sweep(
            loop, starts, t1=8, metrics=metrics, tolerance=0.05, rtol=1e-9, atol=1e-11, engine=e
        )
        for e in ("diffrax", "native", "xla")
    )
    for table in others:
        np.testing.assert_array_equal(table["outcome"], reference["outcome"])
        for name in (*metrics, "settling_time"):
            np.testing.assert_allclose(table[name], reference[name], rtol=1e-4, atol=1e-6)


@pytest.mark.thorough
def test_new_gain_grid_or_tolerance_compiles_nothing(chain, engine, monkeypatch):
    def run(k):
        loop = chain.with_parameters({"controller.eta": 5.0 + k})
        grid = ac.Grid(x1=np.linspace(-1, k, 3 + 40 * k), x2=[0, 1])
        options = {"tolerance": 1e-3 / (k + 1), "rtol": 1e-6 / (k + 1), "engine": engine}
        ac.region_of_attraction(
            loop, grid, t1=10 + k, over={"controller.c[0]": [1] * (k + 1)}, **options
        )

    run(0)
    compiled = []
    monkeypatch.setattr(Kernel, "__init__", lambda *args: compiled.append("native"))

    def listen(event, duration, **_):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for k in range(1, 10):
        run(k)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert [event for event in compiled if "trace" not in event] == []


@pytest.mark.slow
def test_a_model_the_compiler_cannot_take_runs_through_xla():
    loop = autonomous(lambda x: -x * jnp.exp(jax.lax.lgamma(2 + x**2)))
    roa = ac.region_of_attraction(loop, [[1.0]], t1=20)
    assert (roa.attrs["path"], roa["outcome"].item()) == ("xla", Outcome.CONVERGED)
    assert "lgamma" in roa.attrs["path_reason"]
    with pytest.raises(ac.InputError, match="lgamma"):
        ac.region_of_attraction(loop, [[1.0]], t1=20, engine="native")


@pytest.mark.parametrize(
    ("solver", "path"),
    [
        (diffrax.Dopri8(), "native"),
        (diffrax.Bosh3(), "native"),
        (diffrax.Heun(), "native"),
        (diffrax.Kvaerno5(), "diffrax"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
@pytest.mark.thorough
def test_other_solvers(solver, path):
    metrics = {"end": ac.metrics.final("x")}
    table = ac.sweep(ac.ClosedLoop(Lag()), [[1.0]], t1=9, metrics=metrics, solver=solver)
    assert table.attrs["path"] == path
    assert table["end"].item() == pytest.approx(np.exp(-9), rel=1e-3)
    assert table["settling_time"].item() == pytest.approx(np.log(1000), rel=1e-4)


def test_limits_and_angles(integrator):
    class Rotor(SecondOrder):
        angles = ("position",)

        def limits(self, t, x):
            return 1 - x[1]

    class Pendulum(Rotor):
        def dynamics(self, t, x, u):
            return jnp.array([x[1], -jnp.sin(x[0]) - x[1]])

    # Undamped, the speed peaks at the start's position: between steps, and only just too high.
    grazing = ac.Grid(position=[-0.9999, -1.0001])
    roa = ac.region_of_attraction(ac.ClosedLoop(Rotor(damping=0)), grazing, t1=3, engine=integrator)
    assert roa["reason"].values.tolist() == [Reason.NONE, Reason.LIMIT]
    turned = ac.region_of_attraction(
        ac.ClosedLoop(Pendulum()), [[13, 0]], t1=30, escape=5, engine=integrator
    )
    assert turned["outcome"].item() == Outcome.CONVERGED


def test_rows_are_the_same_however_they_are_chunked(chain):
    starts = ac.Box({"controller.eta": (1, 9)}, x1=(-1, 1), w2=(0, 1), samples=7, seed=3)
    plan = Plan(chain, starts, {"controller.c": [[1, 1, 1], [1, 2, 3]]})
    whole = plan.rows(0, 14)
    np.testing.assert_array_equal(whole[7:, :3], [[1, 2, 3]] * 7)
    np.testing.assert_array_equal(whole[7:, 3:], starts.rows(0, 7))
    for first in range(14):
        for last in range(first + 1, 15):
            np.testing.assert_array_equal(plan.rows(first, last), whole[first:last])


def test_many_blocks_and_progress():
    seen = []
    box = ac.Box(x=(-2, 2), samples=150_000)
    loop = ac.ClosedLoop(Cubic())
    roa = ac.region_of_attraction(loop, box, t1=30, progress=lambda *done: seen.append(done))
    np.testing.assert_array_equal(roa["outcome"] == Outcome.CONVERGED, abs(roa["x"]) < 1)
    assert seen[-1] == (150_000, 150_000)
    assert seen == sorted(seen)


def test_an_interrupt_stops_the_threads():
    def interrupt(done, total):
        raise KeyboardInterrupt

    endless = ac.ClosedLoop(SecondOrder(damping=0))
    with pytest.raises(KeyboardInterrupt):
        ac.region_of_attraction(endless, [[1, 0]] * 999, t1=1e8, progress=interrupt)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": np.zeros((5, 2))}, r"starts has shape \(5, 2\).*\(starts, 3\)"),
        ({"starts": [[0, np.nan, 0]]}, r"starts\[0, 1\] is nan"),
        ({"starts": ac.Grid(X1=[0])}, "Did you mean 'x1'"),
        ({"over": {"controller.etta": [1]}}, "Did you mean 'controller.eta'"),
        ({"over": {"controller.eta": []}}, "is empty"),
        ({"over": {"controller.eta": [1, 0]}}, "controller.eta is 0.0.*above zero"),
        ({"over": {"controller.c[3]": [1]}}, "outside an array of shape"),
        ({"over": {"controller.c": [1, 2, 3]}}, r"controller.c has shape \(\)"),
        ({"over": {"plant.order": [2, 3]}}, "an integer"),
        ({"t1": 0}, "t1 is 0"),
        ({"engine": "lane"}, "Did you mean 'lanes'"),
        ({"target": [0, 0, 0]}, r"ClosedLoop\(..., target="),
        ({"rtoll": 1}, "Did you mean 'rtol'"),
        ({"solver": diffrax.Euler()}, "estimates its error"),
        ({"precision": "float32", "rtol": 1e-9}, "float32 cannot meet"),
        ({"starts": ac.Grid(x1=np.arange(1e5), x2=np.arange(1e5), x3=AXIS)}, "GB.*stream"),
    ],
)
def test_bad_input_is_refused_before_compiling(chain, change, message, monkeypatch):
    monkeypatch.delattr(Kernel, "__init__")
    with pytest.raises(ac.InputError, match=message):
        ac.region_of_attraction(chain, **({"starts": [[0, 0, 0]], "t1": 1} | change))


def test_relay_oscillation_is_not_taken_for_chattering():
    loop = autonomous(lambda x: jnp.array([x[1], -jnp.sign(x[0])]), 2)
    roa = ac.region_of_attraction(loop, [1, 0], t1=2e4)
    assert roa["reason"].item() == Reason.NONE
    assert roa["steps"].item() > 10_000


def test_fast_smooth_ripple_is_not_taken_for_chattering():
    loop = ac.ClosedLoop(Lag(), disturbance=ac.waveforms.Sine(0.1, 2000, offset=1))
    roa = ac.region_of_attraction(loop, [1], t1=800)
    assert roa["reason"].item() == Reason.NONE
    assert roa["steps"].item() > 200_000


@pytest.mark.parametrize("solver", [diffrax.KenCarp4(), diffrax.Sil3()])
def test_a_solver_for_split_equations_is_refused_by_name(solver):
    with pytest.raises(ac.InputError, match=f"solver is {type(solver).__name__}"):
        ac.sweep(ac.ClosedLoop(Lag()), [1], t1=1, solver=solver)
