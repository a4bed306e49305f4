import dataclasses

import control
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adaptivectl as ac
from adaptivectl.controllers import OutputFeedbackMRAC

SINES = ac.waveforms.Sine(1, 0.5) + ac.waveforms.Sine(1, 2.1)
TIMES = np.linspace(0, 20, 4001)
# Both plants are unstable. The gains solve the matching equation by hand, with L = s + 1:
# (s + 1 - g1) poles - numerator (g2 + g3 (s + 1)) = zeros (s + 1) (model's poles), g4 = 1 / gain.
ONE = ([2, 4], [1, -1, 0]), ([1], [1, 1]), [-1, 1, -1.5, 0.5]
TWO = ([2], [1, -1, 0]), ([1], [1, 2, 1]), [-3, 3, -3.5, 0.5]
DEGREES = pytest.mark.parametrize(("plant", "model", "ideal"), [ONE, TWO], ids=["one", "two"])


def joined(plant, law, **rest):
    return ac.ClosedLoop(ac.plants.StateSpace.from_control(control.tf(*plant)), law, **rest)


@DEGREES
@pytest.mark.slow
def test_the_gains_that_are_learnt_solve_the_matching_equation(plant, model, ideal):
    law = OutputFeedbackMRAC(*model, plant_gain=1, amplitude=1, order=2)
    np.testing.assert_allclose(law.matching_gains(*plant), ideal)
    metrics = {"learnt": ac.metrics.final("gains")}
    result = ac.sweep(joined(plant, law, reference=SINES), t1=30_000, metrics=metrics)
    np.testing.assert_allclose(result["learnt"].squeeze(), ideal, atol=1e-3)


@settings(max_examples=5)
@given(
    st.lists(st.floats(-3, 3), min_size=3, max_size=3),
    st.floats(0.3, 4),
    st.sampled_from([-5, 0.2]),
    st.sampled_from([1e-6, 1, 1e6]),
)
@pytest.mark.slow
def test_matching_gains_turn_any_plant_into_the_model(poles, zero, gain, pace):
    """The plant is of lower order than the law allows for, and the model has a zero."""
    plant = gain * np.poly([-(zero + 3) * pace]), np.poly(pace * np.array(poles))
    model = 3 * pace**2 * np.poly([-2 * pace]), np.poly(pace * np.array([-1, -3, -4]))
    law = OutputFeedbackMRAC(*model, plant_gain=np.sign(gain), amplitude=1, order=4, eta=0)
    law = dataclasses.replace(law, gains=law.matching_gains(*plant))
    closed = ac.linearise(joined(plant, law, reference=0), np.zeros(3))
    for s in 1j * pace * np.array([0.3, 2, 9]):
        response = closed.C[0] @ np.linalg.solve(s * np.eye(len(closed.A)) - closed.A, closed.B)
        assert response[1] == pytest.approx(np.polyval(model[0], s) / np.polyval(model[1], s))


@pytest.mark.thorough
def test_the_lyapunov_function_falls_at_its_known_rate_at_degree_one():
    # With the plant's zero cancelled, e' = -e + 2 miss . omega + q, where q is a free response
    # that a start at rest does not excite. So V = e^2 / 2 + |miss|^2 / eta has V' = -e^2.
    plant, model, ideal = ONE
    law = OutputFeedbackMRAC(*model, plant_gain=1, amplitude=1, order=2, eta=3)
    run = ac.simulate(joined(plant, law, reference=SINES), t1=20, ts=TIMES, rtol=1e-9)
    error, miss = run["error"][:, 0], run["gains"] - np.array(ideal)
    check_falls(run.t, error**2 / 2 + np.sum(miss**2, axis=1) / 3, error**2)


@pytest.mark.thorough
def test_the_lyapunov_function_falls_at_its_known_rate_at_degree_two():
    # Here lead = 1, so (s + lead) / (s + 1)^2 is that same lag, from miss . phi to e.
    plant, model, ideal = TWO
    law = OutputFeedbackMRAC(*model, plant_gain=1, amplitude=1, eta=3)
    run = ac.simulate(joined(plant, law, reference=SINES), t1=20, ts=TIMES, rtol=1e-9)
    error, miss = run["error"][:, 0], run["gains"] - np.array(ideal)
    check_falls(run.t, error**2 / 2 + np.sum(miss**2, axis=1) / 3, error**2)


def check_falls(t, function, loss):
    lost = np.append(0, np.cumsum(np.diff(t) * (loss[1:] + loss[:-1]) / 2))
    assert lost[-1] > 0.2 * function[0]
    np.testing.assert_allclose(function + lost, function[0], rtol=1e-4)


@pytest.mark.parametrize(("time", "output", "push"), [(1e-6, 1e6, -1e-6), (1e6, 1e-6, 1e6)])
def test_the_defaults_learn_the_same_in_any_units(time, output, push):
    def learnt(time, output, push):
        gain = output / push / time**2
        plant = ac.plants.StateSpace([[0, 1], [0, 1 / time]], [0, 2 * gain], [1, 0])
        law = OutputFeedbackMRAC(1, [time**2, 2 * time, 1], gain, output)
        loop = ac.ClosedLoop(plant, law, reference=ac.waveforms.Sine(output, 1 / time))
        result = ac.sweep(loop, t1=30 * time, metrics={"learnt": ac.metrics.final("gains")})
        return result["learnt"].values

    np.testing.assert_allclose(learnt(time, output, push), learnt(1, 1, 1), rtol=1e-3)


@pytest.mark.thorough
def test_sampled_with_projection_and_round_an_angle():
    class Motor(ac.plants.StateSpace):
        angles = ("y",)

    law = OutputFeedbackMRAC(4, [1, 4, 4], 1, 1, modifications=[ac.adaptation.Projection(-2, 2)])
    plant = Motor([[0, 1], [0, -1]], [0, 2], [1, 0])
    loop = ac.ClosedLoop(plant, law, reference=2 * np.pi - 1, hardware=ac.Hardware(0.01))
    run = ac.simulate(loop, t1=60)
    assert run["y"][-1] == pytest.approx(-1, abs=1e-3)
    assert np.abs(run["gains"]).max() <= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"denominator": [1, 3, 3, 1]}, "relative degree one or two"),
        ({"denominator": [1, -1, 1]}, "left half-plane"),
        ({"numerator": [0, 1]}, "begin with zero"),
        ({"numerator": [1, 5]}, "not strictly positive real"),
        ({"lead": 2}, "smaller lead"),
        ({"order": 1}, "2 or more"),
        ({"plant_gain": 0}, "with its sign"),
        ({"gains": [1, 2]}, "twice the order"),
    ],
)
def test_bad_input(change, message):
    given = {"numerator": 1, "denominator": [1, 2, 1], "plant_gain": 1, "amplitude": 1}
    with pytest.raises(ac.InputError, match=message):
        OutputFeedbackMRAC(**given | change)
