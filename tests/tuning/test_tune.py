import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from models import Lag, SecondOrder

import adaptivectl as ac
from adaptivectl.compiler import Kernel

GAIN = "controller.gain"
QUADRATIC = ac.metrics.ise("x") + ac.metrics.ise("u")
PEAK = ac.metrics.peak("u")


def first_order(gain, pole=-1.0):
    return ac.ClosedLoop(Lag(pole), ac.controllers.StateFeedback([[gain]]))


def tune(gain=5.0, pole=-1.0, starts=(1.0,), **settings):
    """From x = 1 the cost is (1 + gain^2) / (2 (pole + gain))."""
    return ac.tune(
        first_order(gain, pole), starts, **({"t1": 40, "cost": QUADRATIC, "wrt": GAIN} | settings)
    )


def gain_of(tuned):
    return tuned.loop.controller.gain.item()


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.floats(-3, 1), st.floats(0.3, 30))
def test_default_finds_the_riccati_gain(pole, margin):
    tuned, best = tune(margin - pole, pole), np.hypot(pole, 1) - pole
    assert gain_of(tuned) == pytest.approx(best, rel=2e-3)
    assert tuned.cost == pytest.approx(best, rel=1e-5)
    assert tuned.succeeded
    assert (np.diff(tuned.history["cost"], axis=0) <= 0).all()


@pytest.mark.parametrize(
    "optimiser",
    [optax.adam(0.05), optax.sgd(20.0), optax.lbfgs(), optax.contrib.dog()],
    ids=["adam", "wild", "own line search", "slow start"],
)
def test_any_optax_optimiser_and_no_step_into_instability(optimiser):
    tuned = tune(optimiser=optimiser, iterations=120)
    assert tuned.cost == pytest.approx(1 + np.sqrt(2), rel=1e-2)
    assert np.isfinite(tuned.history["cost"]).all()
    assert (tuned.history[GAIN] > 1).all()


def test_a_limit_is_met_where_it_binds():
    tuned = tune(limits={"peak": (PEAK, 2)}, starts=[0.5, 1])
    assert 1.99 < gain_of(tuned) <= 2
    assert tuned.met == {"peak": True}


def test_a_limit_that_cannot_be_met_is_reported():
    tuned = tune(limits={"peak": (PEAK, 0.5)})
    assert (tuned.met, tuned.succeeded) == ({"peak": False}, False)
    assert "'peak' is not met" in tuned.message
    assert "NOT MET" in repr(tuned)


@pytest.mark.slow
def test_a_settling_limit_is_met_from_a_loop_that_does_not_settle():
    tuned = tune(1.01, limits={"settling": (ac.metrics.settling_time("x"), 2)})
    assert gain_of(tuned) == pytest.approx(1 + np.log(50) / 2, rel=1e-3)
    assert tuned.training["settling"].values.tolist() == [np.inf, pytest.approx(1.998, abs=2e-3)]


def test_bounds_hold_and_positive_gains_stay_positive():
    assert gain_of(tune(bounds={f"{GAIN}[0, 0]": (3, np.inf)})) == 3
    # On a stable plant, the least effort is at zero gain.
    tuned = tune(pole=1, cost=ac.metrics.ise("x") * 0 + ac.metrics.ise("u"), positive=[GAIN])
    assert 0 < tuned.history[GAIN].min() < 1e-3


@pytest.mark.parametrize("tail", [1, 0.25])
def test_mean_or_worst_tail_over_uncertain_plants(tail):
    poles = np.array([-2, -1, 0, 1.0])
    tuned = tune(starts=ac.Points({"plant.pole": poles}, x=1), tail=tail)
    worst = poles[: int(4 * tail)]
    best = scipy.optimize.minimize_scalar(
        lambda k: np.mean((1 + k**2) / (2 * (worst + k))), bounds=(2.1, 9)
    )
    assert [gain_of(tuned), tuned.cost] == pytest.approx([best.x, best.fun], rel=2e-3)
    assert tuned.training["cost"].item(1) == pytest.approx(best.fun, rel=1e-4)


@pytest.mark.slow
def test_several_guesses_find_the_deeper_of_two_minima():
    # u / x is minus the gain. This is the user's own cost, with wells near gains of 2 and 4.
    def wells(now):
        gain = -now["u"] / now["x"]
        return (gain - 2) ** 2 * (gain - 4) ** 2 + 0.1 * (5 - gain)

    settings = {"cost": ac.metrics.integral(wells), "t1": 1}
    assert gain_of(tune(1.9, **settings)) == pytest.approx(2.01, abs=0.01)
    for guesses in (8, [{GAIN: [[4.5]]}]):
        assert gain_of(tune(1.9, guesses=guesses, **settings)) == pytest.approx(4.01, abs=0.01)


def test_unstable_gains_recover_or_say_that_they_could_not():
    tuned = tune(-2.0)
    assert gain_of(tuned) == pytest.approx(1 + np.sqrt(2), rel=2e-3)
    assert tuned.table["lost"].values.tolist() == [1, 0]
    stuck = tune(-2.0, bounds={GAIN: (-5, 0.5)})
    assert (stuck.cost, stuck.succeeded) == (np.inf, False)
    assert "could not recover 1 of 1 starts" in stuck.message


def test_the_cost_cannot_be_lowered_by_losing_starts():
    # Effort alone would be least with no control, which lets the harder plant escape.
    starts = ac.Points({"plant.pole": [1, -1]}, x=1)
    effort = ac.metrics.ise("u").between(0, 0.1)
    tuned = tune(starts=starts, cost=effort, iterations=40)
    assert not tuned.history["lost"].any()
    assert gain_of(tuned) == pytest.approx(1 - np.log(1000) / 40, abs=0.02)
    assert "Fewer starts converge" in tuned.message
    assert not tuned.succeeded


def test_ctrl_c_keeps_the_best_so_far():
    seen = []

    def impatient(iteration):
        seen.append(iteration)
        if iteration.number == 2:
            raise KeyboardInterrupt

    tuned = tune(30.0, callback=impatient)
    assert tuned.interrupted
    assert tuned.cost == seen[-1].cost < tuned.training["cost"].item(0)
    assert str(seen[0]).startswith("iteration 1: cost")


def test_nothing_is_compiled_between_iterations(monkeypatch):
    compiled = []

    def listen(event, duration, **_):
        compiled.extend([event] * ("backend_compile" in event))

    def watch(iteration):
        if iteration.number == 1:
            compiled.clear()
            monkeypatch.setattr(Kernel, "__init__", lambda *args: compiled.append("native"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    tuned = tune(callback=watch, guesses=3, limits={"peak": (PEAK, 2)})
    jax.monitoring.unregister_event_duration_listener(listen)
    assert tuned.history.sizes["iteration"] > 10
    assert compiled == []


def test_held_out_starts_are_new_and_measured_truly():
    box = ac.Box(x=(1, 2), samples=16)
    tuned = tune(starts=box)
    unseen = tuned.held_out.rows(0, len(tuned.held_out))
    assert not np.isin(unseen, box.rows(0, 16)).any()
    expected = np.mean(unseen**2) * np.array([26 / 8, 1 + np.sqrt(2)])
    np.testing.assert_allclose(tuned.table["cost"], expected, rtol=1e-4)


def test_held_out_starts_are_near_a_lone_start_by_the_way_it_has_to_go():
    class Oven(SecondOrder):
        def dynamics(self, t, x, u):
            return super().dynamics(t, x - jnp.array([300, 0]), u)

    loop, start = ac.ClosedLoop(Oven(), target=[300, 0]), {"position": 300.01, "speed": 0}
    lone = ac.Points(start | {"plant.frequency": 1})
    tuned = ac.tune(loop, lone, t1=40, cost=ac.metrics.ise(), wrt="plant.damping")
    position, speed, frequency = tuned.held_out.bounds.values()
    assert position == pytest.approx((300.009, 300.011), abs=1e-6)
    assert 2e-4 < speed[1] == -speed[0] < 1e-3
    assert frequency == (1, 1)


class Weak(Lag):
    """The input is in units of `unit`."""

    unit: float = 1.0

    def dynamics(self, t, x, u):
        return super().dynamics(t, x, u / self.unit)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(("pole", "gain"), [(1, 0), (1, 1e-12), (-1, 0), (-1, 1e7)])
@pytest.mark.thorough
def test_a_gain_is_tuned_from_zero_or_from_afar_in_any_units(unit, pole, gain):
    loop = ac.ClosedLoop(Weak(pole, unit), ac.controllers.StateFeedback([[gain * unit]]))
    cost = ac.metrics.ise("x") + unit**-2 * ac.metrics.ise("u")
    tuned = ac.tune(loop, [1 / unit], t1=40, cost=cost, wrt=GAIN)
    assert gain_of(tuned) / unit == pytest.approx(np.sqrt(2) - pole, rel=5e-3)


def test_a_limit_far_from_zero_is_met_closely():
    limits = {"peak": (ac.metrics.maximum(lambda now: 300 - 1e-3 * now["u"]), 300.002)}
    assert 1.99 < gain_of(tune(limits=limits)) <= 2


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.thorough
def test_a_trade_off_from_an_unstable_loop_is_the_same_in_any_units(unit):
    def gains(unit):
        loop = ac.ClosedLoop(Weak(-1, unit), ac.controllers.StateFeedback([[-0.5 * unit]]))
        costs = {"error": ac.metrics.ise("x"), "effort": ac.metrics.ise("u")}
        return ac.trade_off(loop, [1], t1=40, costs=costs, wrt=GAIN, points=2)[GAIN] / unit

    np.testing.assert_allclose(gains(unit), gains(1.0), rtol=1e-2)


@pytest.mark.thorough
def test_cart_pendulum_halves_its_effort_and_settles_no_later():
    neuron = ac.controllers.SingleNeuron(c=[40, 5, 1, 1], eta=50)
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), neuron)
    effort, settling = ac.metrics.itse("u"), ac.metrics.settling_time("x", band=0.01)
    limits = {"settling": (settling, 40.7)}
    tuned = ac.tune(loop, t1=60, cost=effort, wrt="controller", limits=limits, iterations=60)
    np.testing.assert_allclose(tuned.training["cost"].item(0), 0.040019, rtol=1e-4)
    assert tuned.training["cost"].item(1) < 0.02
    assert tuned.training["settling"].item(1) < tuned.training["settling"].item(0)


@pytest.mark.slow
def test_region_grows_to_its_known_edge():
    class Cubic(Lag):
        def dynamics(self, t, x, u):
            return u + x**3

    # With u = -k x the region is |x| < sqrt(k).
    loop = ac.ClosedLoop(Cubic(), ac.controllers.StateFeedback([[1]]))
    starts = ac.Box(x=(-4, 4), samples=200)
    tuned = ac.tune(loop, starts, t1=20, cost="region", wrt=GAIN, bounds={GAIN: (0, 9)})
    np.testing.assert_allclose(tuned.table["converged"], [0.25, 0.75], atol=0.03)


@pytest.mark.thorough
def test_trade_off_follows_the_closed_form_and_everything_plots(tmp_path):
    costs = {"error": ac.metrics.ise("x"), "effort": ac.metrics.ise("u")}
    curve = ac.trade_off(first_order(2.0, pole=0), [1], t1=100, costs=costs, wrt=GAIN, points=3)
    # The costs are 1 / (2 k) and k / 2.
    np.testing.assert_allclose(curve[GAIN].squeeze(), 2 * 30.0 ** np.array([-0.5, 0, 0.5]), 5e-3)
    np.testing.assert_allclose(curve["error"] * curve["effort"], 0.25, rtol=1e-4)
    line = ac.plots.trade_off(ac.load(ac.save(curve, tmp_path / "curve.nc"))).axes[0].lines[0]
    np.testing.assert_array_equal(line.get_xdata(), curve["error"])

    tuned = tune(guesses=2)
    figure = ac.plots.tuning_history(ac.load(ac.save(tuned, tmp_path / "tuned.nc")))
    np.testing.assert_array_equal(figure.axes[0].lines[1].get_ydata(), tuned.history["cost"][:, 1])
    before, after = ac.plots.before_and_after(tuned, signals=["u"]).axes[0].lines
    assert [before.get_ydata()[0], after.get_ydata()[0]] == pytest.approx([-5, -gain_of(tuned)])


def test_a_parameter_with_no_effect_is_named():
    class Spare(Lag):
        unused: float = 1.0

    loop = ac.ClosedLoop(Spare(), ac.controllers.StateFeedback([[1]]))
    with pytest.raises(ac.InputError, match=r"^plant\.unused has no effect"):
        ac.tune(loop, [1], t1=5, cost=QUADRATIC, wrt=[GAIN, "plant.unused"])


def test_a_flat_cost_is_named():
    with pytest.raises(ac.InputError, match="no useful gradient"):
        tune(starts=[0])


def test_a_loops_own_checks_are_respected():
    class Checked(SecondOrder):
        def __check_init__(self):
            if not isinstance(self.damping, jax.core.Tracer) and self.damping > 0.4:
                raise ac.InputError("too much damping")

    cost = ac.metrics.integral(lambda now: jnp.sum(now["x"] ** 2))
    tuned = ac.tune(ac.ClosedLoop(Checked()), [1, 0], t1=30, cost=cost, wrt="plant.damping")
    assert 0.39 < tuned.loop.plant.damping <= 0.4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wrt": "hardware.queue"}, "an integer"),
        ({"wrt": "x"}, "Tune only parameters"),
        ({"cost": "effort"}, "Give a metric"),
        ({"limits": {"peak": PEAK}}, "the most that it may be"),
        ({"limits": {"cost": (PEAK, 1)}}, "taken"),
        ({"bounds": {GAIN: (3, 2)}}, "leaves no value"),
        ({"bounds": {"plant.pole": (0, 1)}}, "Unknown tuned path in bounds"),
        ({"gain": -1.0, "positive": [GAIN]}, "must stay positive"),
        ({"tail": 1.5}, "at most 1"),
        ({"guesses": 0}, "1 or more"),
        ({"optimiser": "adam"}, "optax.adam"),
        ({"held_out": ac.Points({GAIN + "[0, 0]": 1})}, "overlap"),
        ({"iteration": 3}, "Did you mean 'iterations'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ac.InputError, match=message):
        tune(**change)
