import control
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from models import Lag

import adaptivectl as ac
from adaptivectl.controllers import PID, StateFeedback
from adaptivectl.plants import StateSpace

GAIN = "controller.gain"


def tune(margins, starts=(1.0,), gain=0.2, **hardware):
    """L = gain / (z - 1) at a sample time of 1. The error is least at a gain of 1.27."""
    loop = ac.ClosedLoop(Lag(0), StateFeedback([[gain]]), hardware=ac.Hardware(1, **hardware))
    options = {"t1": 60, "cost": ac.metrics.ise("x"), "wrt": GAIN, "held_out": starts}
    return ac.tune(loop, starts, margins=margins, **options)


def largest_gain(name, value):
    # The crossover is at 2 asin(gain / 2), where the phase margin is a right angle less half that.
    def delay(gain):
        return np.pi / 4 / np.arcsin(gain / 2) - 0.5 - value

    return {
        "gain": lambda: 2 / value,
        "phase": lambda: 2 * np.cos(np.radians(value)),
        "delay": lambda: scipy.optimize.brentq(delay, 0.01, 2),
        "sensitivity": lambda: 2 - 2 / value,
    }[name]()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("phase", 70),
        pytest.param("gain", 4, marks=pytest.mark.thorough),
        pytest.param("delay", 2, marks=pytest.mark.thorough),
        pytest.param("sensitivity", 1.4, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.slow
def test_each_margin_holds_the_gain_at_its_closed_form(name, value):
    tuned = tune({name: value})
    assert 0.99 < tuned.parameters[GAIN].item() / largest_gain(name, value) <= 1
    assert (list(tuned.met.values()), tuned.succeeded) == ([True], True)


@pytest.mark.thorough
def test_a_margin_is_won_from_an_unstable_start():
    tuned = tune({"gain": 4, "phase": 45}, gain=2.02)
    assert tuned.table["gain margin"].values == pytest.approx([1, 4], rel=1e-2)
    assert "least 45: met" in repr(tuned)


@pytest.mark.thorough
def test_a_margin_that_cannot_be_met_is_reported():
    tuned = tune({"phase": 100})
    assert (tuned.met, tuned.succeeded) == ({"phase margin": False}, False)
    assert "'phase margin' is not met" in tuned.message


@pytest.mark.thorough
def test_margins_hold_without_derivatives():
    assert 0.495 < tune({"gain": 4}, quantisation=0.01).parameters[GAIN].item() <= 0.5


@pytest.mark.thorough
def test_the_worst_of_uncertain_dead_times_sets_the_gain():
    loop = ac.ClosedLoop(Lag(0), StateFeedback([[0.1]]), hardware=ac.Hardware(delay=1))
    starts = ac.Points({"hardware.delay": [0.5, 1, 2]}, x=1)
    tuned = ac.tune(loop, starts, t1=60, cost=ac.metrics.ise("x"), wrt=GAIN, margins={"gain": 4})
    assert tuned.parameters[GAIN].item() == pytest.approx(np.pi / 16, rel=3e-3)


@pytest.mark.thorough
def test_margins_are_those_at_each_designs_own_operating_point():
    class Tank(ac.Plant):
        state_names, input_names = ("level",), ("inflow",)

        def default_start(self):
            return jnp.ones(1)

        def dynamics(self, t, x, u):
            return u - jnp.sqrt(x)

    step, hardware = ac.waveforms.Step(4, time=1, before=1), ac.Hardware(lag=0.5)
    loop = ac.ClosedLoop(Tank(), PID(1, 0.3), reference=step, hardware=hardware)
    settings = {"t1": 30, "cost": ac.metrics.iae(), "wrt": "controller"}
    tuned = ac.tune(loop, margins={"sensitivity": 1.4}, **settings)
    law = control.tf([float(tuned.loop.controller.kp), float(tuned.loop.controller.ki)], [1, 0])
    around = law * control.tf(1, [0.5, 1]) * control.tf(1, [1, 0.25])
    assert 1.39 < 1 / control.stability_margins(around)[2] <= 1.4


@pytest.mark.parametrize(
    ("margins", "message"),
    [
        ({"phaze": 45}, "Did you mean 'phase'"),
        ({"gain": 0.5}, "above 1"),
        ({"phase": 200}, "below 180"),
        ({"delay": -1}, "above zero"),
        (45, "Give one such as"),
    ],
)
def test_bad_input(margins, message):
    with pytest.raises(ac.InputError, match=message):
        tune(margins)


@pytest.mark.thorough
def test_a_loop_with_no_controller_has_no_margins():
    loop, cost = ac.ClosedLoop(StateSpace(-1, 1)), ac.metrics.ise("x")
    with pytest.raises(ac.InputError, match="no loop to break"):
        ac.tune(loop, [1], t1=5, cost=cost, wrt="plant.a", margins={"gain": 2})
