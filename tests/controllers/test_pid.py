import control
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.controllers import PID
from adaptivectl.plants import StateSpace

PLANT = control.tf(1, [1, 2, 1])
END = {"end": ac.metrics.final("output")}


def stepped(pid, plant=PLANT, **hardware):
    plant = StateSpace.from_control(plant)
    return ac.ClosedLoop(plant, pid, reference=1.0, hardware=ac.Hardware(**hardware))


def test_step_response_equals_python_controls():
    s = control.tf("s")
    pi, derivative = 3 + 2 / s, 0.5 * s / (0.05 * s + 1)
    times = np.linspace(0, 4, 9)
    expected = control.step_response(pi * control.feedback(PLANT, pi + derivative), times).outputs
    loop = stepped(PID(3, 2, 0.5, filter_time=0.05))
    ends = [ac.sweep(loop, t1=t1, metrics=END, engine="native")["end"].item() for t1 in times[1:]]
    np.testing.assert_allclose(ends, expected[1:], atol=1e-6)


def test_derivative_on_the_error_has_the_textbook_transfer_function():
    loop = stepped(PID(3, 2, 0.5, filter_time=0.05, derivative_on="error"))
    s = control.tf("s")
    expected = control.feedback(PLANT * (3 + 2 / s + 0.5 * s / (0.05 * s + 1)))
    closed = ac.to_control(ac.linearise(loop))["y", "reference1"]
    np.testing.assert_allclose(closed([0.3j, 2j, 50j]), expected([0.3j, 2j, 50j]), rtol=1e-9)


def test_sampled_filter_is_a_backward_difference_however_long_the_sample():
    h, z = 0.1, control.tf([1, 0], 1, 0.1)
    pi, s = 3 + 2 * h / (z - 1), (z - 1) / (h * z)
    closed = pi * control.feedback(PLANT.sample(h), pi + 0.5 * s / (0.5 / 300 * s + 1))
    expected = control.step_response(closed, h * np.arange(21)).outputs[-1]
    end = ac.sweep(stepped(PID(3, 2, 0.5), sample_time=h), t1=2, metrics=END, rtol=1e-10)["end"]
    assert end.item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(("kp", "lag"), [(3, 0.5 / 300), (0, 0.005)])
def test_the_default_filter_follows_the_gains(unit, kp, lag):
    law = PID(kp, 2 / unit, 0.5 * unit)
    cut = ac.linearise(ac.ClosedLoop(StateSpace(-1 / unit, 1 / unit), law), [0], broken=True)
    assert cut.poles[0].real == pytest.approx(-1 / (lag * unit))


def test_a_derivative_gain_may_be_zero():
    table = ac.sweep(stepped(PID(1, 0.5, 0)), t1=3, metrics=END)
    assert table["end"] == pytest.approx(
        ac.sweep(stepped(PID(1, 0.5)), t1=3, metrics=END)["end"], 1e-5
    )


def test_a_step_at_time_zero_kicks_the_derivative():
    s = control.tf("s")
    closed = control.feedback(PLANT * (3 + 0.5 * s / (0.05 * s + 1)))
    loop = stepped(PID(3, kd=0.5, filter_time=0.05, derivative_on="error"))
    expected = control.step_response(closed, [0, 0.5]).outputs[-1]
    assert ac.sweep(loop, t1=0.5, metrics=END)["end"].item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_lone_integral_stops_at_its_limit(unit):
    loop = ac.ClosedLoop(StateSpace(-1 / unit, 1 / unit), PID(0, 1 / unit, limit=0.5), reference=1)
    table = ac.sweep(loop, t1=5 * unit, metrics={"held": ac.metrics.final("integral[0]")})
    assert table["held"].item() == pytest.approx(0.5005, rel=1e-5)


def test_anti_windup_removes_the_overshoot_that_saturation_causes():
    def overshoot(pid):
        loop = stepped(pid, control.tf(1, [1, 0]), saturation=0.1)
        table = ac.sweep(loop, t1=100, metrics={"over": ac.metrics.overshoot()}, engine="native")
        assert table["outcome"].item() == ac.Outcome.CONVERGED
        return table["over"].item()

    assert overshoot(PID(1, 0.25)) > 50
    assert overshoot(PID(1, 0.25, limit=0.1)) < 10


@pytest.mark.parametrize("tracking_time", [None, 0.5])
def test_saturation_leaves_no_offset_when_ki_is_zero(tracking_time):
    loop = stepped(PID(2, 0, limit=0.1, tracking_time=tracking_time), control.tf(1, [1, 0]))
    assert ac.sweep(loop, t1=30)["outcome"].item() == ac.Outcome.CONVERGED


def test_lists_of_gains_make_one_loop_for_each_output():
    loop = ac.ClosedLoop(StateSpace(-np.eye(2), np.eye(2)), PID([1, 3]), reference=[2, 4])
    np.testing.assert_allclose(ac.sweep(loop, t1=20, metrics=END)["end"][0], [1, 3], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PID([1, 2], [1, 2, 3]), "one for each loop"),
        (lambda: PID([1, 2]), "at most one gain for each output"),
        (lambda: PID(0, kd=1), "Give filter_time"),
        (lambda: PID(1, derivative_on="eror"), "Did you mean 'error'"),
    ],
)
def test_bad_gains_are_refused(make, message):
    with pytest.raises(ac.InputError, match=message):
        stepped(make())
