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
    closed = pi * control.feedback(PLANT.sample(h), pi + 0.5 * s / (0.01 * s + 1))
    expected = control.step_response(closed, h * np.arange(21)).outputs[-1]
    end = ac.sweep(stepped(PID(3, 2, 0.5), sample_time=h), t1=2, metrics=END, rtol=1e-10)["end"]
    assert end.item() == pytest.approx(expected, abs=1e-8)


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
        (lambda: PID(1, derivative_on="eror"), "Did you mean 'error'"),
    ],
)
def test_bad_gains_are_refused(make, message):
    with pytest.raises(ac.InputError, match=message):
        stepped(make())
