"""LQR, nested saturation and sliding mode, away from the paper that uses them."""

import control
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Cubic, Lag

import adaptivectl as ac
from adaptivectl.controllers import LQR, NestedSaturation, SlidingMode
from adaptivectl.plants import BallAndBeam, CartPendulum, IntegratorChain


class Coupled(ac.Plant):
    a: ac.Real
    b: ac.Real
    state_names = ("x1", "x2", "x3")
    input_names = ("u1", "u2")

    def dynamics(self, t, x, u):
        return self.a @ x + x**2 + self.b @ u


def test_lqr_gain_of_the_cart():
    np.testing.assert_allclose(LQR(CartPendulum()).gain, [[1, 3.077684, 4.236068, 3.077684]], 1e-6)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_lqr_agrees_with_python_control(seed):
    random = np.random.default_rng(seed)
    a, b, root = (random.normal(size=shape) for shape in ((3, 3), (3, 2), (3, 3)))
    q, r = root @ root.T, random.uniform(0.1, 2, 2)
    expected = control.lqr(a, b, q, np.diag(r))[0]
    np.testing.assert_allclose(LQR(Coupled(a, b), q, r).gain, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("goal", [{"target": [0.5, 0, 0, 0]}, {"reference": 0.5}])
def test_lqr_finds_the_input_that_holds_its_operating_point(goal):
    law = LQR(BallAndBeam(), q=[100, 1, 1, 1], x=[0.5, 0, 0, 0])
    assert law.u.item() == pytest.approx(0.890398, abs=1e-6)
    table = ac.sweep(
        ac.ClosedLoop(BallAndBeam(), law, **goal), [0.2, 0, 0, 0], t1=10, tolerance=1e-5
    )
    assert table["outcome"] == ac.Outcome.CONVERGED


@pytest.mark.parametrize("order", [1, 2, 5])
def test_nested_saturation_puts_every_pole_at_minus_one(order):
    loop = ac.ClosedLoop(IntegratorChain(order), NestedSaturation(0.4 ** np.arange(1, order)))
    np.testing.assert_allclose(np.poly(ac.linearise(loop).A), np.poly([-1] * order), atol=1e-9)


def test_nested_saturation_brings_back_far_starts_within_its_limit():
    loop = ac.ClosedLoop(IntegratorChain(3), NestedSaturation([0.49, 0.24], limit=1))
    box = ac.Box(x1=(-20, 20), x2=(-5, 5), x3=(-3, 3), samples=64)
    table = ac.sweep(loop, box, t1=2000, metrics={"peak": ac.metrics.peak("u")})
    assert (table["outcome"] == ac.Outcome.CONVERGED).all()
    assert table["peak"].max() == 1


@pytest.mark.thorough
def test_each_surface_falls_at_its_gain_while_the_reference_moves():
    plant = Coupled([[0, 1, 0], [1, 0, 2], [0, 1, 1]], [[0, 0], [1, 2], [-1, 3]])
    law = SlidingMode(plant, [[2, 1, 0], [0, 0, 1]], gain=[1, 0.5], layer=1e-3)
    loop = ac.ClosedLoop(plant, law, reference=ac.waveforms.Sine(0.1))
    table = ac.sweep(loop, [0.2, 0.1, -0.4], t1=0.3, metrics={"s": ac.metrics.final("surface")})
    np.testing.assert_allclose(table["s"][0], [0.5 - 0.3, -0.4 + 0.15], atol=1e-6)


def test_the_sampled_sign_law_chatters_within_one_step():
    law = SlidingMode(Lag(pole=0), [1], gain=2, layer=0)
    loop = ac.ClosedLoop(Lag(pole=0), law, hardware=ac.Hardware(sample_time=0.01))
    table = ac.sweep(loop, [1.005], t1=2, metrics={"ripple": ac.metrics.steady_error()})
    assert table["ripple"].item() == pytest.approx(0.015)


class Blind(Lag):
    output_names = ("y",)

    def outputs(self, t, x):
        return jnp.sin(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LQR(CartPendulum), "instance of a Plant"),
        (lambda: LQR(Cubic()), "with inputs"),
        (lambda: LQR(Blind()), "outputs are its states"),
        (lambda: LQR(CartPendulum(), q=[1, 1]), "q has shape"),
        (lambda: LQR(CartPendulum(), q=-1), "positive semidefinite"),
        (lambda: LQR(CartPendulum(), r=0), "positive definite"),
        (lambda: LQR(CartPendulum(), q=0), "no stabilising gain"),
        (lambda: LQR(Coupled(np.eye(3), np.eye(3, 2))), "no stabilising gain"),
        (lambda: LQR(CartPendulum(), x=[0, 1, 0, 0]), "an equilibrium"),
        (lambda: LQR(CartPendulum(), limit=-1), "above zero"),
        (lambda: ac.ClosedLoop(IntegratorChain(3), LQR(CartPendulum())), "model's state"),
        (lambda: ac.ClosedLoop(IntegratorChain(3), NestedSaturation([1])), "one fewer"),
        (lambda: SlidingMode(CartPendulum(), [1, 3, 3], 1, 0.1), "surface has shape"),
        (lambda: SlidingMode(CartPendulum(), [1, 3, 3, 0], 1, 0.1), "does not steer"),
        (lambda: ac.ClosedLoop(CartPendulum(), SlidingMode(Lag(), [1], 1, 1)), "model's state"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ac.InputError, match=message):
        build()
