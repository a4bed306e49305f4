"""What the exported law and the stepper do between samples: bad readings and new parameters."""

import numpy as np
import pytest
from exporting import SHIPPED, Compiled, sampled

import adaptivectl as ac

READINGS = np.random.default_rng(1).normal(size=(6, 2))


@pytest.fixture(scope="module")
def loop():
    return SHIPPED["direct"]()[0]


@pytest.fixture(scope="module")
def law(loop, tmp_path_factory):
    return Compiled(loop, tmp_path_factory.mktemp("law"), level=2)


def commands(law, readings):
    law.init(readings[0], 0.5)
    return np.array([law.step(measured, 0.5) for measured in readings])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_a_bad_reading_is_skipped(law, bad):
    clean = commands(law, READINGS)
    commands(law, READINGS[:3])
    before = {name: values.copy() for name, values in law.state.items()}
    for count in (1, 2):
        assert law.step([0.1, bad], 0.5) == clean[2]
        assert law.skipped == count
    np.testing.assert_equal(law.state, before)
    np.testing.assert_array_equal([law.step(y, 0.5) for y in READINGS[3:]], clean[3:])
    assert law.skipped == 0


def test_a_law_starts_from_its_first_finite_reading(law):
    late = commands(law, np.vstack([[np.nan, 0], READINGS]))
    assert late[0] == 0
    np.testing.assert_array_equal(late[1:], commands(law, READINGS))


def test_a_nan_is_not_taken_for_one_side_of_a_switch(tmp_path):
    class Relay(ac.Controller):
        def initial_state(self, t, x, r):
            return {"count": 0.0, "least": np.inf}

        def law(self, t, x, state, r):
            return ac.Action(1.0 * (x[0] < 0), {"count": 1.0, "least": 0.0})

    relay = Compiled(sampled(ac.plants.IntegratorChain(2), Relay()), tmp_path).init([0, 0])
    assert relay.step([-1, np.nan]) == 1  # which it does not read
    assert relay.step([np.nan, 0]) == 1
    assert relay.state["count"] == pytest.approx(0.01)


def test_parameters_change_between_samples_in_c_and_in_python(loop, law):
    stepper = ac.Stepper(loop)
    law.init(READINGS[0], 0.5)
    for k, measured in enumerate([*READINGS, [np.nan, 0], *READINGS]):
        if k == 3:  # q moves the Lyapunov matrix, which the C keeps between samples
            law.parameters["q"][...], law.parameters["eta"][...] = 7, 5
            stepper.set_parameters({"controller.q": 7, "controller.eta": 5})
        assert law.step(measured, 0.5) == pytest.approx(stepper.step(measured, 0.5), rel=1e-12)
        assert law.skipped == stepper.skipped == (k == 6)
    np.testing.assert_allclose(law.state["weights"], stepper.state["weights"], rtol=1e-12)
    changed = law.state["weights"].copy()
    commands(law, [*READINGS, *READINGS])
    assert np.abs(changed).max() > 2 * np.abs(law.state["weights"]).max()


def test_fixed_parameters_are_built_in(loop, law, tmp_path):
    fixed = ["controller.model_a", "controller.model_b", "controller.q", "controller.eta"]
    small = Compiled(loop, tmp_path, fixed=fixed)
    assert "derive" not in small.code
    assert "q" not in small.parameters
    np.testing.assert_allclose(commands(small, READINGS), commands(law, READINGS), rtol=1e-12)


def test_the_stepper_by_hand():
    stepper = ac.Stepper(sampled(ac.plants.IntegratorChain(1), ac.controllers.PID(2), 0, 0.1))
    assert stepper.step(1, 4) == 6
    for arguments, complaint in ((([1, 2], 4), "measured is"), ((1,), r"reference is \(\)")):
        with pytest.raises(ac.InputError, match=f"{complaint}.*'x1'"):
            stepper.step(*arguments)
    with pytest.raises(ac.InputError, match="new Stepper"):
        stepper.set_parameters({"hardware.sample_time": 1})


def test_the_stepper_takes_a_learnt_state():
    stepper = ac.Stepper(SHIPPED["neuron"]()[0])
    stepper.state = [0, 0, 0, 0.5]
    assert stepper.step([1, 2, 3]) == pytest.approx(np.tanh(0.5))
