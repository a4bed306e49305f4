import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl.controllers import SingleNeuron, StateFeedback


class HighGain(ac.Controller):
    rate: float = 1

    def initial_state(self, t, x, r):
        return {"gain": x[0] ** 2, "unused": [0, 0]}

    def law(self, t, x, state, r):
        return ac.Action(-state["gain"] * x[0], {"gain": self.rate * x[0] ** 2, "unused": [0, 0]})


def test_a_users_adaptive_law_reaches_its_known_gain():
    # On x' = x - k x with k' = rate x^2, the sum rate x^2 + (k - 1)^2 is constant.
    loop = ac.ClosedLoop(Lag(pole=-1), HighGain())
    assert loop.controller_state_names == ("gain", "unused1", "unused2")
    over, metrics = {"controller.rate": [1, 4]}, {"learnt": ac.metrics.final("gain")}
    table = ac.sweep(loop, [2], t1=20, over=over, metrics=metrics)
    np.testing.assert_allclose(table["learnt"][:, 0], 1 + np.sqrt([4 + 9, 16 + 9]), rtol=1e-6)


@pytest.mark.thorough
def test_a_network_in_a_law_has_paths_and_runs_natively():
    class Neural(ac.Controller):
        network: eqx.nn.MLP

        def law(self, t, x, state, r):
            return self.network(x)

    loop = ac.ClosedLoop(SecondOrder(), Neural(eqx.nn.MLP(2, 1, 8, 2, key=jax.random.key(0))))
    path, metrics = "controller.network.layers[2].bias[0]", {"end": ac.metrics.final("x")}
    table = ac.sweep(loop, [1, 0], t1=3, over={path: [0.5]}, metrics=metrics, engine="native")
    run = ac.simulate(loop.with_parameters({path: 0.5}), [1, 0], t1=3)
    np.testing.assert_allclose(table["end"].squeeze(), run.x[-1], atol=1e-4)


@pytest.mark.slow
def test_the_controller_sees_only_the_outputs():
    class SpeedSensor(SecondOrder):
        output_names = ("speed",)

        def outputs(self, t, x):
            return x[1:]

    damped = ac.simulate(ac.ClosedLoop(SpeedSensor(damping=0), StateFeedback([0.6])), [1, 0], t1=5)
    np.testing.assert_allclose(
        damped.x, ac.simulate(ac.ClosedLoop(SecondOrder()), [1, 0], t1=5).x, atol=1e-6
    )


@pytest.mark.thorough
def test_reference_and_target_define_the_error(chain):
    tracking = ac.ClosedLoop(
        chain.plant, chain.controller, reference=ac.waveforms.Step(0.5, time=1)
    )
    run = ac.simulate(tracking, t1=60)
    assert run.outcome == ac.Outcome.CONVERGED
    np.testing.assert_allclose(run.x[-1], [0.5, 0, 0], atol=1e-3)
    pushed = ac.ClosedLoop(Lag(), disturbance=2.0, target=[1])
    roa = ac.region_of_attraction(pushed, [0], t1=20, over={"target[0]": [1, 2]})
    assert roa["outcome"].values.ravel().tolist() == [ac.Outcome.UNDECIDED, ac.Outcome.CONVERGED]


def test_with_parameters_copies(chain):
    changed = chain.with_parameters({"controller.c[1]": 2})
    assert changed.parameters["controller.c"].tolist() == [1, 2, 0.5]
    assert chain.parameters["controller.c"].tolist() == [1, 0.5, 0.5]


class Forgetful(HighGain):
    def law(self, t, x, state, r):
        return -x


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SingleNeuron([1, -1], 1), r"c is \[1.0, -1.0\].*above zero"),
        (lambda: SingleNeuron([1], 0), "eta is 0.0"),
        (lambda: SingleNeuron([1], np.nan), "eta is nan"),
        (lambda: SingleNeuron([1], "fast"), "real numbers"),
        (lambda: ac.plants.IntegratorChain(0), "order is 0"),
        (lambda: ac.ClosedLoop(Lag), r"Add \(\)"),
        (lambda: ac.ClosedLoop(Lag(), SingleNeuron([1, 1], 1)), r"c has shape \(2,\)"),
        (lambda: ac.ClosedLoop(Lag(), StateFeedback([[1], [1]])), "each of the plant's inputs"),
        (lambda: ac.ClosedLoop(Lag(), Forgetful()), "rate from Forgetful.law"),
        (lambda: ac.ClosedLoop(Lag(), reference=[1, 2]), "at most 1"),
        (lambda: autonomous(lambda x: jnp.zeros(3), 2), r"dynamics has shape \(3,\)"),
        (lambda: ac.Grid(x1=[]), "x1 is empty"),
        (lambda: ac.Box(x1=(1, 0)), r"\(low, high\)"),
    ],
)
def test_bad_parts_are_refused(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()


def test_an_index_past_the_end_is_an_error():
    with pytest.raises(IndexError, match="out of bounds"):
        autonomous(lambda x: jnp.array([x[1], x[2]]), 2)


@pytest.mark.parametrize("field", [lambda x: np.sin(x), lambda x: x if x[0] > 0 else -x])
def test_code_that_jax_cannot_trace_gets_the_remedy(field):
    with pytest.raises(TypeError, match=r"use jax\.numpy in place of numpy"):
        autonomous(field)


def test_a_subclass_changes_a_default_without_annotating_it():
    class Faster(Lag):
        pole = 3

    assert ac.ClosedLoop(Faster()).parameters["plant.pole"] == 3.0
    assert (Faster(pole=5).pole, Lag().pole) == (5, 1)
