"""Motion far below the tolerances, and forces far shorter than a step, are not lost."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special
from models import Lag, unforced

import adaptivectl as ac
from adaptivectl import Outcome, Reason, metrics


def final(loop, start, name="x1", **options):
    return ac.sweep(loop, start, metrics={"end": metrics.final(name)}, **options)["end"].item()


def test_a_decay_keeps_its_digits(engine):
    end = final(ac.ClosedLoop(Lag()), [1], "x", t1=200, engine=engine)
    assert end == pytest.approx(np.exp(-200), rel=200 * 2e-4, abs=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"atol": 1e-8}, {"engine": "diffrax"}, {"solver": diffrax.Kvaerno5()}],
    ids=["lanes", "atol", "diffrax", "implicit"],
)
@pytest.mark.slow
def test_an_oscillation_that_has_died_away_grows_again(options):
    def field(t, x):
        return [x[1], -100 * (x[0] - x[2]) + jnp.where(t < 40, -4, 2) * x[1], 0 * x[2]]

    # About a rest at 7, the motion falls below rounding. From rest itself, there is none.
    starts = [[1, 0, 0], [8, 0, 7], [7, 0, 7]]
    found = ac.region_of_attraction(unforced(field, 3), starts, t1=150, **options)
    assert found["outcome"].values[:2].tolist() == [Outcome.DIVERGED] * 2
    assert found["late_error"][2] == pytest.approx(7 * np.sqrt(2))


@pytest.mark.slow
def test_a_stiff_loop_turns_unstable_after_an_underflow():
    pole = ac.waveforms.Step(50.0, time=500.0, before=-1.0)
    loop = unforced(lambda t, x: [pole(t)[0] * x[0] + x[1], -1e5 * (x[1] + 2 * x[0])], 2)
    found = ac.region_of_attraction(loop, [1, 0], t1=1000)
    assert (found["outcome"].item(), found.attrs["stiff_runs"]) == (Outcome.DIVERGED, 1)


@pytest.mark.slow
def test_a_fast_mode_that_drifts_unstable_is_seen_beneath_a_slow_one():
    def field(t, x):
        damping = 2e3 * (50 - t) / 50
        return [-0.2 * x[0], x[2], -1e8 * (x[1] - x[0]) - damping * x[2]]

    found = ac.region_of_attraction(unforced(field, 3), [1, 0, 0], t1=100)
    assert (found["outcome"].item(), found.attrs["stiff_runs"]) == (Outcome.DIVERGED, 1)


def test_a_burst_under_leakage_comes_on_time(integrator):
    def in_logarithms(t, y):
        return [1 - y[1], 10 * np.exp(2 * y[0]) - 0.1 * y[1]]

    def burst(t, y):
        return y[0] - np.log(0.01)

    exact = scipy.integrate.solve_ivp(
        in_logarithms, (0, 200), [np.log(4), 0], events=burst, rtol=1e-10, atol=1e-12, max_step=0.5
    )
    time = exact.t_events[0][1]
    loop = unforced(lambda t, x: [(1 - x[1]) * x[0], 10 * x[0] ** 2 - 0.1 * x[1]], 2)
    assert time > 100
    # It grows by a factor e in each unit of time, so this is how late or early it is.
    assert abs(np.log(final(loop, [4, 0], t1=time, engine=integrator) / 0.01)) < 0.003 * time


NOISY = {
    "a weight cancelled": lambda t, x: [x[1], (9.81 - 4 * x[0] - 3 * x[1]) - 9.81, x[0] - x[2]],
    "an exponential": lambda t, x: [x[1], 1 - jnp.exp(x[0]) - 2 * x[1], -x[2]],
    "only noise": lambda t, x: [-x[0], x[2], (0.1 * x[0] + 3) - 3 - 0.1 * x[0] - x[1] - x[2]],
}


@pytest.mark.parametrize("name", NOISY)
def test_rounding_in_the_model_is_not_chased(name, integrator):
    starts = np.c_[np.geomspace(1e-5, 1, 16), np.zeros((16, 2))]
    found = ac.region_of_attraction(unforced(NOISY[name], 3), starts, t1=100, engine=integrator)
    assert (found["outcome"] == Outcome.CONVERGED).all()
    assert found["steps"].max() < 1500


def test_a_long_chain_of_lags_leaves_zero():
    loop = unforced(lambda t, x: jnp.append(1, x[:-1]) - x, 12)
    assert final(loop, np.zeros(12), "x12", t1=9) == pytest.approx(
        scipy.special.gammainc(12, 9), rel=1e-5
    )


# Each has the area given, times its width.
PULSES = {
    "window": (lambda z: jnp.where((z > 0) & (z < 1), 1, 0), 1),
    "size": (lambda z: 1.0 * (abs(z) < 1), 2),
    "square": (lambda z: jnp.heaviside(1 - z * z, 0), 2),
    "signs": (lambda z: jnp.sign(z) - jnp.sign(z - 1), 2),
    "triangle": (lambda z: jnp.maximum(1 - abs(z), 0), 1),
    "gust": (lambda z: 1 - jnp.cos(2 * jnp.pi * jnp.clip(z, 0, 1)), 1),
    "table": (lambda z: jnp.interp(z, jnp.array([-1e9, 0, 1, 2]), jnp.array([0, 0, 1.0, 0])), 1),
    "branch": (lambda z: jax.lax.cond(z > 0, lambda: 1.0 * (z < 1), lambda: 0.0), 1),
    "floor": (lambda z: 1.0 * (jnp.floor(z / 2**10) == 0) * (z < 3), 3),
}
SMOOTH_PULSES = {
    "bell": (lambda z: jnp.exp(-z * z), np.sqrt(np.pi)),
    "flat bell": (lambda z: jnp.exp(-(z**6)), 2 * scipy.special.gamma(7 / 6)),
    "cusp": (lambda z: jnp.exp(-abs(z)), 2),
    "tanh": (lambda z: jnp.tanh(z) - jnp.tanh(z - 1), 2),
    "rational": (lambda z: 1 / (1 + z**4), np.pi / np.sqrt(2)),
    "scan": (
        lambda z: jax.lax.scan(
            lambda s, c: (s + jnp.exp(-((z - c) ** 2)), s), 0.0, 9.0 * np.arange(3)
        )[0],
        3 * np.sqrt(np.pi),
    ),
    "sech": (lambda z: jnp.cosh(z) ** -2, 2),
}


class Pulsed(ac.Plant):
    """A mass that feels a pulse, in time or as it coasts along."""

    shape: str
    in_time: bool
    centre: float = 500.3
    width: float = 1.0
    state_names, input_names = ("place", "impulse"), ()

    def dynamics(self, t, x, u):
        z = ((t if self.in_time else x[0]) - self.centre) / self.width
        return jnp.array([1.0, (PULSES | SMOOTH_PULSES)[self.shape][0](z) / self.width])


@pytest.mark.parametrize(
    ("shape", "in_time", "engine"),
    [
        *((shape, True, "lanes") for shape in PULSES | SMOOTH_PULSES),
        *((shape, False, "lanes") for shape in ("size", "square", "gust", "table")),
        ("bell", True, "diffrax"),
        ("size", False, "diffrax"),
        ("window", True, "xla"),
    ],
)
@pytest.mark.slow
def test_a_short_pulse_is_seen(shape, in_time, engine):
    bounds = {"plant.centre": (100, 900), "impulse": (0, 1)}
    starts = ac.Box(bounds, samples=16).rows(0, 16)
    points = ac.Points({"plant.centre": starts[:, 0], "impulse": starts[:, 1].round()})
    options = {"over": {"plant.width": [1, 1e-2, 1e-5]}, "engine": engine}
    found = ac.sweep(
        ac.ClosedLoop(Pulsed(shape, in_time)),
        points,
        t1=987,
        metrics={"end": metrics.final("impulse")},
        **options,
    )
    area = (PULSES | SMOOTH_PULSES)[shape][1]
    np.testing.assert_allclose(found["end"] - starts[:, 1].round(), area, rtol=3e-4)


def test_a_train_of_short_pulses_is_seen():
    loop = unforced(lambda t, x: [jnp.where(t % 10 < 1e-3, 1e3, 0), jnp.sin(t) ** 2000], 2)
    assert final(loop, [0, 1], t1=995) == pytest.approx(100, rel=1e-4)
    each = scipy.special.beta(0.5, 1000.5)
    assert final(loop, [0, 1], "x2", t1=100 * np.pi) == pytest.approx(1 + 100 * each, rel=1e-4)


def test_a_narrow_limit_is_seen():
    class Fenced(Lag):
        def limits(self, t, x):
            return jnp.where(abs(x[0] - 0.4) < 1e-6, -1.0, 1.0)

    assert ac.sweep(ac.ClosedLoop(Fenced()), [1], t1=10)["reason"].item() == Reason.LIMIT


@pytest.mark.slow
def test_a_measure_agrees_with_the_samples():
    loop = ac.ClosedLoop(Lag(), disturbance=lambda t: jnp.exp(-(((t - 61.7) / 1e-3) ** 2)))
    run = ac.simulate(loop, [0], t1=100, ts=np.linspace(61.69, 61.72, 3001))
    measured = run.measure({"x": metrics.peak("x"), "push": metrics.peak("disturbance")})
    assert float(measured["x"]) == pytest.approx(float(run["x"].max()), rel=1e-4)
    assert float(measured["push"]) == pytest.approx(1, rel=1e-4)


def test_float32_takes_no_rounding_for_chattering():
    loop = ac.ClosedLoop(
        Lag(), disturbance=ac.waveforms.Sine(1, 2000), hardware=ac.Hardware(saturation=5)
    )
    found = ac.sweep(loop, [1], t1=200, precision="float32", rtol=1e-5)
    assert found["reason"].item() == Reason.NONE
    assert found["steps"].item() > 100_000
