"""What each outcome means under the defaults, which hold no size."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, SecondOrder, unforced

import adaptivectl as ac
from adaptivectl import Outcome, Reason, Trend
from adaptivectl.controllers import PID

UNITS = np.array([1e-9, 1, 1e9])


def verdicts(loop, starts, **options):
    found = ac.region_of_attraction(loop, starts, **options)
    pairs = zip(found["outcome"].values.ravel(), found["late_trend"].values.ravel(), strict=True)
    return [(Outcome(outcome), Trend(trend)) for outcome, trend in pairs]


def test_an_undecided_run_says_why(integrator):
    class Forced(SecondOrder):
        push: float = 0.0

        def dynamics(self, t, x, u):
            return super().dynamics(t, x, u + self.push)

    kinds = {
        (0.7, 0): (Outcome.CONVERGED, Trend.FALLING),
        (0.02, 0): (Outcome.UNDECIDED, Trend.FALLING),
        (0.7, 1e-5): (Outcome.UNDECIDED, Trend.RESTING),
        (0, 0): (Outcome.UNDECIDED, Trend.OSCILLATING),
        (-0.02, 0): (Outcome.UNDECIDED, Trend.GROWING),
        (-0.2, 0): (Outcome.DIVERGED, Trend.GROWING),
    }
    damping, push = np.repeat(list(kinds), len(UNITS), axis=0).T
    sizes = np.tile(UNITS, len(kinds))
    starts = ac.Points({"plant.damping": damping, "plant.push": push * sizes}, position=sizes)
    found = verdicts(ac.ClosedLoop(Forced()), starts, t1=100, engine=integrator)
    assert found == [kind for kind in kinds.values() for _ in UNITS]


def test_the_late_error_is_the_largest_in_the_last_tenth(engine):
    loop = ac.ClosedLoop(SecondOrder(), reference=0)
    over = {"plant.damping": [0, 0.05, 1]}
    found = ac.sweep(loop, [1, 0], t1=40, over=over, engine=engine)
    t, spin = np.linspace(36, 40, 100_001), np.sqrt(1 - 0.05**2)
    ringing = np.exp(-0.05 * t) * (np.cos(spin * t) + 0.05 / spin * np.sin(spin * t))
    exact = [1, abs(ringing).max(), 37 * np.exp(-36)]
    np.testing.assert_allclose(found["late_error"].squeeze(), exact, rtol=3e-3)


def test_a_set_point_of_any_size_is_reached():
    loop = ac.ClosedLoop(Lag(), PID(kp=2, ki=2), reference=1.0)
    found = ac.region_of_attraction(loop, [0], t1=60, over={"reference.value": [1e-9, 3000, 1e9]})
    assert (found["outcome"] == Outcome.CONVERGED).all()
    np.testing.assert_allclose(found["settling_time"], np.log(1000) / 2, rtol=1e-4)


def test_a_small_motion_about_a_large_value_is_judged_by_itself():
    def field(t, x):
        return [x[1], 300 - x[0] - x[2] * x[1], 0 * x[2]]

    loop = unforced(field, 3, reference=300.0)
    found = verdicts(loop, [[300.001, 0, 1], [300.001, 0, 0], [300, 0, 0]], t1=100)
    assert [outcome for outcome, _ in found] == [
        Outcome.CONVERGED,
        Outcome.UNDECIDED,
        Outcome.CONVERGED,
    ]


def test_distance_may_drift_but_a_hidden_mode_may_not_grow():
    loop = unforced(lambda t, x: [30 - x[0], x[0] + x[2] * x[1], 0 * x[2]], 3, reference=30.0)
    outcomes = [outcome for outcome, _ in verdicts(loop, [[0, 0, 0], [0, 1, 0.5]], t1=50)]
    assert outcomes == [Outcome.CONVERGED, Outcome.DIVERGED]


@pytest.mark.parametrize("sample_time", [None, 0.01])
def test_weights_that_run_away_have_diverged(sample_time):
    class Runaway(ac.Controller):
        def initial_state(self, t, x, r):
            return jnp.ones(12)

        def law(self, t, x, state, r):
            return ac.Action(0.0, state.at[1:].set(0))

    loop = ac.ClosedLoop(Lag(), Runaway(), hardware=ac.Hardware(sample_time))
    over = {"plant.pole": [1]}
    for t1 in (20, 2000):  # the second overflows
        assert verdicts(loop, [1], t1=t1, over=over)[0][0] == Outcome.DIVERGED


def test_a_stable_linear_loop_never_diverges_however_far_it_goes():
    def field(t, x):
        return [1e4 * x[1] - 1e-3 * x[0], 1e4 * x[2] - 1e-3 * x[1], -1e-3 * x[2]]

    loop = unforced(field, 3)
    assert verdicts(loop, [1e-9, 1e-9, 1], t1=10) == [(Outcome.UNDECIDED, Trend.GROWING)]
    assert verdicts(loop, [1e-9, 1e-9, 1], t1=3e4) == [(Outcome.CONVERGED, Trend.FALLING)]


BLOW_UPS = {
    "in finite time": (lambda t, x: [x[0] ** 9, -x[1]], 10),
    "as a logarithm": (lambda t, x: [jnp.exp(x[0]), -x[1]], 10),
    "ever faster": (lambda t, x: [x[1], 0.2 * x[1] - x[0] ** 3], 1000),
    "as a power of time": (lambda t, x: [x[1], jnp.tanh(x[0])], 100),
}


@pytest.mark.parametrize("name", BLOW_UPS)
def test_growth_without_bound_has_diverged(name):
    field, t1 = BLOW_UPS[name]
    found = ac.region_of_attraction(unforced(field, 2), [2, 1], t1=t1)
    assert (found["outcome"].item(), found["reason"].item()) == (Outcome.DIVERGED, Reason.ESCAPED)
    assert found["steps"].item() < 500_000


def test_a_singularity_that_stays_bounded_has_failed():
    found = ac.region_of_attraction(unforced(lambda t, x: [1 / (1 - x[0])]), [0.5], t1=1)
    assert found["outcome"].item() == Outcome.FAILED


@pytest.mark.slow
def test_a_small_start_may_burst_and_converge(chain):
    slow = chain.with_parameters({"controller.eta": 0.5})
    run = ac.simulate(slow, [1e-5, 0, 0], t1=400)
    assert run.outcome == Outcome.CONVERGED
    assert abs(run["x1"]).max() > 0.1


def test_given_sizes_keep_their_absolute_meaning():
    loop = unforced(lambda t, x: [0.01 - x[0]])
    assert verdicts(loop, [1], t1=30)[0] == (Outcome.UNDECIDED, Trend.RESTING)
    assert verdicts(loop, [1], t1=30, tolerance=0.011)[0][0] == Outcome.CONVERGED
    assert verdicts(loop, [0], t1=30, escape=0.009)[0][0] == Outcome.DIVERGED


def test_a_declared_scale_is_what_a_small_error_is_judged_by():
    class Large(SecondOrder):
        scales = property(lambda self: {"position": 1e4, "speed": 1e4})

    for plant, outcome in ((SecondOrder, Outcome.UNDECIDED), (Large, Outcome.CONVERGED)):
        assert verdicts(ac.ClosedLoop(plant(damping=0)), [1, 0], t1=100)[0][0] == outcome


def test_an_error_at_the_level_of_rounding_is_none(integrator):
    loop = unforced(lambda t, x: [0.74 - x[0], 1 - jnp.exp(x[1])], 2, target=[0.74, 0])
    starts = [[0.74 + 1e-12, 1], [0.74, 1e-13], [0.74, 1e-11]]
    found = ac.region_of_attraction(loop, starts, t1=60, engine=integrator)
    assert (found["outcome"] == Outcome.CONVERGED).all()


def test_noise_is_not_taken_for_growth():
    hardware = ac.Hardware(sample_time=0.05, noise=1e-4)
    loop = ac.ClosedLoop(Lag(), PID(kp=5), hardware=hardware)
    found = ac.region_of_attraction(loop, np.linspace(1, 2, 200), t1=100)
    assert (found["outcome"] == Outcome.CONVERGED).all()


def test_a_weight_that_noise_carries_through_zero_is_no_runaway(chain):
    noisy = chain.with_parameters({"hardware.sample_time": 0.01, "hardware.noise": 0.01})
    starts = np.random.default_rng(0).uniform(-0.3, 0.3, (2048, 3))
    assert not ac.sweep(noisy, starts, t1=20)["reason"].any()
