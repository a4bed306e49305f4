"""Linear systems, and their way in from python-control and back to it."""

import sys

import control
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.controllers import Linear, SingleNeuron
from adaptivectl.plants import StateSpace

# python-control 0.10.2 makes this NumPy warning for a system with no state.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")

H = 0.1
PLANT = control.tf(4, [1, 2, 1, 0])
LEAD = control.tf([0.5, 0.2], [0.2, 1])
TIGHT = {"rtol": 1e-11, "atol": 1e-13}


def joined(plant, controller, **hardware):
    parts = StateSpace.from_control(plant), Linear.from_control(controller)
    return ac.ClosedLoop(*parts, reference=1.0, hardware=ac.Hardware(**hardware))


def output_at(loop, t1):
    metrics = {"end": ac.metrics.final("y")}
    return ac.sweep(loop, t1=t1, metrics=metrics, engine="native", **TIGHT)["end"].item()


@pytest.mark.parametrize(
    ("plant", "controller"),
    [
        (PLANT, LEAD),
        (PLANT, control.tf(0.2, 1)),
        (PLANT, LEAD.sample(H, "tustin")),
        (PLANT.sample(H), LEAD.sample(H)),
        (control.tf([0.3, 0.1], np.poly([-0.5, 1, 0]), H), control.tf(0.5, 1)),
        (control.tf(0.5, np.poly([-0.4, -0.4, 1.1]), H), control.tf([1, 0.1], [1, 0], H)),
    ],
    ids=["continuous", "static", "discrete law", "discrete", "negative and zero", "unstable"],
)
@pytest.mark.thorough
def test_step_response_equals_python_controls(plant, controller):
    loop = joined(plant, controller)
    if plant.isctime(strict=True) and controller.isdtime(strict=True):
        plant = plant.sample(H)
    closed = control.feedback(control.ss(plant) * control.ss(controller))
    expected = control.step_response(closed, H * np.arange(41)).outputs
    ends = [output_at(loop, H * k) for k in (1, 2, 7, 40)]
    np.testing.assert_allclose(ends, expected[[1, 2, 7, 40]], rtol=0, atol=1e-9)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(0, 10**6))
def test_a_discrete_plant_sampled_again_is_itself(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(3, 3)), random.normal(size=(3, 2))
    a *= 0.95 / np.abs(np.linalg.eigvals(a)).max()
    plant = StateSpace.from_control(control.ss(a, b, np.eye(3), 0, H))
    again = control.ss(plant.a, plant.b, plant.c, 0).sample(H)
    np.testing.assert_allclose(again.A[:3, :3], a, atol=1e-9)
    np.testing.assert_allclose(again.B[:3], b, atol=1e-9)
    np.testing.assert_allclose(np.hstack([again.A[3:, :3], again.B[3:]]), 0, atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_a_transfer_function_of_any_size_keeps_its_response_and_gets_states_like_its_output(seed):
    random = np.random.default_rng(seed)
    pace, gain = 10 ** random.uniform(-4, 4), 10 ** random.uniform(-12, 12)
    poles, zeros = (-pace * 10 ** random.uniform(-1, 1, count) for count in (3, seed % 3))
    top, bottom = (
        gain * np.atleast_1d(np.poly(zeros)) / np.prod(-zeros),
        np.poly(poles) / -poles.prod(),
    )
    plant = StateSpace.from_control(control.tf(top, bottom))
    s = 1j * pace * np.geomspace(0.01, 100, 41)
    states = np.linalg.solve(s[:, None, None] * np.eye(3) - plant.a, plant.b)
    exact = np.polyval(top, s) / np.polyval(bottom, s)
    np.testing.assert_allclose((plant.c @ states).ravel(), exact, rtol=1e-9)
    shares = np.abs(states).max(axis=0) / np.abs(exact).max()
    assert ((shares > 0.02) & (shares < 50)).all()


@pytest.mark.parametrize("size", [1e-15, 1e12])
def test_a_discrete_transfer_function_of_any_size(size):
    system = control.tf([0.3 * size, 0.1 * size], np.poly([-0.5, 0.9, 0]), H)
    plant, law = StateSpace.from_control(system), Linear.from_control(system)
    again = control.ss(plant.a, plant.b, plant.c, 0).sample(H)
    for realised in (again, control.ss(law.a, law.b, law.c, law.d, H)):
        assert realised(0.5j) / system(0.5j) == pytest.approx(1, rel=1e-8)


def test_states_that_need_no_scaling_are_python_controls():
    own = control.ss([[0, 1e-9], [-1e9, -1]], [0, 1], [1e6, 0], 0)
    for system in (PLANT, own):
        np.testing.assert_array_equal(StateSpace.from_control(system).a, control.ss(system).A)


def test_a_megahertz_circuit():
    s, w = control.tf("s"), 2 * np.pi * 1e6
    loop = joined(w**2 / (s**2 + 0.2 * w * s + w**2), 3 + 0.2 * w / s)
    slow = control.feedback((3 + 0.2 / s) / (s**2 + 0.2 * s + 1))
    expected = control.step_response(slow, np.linspace(0, 100, 50_001)).outputs.max()
    peak = ac.sweep(loop, t1=100 / w, metrics={"peak": ac.metrics.peak("y")})["peak"]
    assert peak.item() == pytest.approx(expected, rel=1e-5)


def test_names_are_kept_or_numbered():
    named = control.ss(-1, 1, 1, 0, states="speed", inputs="force", outputs="dial")
    for system, expected in [(named, "speed force dial"), (PLANT, "x1 x2 x3 u y")]:
        plant = StateSpace.from_control(system)
        assert [*plant.state_names, *plant.input_names, *plant.output_names] == expected.split()


def test_a_broken_loop_has_python_controls_margins():
    broken = ac.to_control(ac.linearise(joined(PLANT, LEAD), broken=True))
    np.testing.assert_allclose(control.margin(broken), control.margin(PLANT * LEAD), rtol=1e-8)


def test_weights_that_have_stopped_learning_are_left_out():
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(2), SingleNeuron([1, 1], 2))
    broken = ac.to_control(ac.linearise(loop, {"w1": -1, "w2": -3}, broken=True))
    assert broken.state_labels == ["x1", "x2", "w3"]
    s = 0.7j  # u = W x + w3 and w3' = -2 (x1 + x2 + u), with x = (1, s) / s^2
    expected = (s * (1 + 3 * s) + 2 * (1 + s)) / (s + 2) / s**2
    assert broken(s) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StateSpace([[1, 2]], [1]), "a has shape"),
        (lambda: StateSpace(np.eye(2), [1]), "b has shape"),
        (lambda: StateSpace(np.eye(2), [1, 1], [1]), "c has shape"),
        (lambda: StateSpace(1, 1, state_names=["p", "q"]), "Give 1 name"),
        (lambda: StateSpace.from_control("1/s"), "Give a python-control"),
        (lambda: StateSpace.from_control(control.tf(2, 1)), "needs a state"),
        (lambda: StateSpace.from_control(control.tf(1, [1, 0.5], True)), "dt=True"),
        (lambda: StateSpace.from_control(control.tf(1, [1, -0.5, 0, 0], H)), "dead time"),
        (lambda: StateSpace.from_control(control.tf(1, [1, 2], H)), "at or below -1"),
        (lambda: Linear.from_control(control.tf([1, 1], 1)), "filter any derivative"),
        (lambda: joined(PLANT.sample(H), LEAD, sample_time=0.2), "sample time"),
        (lambda: joined(PLANT.sample(H), LEAD.sample(0.2)), "sample time"),
        (
            lambda: ac.sweep(
                joined(PLANT, LEAD.sample(H)), t1=1, over={"hardware.sample_time": [H, 0.2]}
            ),
            "sample time",
        ),
        (lambda: ac.ClosedLoop(PLANT), "from_control"),
        (lambda: ac.to_control(joined(PLANT, LEAD)), "what `linearise` returns"),
    ],
)
def test_what_cannot_be_right_is_refused(make, message):
    with pytest.raises(ac.InputError, match=message):
        make()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "control", None)
    with pytest.raises(ac.InputError, match=r"adaptivectl\[control\]"):
        StateSpace.from_control(PLANT)
