"""Long tables against the exact response of a lag to straight lines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from models import Lag

import adaptivectl as ac
from adaptivectl.loop.judging._long_tables import _stops

Table = ac.waveforms.Table
T = np.linspace(0, 20, 20_001)
WAVE = np.sin(T) + 0.3 * np.cos(2.3 * T)
METRICS = {"end": ac.metrics.final("x"), "peak": ac.metrics.peak("u")}


def response(values):
    """Of x' = u - x from rest, at the end."""
    h = T[1]
    mean = -np.expm1(-h) / h
    gains = (1 - mean) * values[1:] + (mean - np.exp(-h)) * values[:-1]
    return scipy.signal.lfilter([1], [1, -np.exp(-h)], gains)[-1]


class Feedforward(ac.Controller):
    def law(self, t, y, state, r):
        return r(t)


def driven(values):
    return ac.ClosedLoop(Lag(), Feedforward(), reference=Table(T, values))


def swept(values, **options):
    return ac.sweep(driven(values), [[0.0]], t1=20, metrics=METRICS, **options).squeeze()


LOGS = {
    "smooth": WAVE,
    "tiny": 1e-6 * WAVE,
    "large": 1e6 * WAVE,
    "rounded": WAVE.round(6),
    "spike": WAVE + 50 * (np.arange(T.size) == 19_003),
    "spike at rest": 1.0 * (np.arange(T.size) == 18_432),
    "narrow bump": WAVE + 3 * np.exp(-(((T - 18.7) / 0.01) ** 2)),
    "jump": WAVE + (T > 19.3),
}


@pytest.mark.parametrize("name", LOGS)
def test_accuracy_sets_the_steps_and_nothing_is_stepped_over(name):
    values, result = LOGS[name], swept(LOGS[name])
    assert result["steps"] < T.size / 15
    assert result["end"] == pytest.approx(response(values), rel=1e-6, abs=0)
    assert result["peak"] == pytest.approx(abs(values).max(), rel=1e-5, abs=0)


def test_a_tighter_tolerance_or_a_noisy_log_is_followed_exactly():
    noisy = WAVE + np.random.default_rng(0).normal(0, 1e-3, T.size)
    assert swept(noisy)["end"] == pytest.approx(response(noisy), rel=1e-9)
    assert swept(WAVE, rtol=1e-10)["end"] == pytest.approx(response(WAVE), rel=1e-9)


def test_repeated_times_and_changes_of_a_held_value_are_stops():
    times = np.sort(np.r_[T, T[777]])
    assert T[777] in _stops(Table(times, 1.0 * (np.arange(times.size) > 777)), 1e-6)
    stops = _stops(Table(T, 1 + 1e-9 * (np.arange(T.size) >= 777), "hold"), 1e-6)
    assert T[777] in stops
    assert np.isfinite(stops).sum() < 40


@pytest.mark.parametrize("path", ["reference.values", "reference.values[19000]"])
def test_a_swept_table_is_native_and_lands_on_every_row(path):
    logs = np.outer(np.arange(1, 7), np.arange(T.size) == 19_000)
    over = logs if path.endswith("values") else logs[:, 19_000]
    result = swept(0 * T, over={path: over}, engine="native")
    np.testing.assert_allclose(result["end"], list(map(response, logs)), rtol=1e-7)


def test_a_law_that_takes_the_slope_gets_every_row():
    class Inverse(ac.Controller):
        def law(self, t, y, state, r):
            return r(t) + r.derivative(t)

    loop = ac.ClosedLoop(Lag(), Inverse(), reference=Table(T[:2001], WAVE[:2001]))
    result = ac.sweep(loop, [[WAVE[0]]], t1=2, metrics=METRICS)
    assert result["end"].item() == pytest.approx(WAVE[2000], rel=1e-10)


@pytest.mark.thorough
def test_simulate_and_gradients_agree():
    values = LOGS["spike"]
    loop = driven(values)
    assert ac.simulate(loop, [0.0], t1=20).x[-1, 0] == pytest.approx(response(values), rel=3e-6)
    slope = jax.grad(lambda x: ac.simulate(loop, x, t1=2).x[-1, 0])(jnp.zeros(1))
    assert slope.item() == pytest.approx(np.exp(-2), rel=1e-5)
    end = ac.metrics.final("x")
    _, found = ac.gradient(loop, [[0.0]], t1=20, cost=end, wrt=["plant.pole"])
    ends = swept(values, over={"plant.pole": [0.9999, 1.0001]}, rtol=1e-10)["end"]
    assert found["plant.pole"] == pytest.approx(np.diff(ends).item() / 2e-4, rel=1e-4)
