import control
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Cubic, Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl.controllers import SingleNeuron, StateFeedback

POINTS = 1j * np.array([0.3, 1.0, 7.0])


class Pendulum(ac.Plant):
    torque: float = 0.0
    state_names = ("angle", "rate")
    input_names = ("u",)
    angles = ("angle",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0] + self.torque - 0.1 * x[1] - jnp.sin(x[0])])


class Roots(ac.Plant):
    roots: ac.Real
    scale: float = 1.0
    state_names = ("x",)
    input_names = ()

    def dynamics(self, t, x, u):
        return self.scale * jnp.prod(x - self.roots)


def response(model):
    return control.ss(model.A, model.B, model.C, model.D)(POINTS, squeeze=False)


def test_a_plant_alone_about_any_point():
    model = ac.linearise(Pendulum(), [1.0, 0.0])
    np.testing.assert_allclose(model.A, [[0, 1], [-np.cos(1), -0.1]])
    np.testing.assert_array_equal(
        np.hstack([model.B, model.C, model.D]), [[0, 1, 0, 0], [1, 0, 1, 0]]
    )
    assert (model.states, model.inputs) == (("angle", "rate"), ("u",))
    assert not model.is_equilibrium
    assert "not an equilibrium" in repr(model)


def test_by_default_the_point_is_an_equilibrium():
    model = ac.linearise(Pendulum(torque=0.5))
    np.testing.assert_allclose(model.x, [np.pi / 6, 0], atol=1e-12)
    assert model.is_equilibrium
    assert model.stability == "stable"


def test_transfer_functions_of_a_loop_with_a_lagging_actuator():
    hardware = ac.Hardware(lag=0.1, saturation=5)
    loop = ac.ClosedLoop(SecondOrder(), StateFeedback([2, 1]), reference=1, hardware=hardware)
    plant, actuator = 1 / (POINTS**2 + 0.6 * POINTS + 1), 1 / (0.1 * POINTS + 1)
    around = plant * actuator * (2 + POINTS)
    np.testing.assert_allclose(response(ac.linearise(loop, broken=True))[0, 0], around)

    closed = ac.linearise(loop)
    assert (closed.inputs, closed.outputs) == (("u", "reference1"), ("position", "speed", "u"))
    assert closed.point == pytest.approx({"position": 2 / 3, "speed": 0, "actuator_u": 2 / 3})
    np.testing.assert_allclose(response(closed)[0], [plant, 2 * plant * actuator] / (1 + around))
    np.testing.assert_allclose(response(closed)[2, 0], -around / (1 + around))
    assert ac.linearise(loop, closed.x).is_equilibrium


def test_feedforward_of_the_references_rate_is_an_input():
    class Inverse(ac.Controller):
        def law(self, t, x, state, r):
            return r.derivative(t) + r(t) + 3 * (r(t) - x)

    model = ac.linearise(ac.ClosedLoop(Lag(), Inverse(), reference=0))
    assert model.inputs == ("u", "reference1", "reference1_d1")
    _, by_value, by_rate = response(model)[0]
    np.testing.assert_allclose(by_value + POINTS * by_rate, 1)


def test_time_is_held_where_asked():
    loop = ac.ClosedLoop(Lag(), disturbance=ac.waveforms.Step(2, time=1))
    assert [ac.linearise(loop, t=t).x.item() for t in (0, 5)] == pytest.approx([0, 2])


@pytest.mark.slow
def test_a_slow_learner_is_unstable_at_first_and_stable_once_it_has_learnt(chain):
    loop = chain.with_parameters({"controller.eta": 0.5})
    first = ac.linearise(loop)
    np.testing.assert_allclose(np.poly(first.A), [1, 0.5, 1, 1, 0.5, 0, 0, 0], atol=1e-12)
    assert first.stability == "unstable"
    run = ac.simulate(loop, [0.4, -0.2, 0.1], t1=300)
    learnt = ac.linearise(loop, run)
    np.testing.assert_array_equal(learnt.controller_state, run.controller_state[-1])
    assert (learnt.poles[:4].real < -0.05).all()


def test_weights_that_share_a_name_with_the_plants_states_stay_apart():
    loop = ac.ClosedLoop(ac.plants.CartPendulum(), SingleNeuron([40, 5, 1, 1], 50))
    model = ac.linearise(loop, {"z1": 0, "w1": 0.25, "controller_w1": 3})
    assert len(model.states) == 9
    assert (model.x[2], model.controller_state[0]) == (0.25, 3)


@pytest.mark.parametrize(
    ("torque", "angles"), [(0, [0, np.pi]), (0.5, [np.pi / 6, 5 * np.pi / 6]), (1.5, [])]
)
def test_a_pendulums_equilibria_are_given_once_a_turn(torque, angles):
    found = ac.equilibria(Pendulum(torque))
    np.testing.assert_allclose([at.x[0] for at in found], angles, atol=1e-12)
    assert [at.stability for at in found] == ["stable", "unstable"][: len(angles)]


def test_a_filtered_angle_is_given_once_a_turn_too():
    (only,) = ac.equilibria(ac.ClosedLoop(Pendulum(), ac.controllers.PID(4, 1, 1), reference=3))
    assert (only.x.tolist(), only.stability) == (pytest.approx([3, 0]), "stable")


def test_a_law_that_is_not_periodic_keeps_its_turns():
    class Spring(ac.Controller):
        def law(self, t, x, state, r):
            return -0.15 * x[0]

    found = ac.equilibria(ac.ClosedLoop(Pendulum(), Spring()))
    angles = np.array([at.x[0] for at in found])
    assert len(angles) == 5
    np.testing.assert_allclose(np.sin(angles), -0.15 * angles, atol=1e-12)


@settings(max_examples=15)
@given(
    st.lists(st.integers(-8, 8), min_size=3, max_size=3, unique=True),
    st.sampled_from([1e-4, 1, 1e6]),
)
def test_every_root_is_found_whatever_the_time_scale(roots, scale):
    found = sorted(ac.equilibria(Roots(np.array(roots) / 2, scale)), key=lambda at: at.x[0])
    np.testing.assert_allclose([at.x[0] for at in found], np.sort(roots) / 2, atol=1e-9)
    assert [at.stability for at in found] == ["unstable", "stable", "unstable"]


def test_a_triple_root_is_one_equilibrium_that_linearising_cannot_judge():
    (only,) = ac.equilibria(autonomous(lambda x: jnp.array([(1 - x[0]) ** 3, -x[1]]), 2))
    assert only.x == pytest.approx([1, 0])
    assert only.stability == "marginal"


def test_a_flat_tail_is_not_an_equilibrium():
    assert ac.equilibria(autonomous(lambda x: jnp.exp(-(x**2) / 1000))) == []


def test_free_weights_make_one_equilibrium_that_is_not_isolated(chain):
    (only,) = ac.equilibria(chain)
    np.testing.assert_allclose(only.x, 0, atol=1e-9)
    assert not only.is_isolated


def test_starts_and_limits_narrow_the_search():
    class Fenced(Cubic):
        def limits(self, t, x):
            return 0.5 - x

    assert [at.x.item() for at in ac.equilibria(Fenced())] == pytest.approx([0, -1])
    assert [at.x.item() for at in ac.equilibria(Fenced(), ac.Grid(x=[-2]))] == pytest.approx([-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ac.linearise(Pendulum(1.5)), "No equilibrium"),
        (lambda: ac.linearise(Pendulum(), [1]), "x has shape"),
        (lambda: ac.linearise(Pendulum(), {"angel": 1}), "Did you mean 'angle'"),
        (lambda: ac.linearise(Pendulum(), t=np.nan), "finite"),
        (lambda: ac.linearise(Pendulum(), broken=True), "no loop to break"),
        (lambda: ac.linearise(autonomous(jnp.sqrt), [0]), "no finite derivative"),
        (lambda: ac.equilibria(Pendulum(), ac.Box(angle=(0, 1), samples=10**9)), "at most"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ac.InputError, match=message):
        call()


def test_edited_code_is_not_served_from_the_cache(monkeypatch):
    class Edited(Lag):
        def dynamics(self, t, x, u):
            return u - x

    assert ac.linearise(Edited()).A.item() == -1
    monkeypatch.setattr(Edited, "dynamics", lambda self, t, x, u: u + x)
    assert ac.linearise(Edited()).A.item() == 1
    assert ac.controllers.LQR(Edited()).gain.item() == pytest.approx(1 + np.sqrt(2))
