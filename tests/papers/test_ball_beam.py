"""The ball and beam, against its physics and values from an eighth-order method at rtol 1e-11."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adaptivectl as ac
from adaptivectl.adaptation import Projection, RandomSigmoidNetwork, SigmaModification
from adaptivectl.controllers import TwoStageNeural
from adaptivectl.loop import parameter
from adaptivectl.plants import BallAndBeam

pytestmark = pytest.mark.thorough

PLANT = BallAndBeam()
MOVING = np.array([0.3, 0.2, 0.4, -0.5])
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
PD_ONLY = {"learning_rate": [0, 0]}
METRICS = {
    "settles": ac.metrics.settling_time(band=0.0096),
    "error": ac.metrics.final("error[0]"),
    "least": ac.metrics.minimum("s"),
    "most": ac.metrics.maximum("s"),
    "angle": ac.metrics.peak("phi"),
    "torque": ac.metrics.peak("tau"),
    "x": ac.metrics.final("x"),
    "u": ac.metrics.final("tau"),
    "learnt": ac.metrics.final("network"),
}


def beam_loop(**settings):
    return ac.ClosedLoop(PLANT, TwoStageNeural(**settings), reference=0.5)


def measured(t1=8, **settings):
    return ac.sweep(beam_loop(**settings), t1=t1, metrics=METRICS, **TIGHT).squeeze()


def test_the_plant_alone():
    rate = PLANT.dynamics(0.0, MOVING, np.ones(1))
    np.testing.assert_allclose(rate[2:], [1.27573875, -0.57562436], atol=1e-8)
    assert PLANT.energy(MOVING) == pytest.approx(0.25552605, abs=1e-8)
    metrics = {"x": METRICS["x"], "drift": ac.metrics.total_variation("energy")}
    end = ac.sweep(ac.ClosedLoop(PLANT), MOVING, t1=0.5, metrics=metrics, rtol=1e-12, atol=1e-13)
    expected = [0.25158082, -0.98987884, -1.86457775, -3.56294992]
    np.testing.assert_allclose(end["x"][0], expected, atol=1e-8)
    assert end["drift"] < 1e-9


@jax.jit
def mechanics(plant, x, torque):
    rate = plant.dynamics(0.0, x, torque[None])
    mass, mass_rate = jax.jvp(plant.mass_matrix, (x,), (rate,))
    coriolis = plant.coriolis_matrix(x)
    forces = mass @ rate[2:] + coriolis @ x[2:] + plant.gravity_load(x)
    return mass_rate - 2 * coriolis, jax.jvp(plant.energy, (x,), (rate,))[1], forces


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_skew_symmetry_and_the_power_balance(seed):
    random = np.random.default_rng(seed)
    plant, x, torque = (
        BallAndBeam(*random.uniform(0.05, 2, 6)),
        *np.split(random.normal(size=5), [4]),
    )
    skew, power, forces = mechanics(plant, x, torque[0])
    np.testing.assert_allclose(skew, -skew.T, atol=1e-12)
    assert power == pytest.approx(torque[0] * x[3], abs=1e-10)
    np.testing.assert_allclose(forces, [0, torque[0]], atol=1e-10)


@pytest.mark.parametrize(
    ("settings", "t", "expected"),
    [
        ({}, 0.5, [0.04132972, 0.08620903, 1.08421873, 0.00033174, 0.99265734]),
        ({}, 1, [0.17001280, 0.00205035, 1.23080840, 0.00030974, 1.22180474]),
        ({}, 2, [0.40749513, -0.02488772, 0.97997493, 0.00015931, 1.03841466]),
        ({}, 4, [0.50312979, -0.00141779, 0.88674209, 0.00002256, 0.88889102]),
        ({}, 8, [0.50007663, 0.00000379, 0.89032929, 0.00002212, 0.89032390]),
        (PD_ONLY, 1, [0.12102435, -0.00841712, 1.27158818, 0, 0]),
        (PD_ONLY, 8, [0.33055436, -0.00000953, 1.04819153, 0, 0]),
        ({"sine_limit": 0.05}, 2, [0.33506432, -0.02595533, 1.05776588, 0.00059714, 1.11915611]),
    ],
)
def test_the_closed_loop(settings, t, expected):
    end = measured(t, **settings)
    np.testing.assert_allclose(
        np.hstack([end["x"][:2], end["u"], end["learnt"]]), expected, atol=2e-8
    )


@pytest.mark.parametrize(
    ("settings", "settles", "expected"),
    [
        ({}, 2.982, [0.0000766, 0.018696, 0.503156, 0.092941, 3.336864]),
        (PD_ONLY, np.nan, [-0.1694456, 0.018554, 0.330554, 0.079915, 2.518293]),
    ],
)
def test_metrics(settings, settles, expected):
    # The reference took its times and peaks on a 1 ms grid, which cuts the torque's sharp one.
    run = measured(**settings)
    np.testing.assert_allclose(run["settles"], settles, atol=1e-3)
    ours = [run[name] for name in ("error", "least", "most", "angle")]
    np.testing.assert_allclose(ours, expected[:-1], atol=1e-6)
    assert 0 <= run["torque"] - expected[-1] < 3e-5


@pytest.mark.parametrize("seed", range(20))
def test_any_random_first_layer_serves(seed):
    run = measured(network=RandomSigmoidNetwork.seeded(8, 10, seed=seed))
    assert run["settles"] < 4
    assert abs(run["error"]) < 2e-3
    assert 0.07 < run["angle"] < 0.13


def test_where_the_loop_rests():
    learnt = ac.linearise(beam_loop())
    np.testing.assert_allclose([*learnt.x, *learnt.u], [0.5, 0, 0, 0, 0.890398], atol=1e-6)
    offset = ac.linearise(beam_loop(**PD_ONLY))
    assert 0.5 - offset.x[0] == pytest.approx(0.169407, abs=1e-6)
    assert measured(40, **PD_ONLY)["error"].item() == pytest.approx(-0.169407, abs=1e-6)


def test_with_one_learning_rate_the_ball_falls_off():
    run = measured(learning_rate=[5, 5])
    assert (run["outcome"], run["reason"]) == (ac.Outcome.DIVERGED, ac.Reason.LIMIT)
    assert run["end_time"].item() == pytest.approx(2.5, abs=0.05)


def test_the_map_runs_natively_and_agrees_with_diffrax():
    grid = ac.Grid(s=np.linspace(0.02, 0.98, 12), s_rate=np.linspace(-2, 2, 12))
    native, reference = (
        ac.region_of_attraction(beam_loop(), grid, t1=12, tolerance=0.01, engine=engine)
        for engine in ("lanes", "diffrax")
    )
    assert native.attrs["path"] == "native"
    assert 0.2 < (native["outcome"] == ac.Outcome.CONVERGED).mean() < 0.8
    np.testing.assert_array_equal(native["outcome"], reference["outcome"])


def test_gradients_match_finite_differences():
    loop, cost = beam_loop(), ac.metrics.ise()
    paths = ["controller.learning_rate[1]", "plant.a1"]
    _, slopes = ac.gradient(loop, t1=4, cost=cost, wrt=paths, **TIGHT)
    for path in paths:
        value = float(parameter(loop, path))
        low, high = (
            ac.sweep(loop.with_parameters({path: value * k}), t1=4, metrics={"cost": cost}, **TIGHT)
            for k in (0.999, 1.001)
        )
        slope = (high["cost"] - low["cost"]).item() / (0.002 * value)
        assert slopes[path] == pytest.approx(slope, rel=1e-4)


class Hovercraft(ac.Plant):
    """Tilting its thrust moves it sideways, and its load is off centre."""

    state_names = ("position", "tilt", "speed", "tilt_rate")
    input_names = ("torque",)

    def dynamics(self, t, x, u):
        return jnp.array([x[2], x[3], 9.81 * jnp.sin(x[1]), (u[0] - 0.4) / 0.1])


def test_a_users_plant_follows_a_moving_reference_and_leakage_leaves_an_error():
    law = TwoStageNeural(gain=[2, 3], weight=9.81, modifications=[SigmaModification(0)])
    loop = ac.ClosedLoop(Hovercraft(), law, reference=lambda t: 0.01 * t)
    over = {"controller.modifications[0].sigma": [0, 5]}
    table = ac.sweep(loop, t1=20, over=over, metrics={"error": ac.metrics.steady_error()})
    assert table["error"][0] < 1e-3
    assert table["error"][1] > 0.05


def test_projection_holds_the_weights_between_samples():
    law = TwoStageNeural(modifications=[Projection(-0.1, 0.1, layer=1e-6)])
    loop = ac.ClosedLoop(PLANT, law, reference=0.5, hardware=ac.Hardware(sample_time=0.002))
    table = ac.sweep(loop, t1=1, metrics={"weight": ac.metrics.peak("inner")})
    assert table["weight"].item() == pytest.approx(0.1, abs=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ac.ClosedLoop(PLANT, TwoStageNeural()), "no reference"),
        (lambda: ac.ClosedLoop(PLANT, TwoStageNeural(), [0.5, 0]), "position alone"),
        (lambda: ac.ClosedLoop(ac.plants.IntegratorChain(3), TwoStageNeural(), 1), "an angle"),
        (lambda: beam_loop(gain=3), "outer stage's, then"),
        (lambda: beam_loop(sine_limit=1), "below 1"),
        (lambda: beam_loop(network=10), "network is"),
        (lambda: beam_loop(network=RandomSigmoidNetwork.seeded(4, 10)), "input has shape"),
        (lambda: BallAndBeam(a1=-1), "above zero"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()
