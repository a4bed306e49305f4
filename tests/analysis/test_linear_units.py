"""Linear analysis and LQR give the same answers in any units, and whatever the spelling."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from models import autonomous

import adaptivectl as ac
from adaptivectl.controllers import LQR, SingleNeuron


class Rescaled(ac.Plant):
    """A Lorenz system with a well in its third state, and each quantity in its own units."""

    shape: ac.Real
    sizes: ac.Real = (1, 1, 1)
    pushes: ac.Real = (1, 1)
    second: float = 1.0
    state_names = ("a", "b", "c")
    input_names = ("u", "v")

    def dynamics(self, t, x, u):
        (a, b, c), (u, v), (sigma, rho, beta, load) = x / self.sizes, u / self.pushes, self.shape
        rates = [sigma * (b - a), a * (rho - c) - b + u + v, a * b - beta * c + load + u - v]
        return jnp.array(rates) * self.sizes / self.second


def pair(seed):
    random = np.random.default_rng(seed)
    shape = random.uniform([5, 0.5, 1, -3], [12, 40, 4, 3])
    return Rescaled(shape), Rescaled(shape, *(10 ** random.uniform(-9, 9, n) for n in (3, 2, ())))


@pytest.mark.parametrize("seed", range(12))
def test_equilibria_in_any_units(seed):
    plain, scaled = pair(seed)
    _, rho, beta, load = np.asarray(plain.shape)
    square = beta * (rho - 1) - load
    wings = [[s * square**0.5] * 2 + [rho - 1] for s in (-1, 1) if square > 0]
    expected = sorted([[0, 0, load / beta], *wings])
    found = sorted(ac.equilibria(scaled), key=lambda at: at.x[0])
    np.testing.assert_allclose([at.x / scaled.sizes for at in found], expected, atol=1e-8)
    for at, x in zip(found, expected, strict=True):
        growth = np.linalg.eigvals(ac.linearise(plain, x).A).real.max()
        assert at.poles[-1].real * scaled.second == pytest.approx(growth, rel=1e-6)
        assert (at.stability, at.is_isolated) == ("stable" if growth < 0 else "unstable", True)
        assert not ac.linearise(scaled, at.x + 1e-6 * scaled.sizes).is_equilibrium


@pytest.mark.parametrize("seed", range(12))
def test_lqr_in_any_units(seed):
    plain, scaled = pair(seed)
    x, q = np.array([1.0, 1, 2]), np.array([1.0, seed % 2, 3])
    law = LQR(scaled, q / scaled.sizes**2, scaled.pushes**-2, x=x * scaled.sizes)
    np.testing.assert_allclose(plain.dynamics(0, x, law.u / scaled.pushes), 0, atol=1e-9)
    model = ac.linearise(plain, x)
    gain = model.B.T @ scipy.linalg.solve_continuous_are(model.A, model.B, np.diag(q), np.eye(2))
    np.testing.assert_allclose(law.gain * scaled.sizes / scaled.pushes[:, None], gain, atol=1e-7)
    with pytest.raises(ac.InputError, match="an equilibrium"):
        LQR(scaled, x=(x + np.array([0, 0.01, 0])) * scaled.sizes)


@pytest.mark.parametrize("seed", range(30))
def test_the_verdict_on_poles_in_any_units(seed):
    random = np.random.default_rng(seed)
    kind, isolated, block = [
        ("stable", True, [[-1e-7, 1], [-1, -1e-7]]),
        ("unstable", True, [[1e-7, 0], [0, -1]]),
        ("stable", True, [[-1, 1], [0, -1]]),
        ("marginal", True, [[0, 1], [-1, 0]]),
        ("marginal", False, [[0, 0], [0, -1]]),
    ][seed % 5]
    basis, sizes = random.normal(size=(3, 3)), 10 ** random.uniform(-9, 9, 3)
    a = basis @ scipy.linalg.block_diag(block, -3) @ np.linalg.inv(basis)
    a = a * sizes[:, None] / sizes * 10 ** random.uniform(-9, 9)
    model = ac.linearise(ac.plants.StateSpace(a, np.ones(3)), np.zeros(3))
    assert (model.stability, model.is_isolated) == (kind, isolated)


@pytest.mark.parametrize("seed", range(6))
def test_the_lyapunov_estimate_in_any_units(seed):
    def estimate(sizes, second):
        chain = np.eye(3, k=1) * sizes[:, None] / sizes
        plant = ac.plants.StateSpace(chain / second, [0, 0, sizes[2] / second])
        loop = ac.ClosedLoop(plant, SingleNeuron(sizes * [1, 0.5, 0.5], 10))
        found = ac.analysis.lyapunov_estimate(loop)
        return found.ratio(sizes * [0.1, -0.2, 0.3]).item(), found.volume / sizes.prod()

    *sizes, second = 10 ** np.random.default_rng(seed).uniform(-9, 9, 4)
    assert estimate(np.array(sizes), second) == pytest.approx(estimate(np.ones(3), 1), rel=1e-8)


def test_wells_of_very_different_sizes_and_their_printed_places():
    found = ac.equilibria(autonomous(lambda x: -x * (x - 1e-9) * (x - 1e-4) * (x + 1e3)))
    assert [at.x.item() for at in found] == pytest.approx([0, 1e-9, 1e-4, -1e3], rel=1e-9, abs=0)
    assert "1e-09" in repr(found[1])


@pytest.mark.parametrize(
    ("field", "places"),
    [
        (lambda x: -x * jnp.exp(-1e14 * x**2), [0]),
        (lambda x: 1 - jnp.tanh(x), []),
        (lambda x: 1 - 3 * x + 3 * x**2 - x**3, [1]),
        (lambda x: 9.81 - 3.27 * (x + 3.0000000000000004), [0]),
        (lambda x: -jnp.cbrt(x), [0]),
    ],
    ids=["underflow", "saturation", "triple", "cancelling", "vertical"],
)
def test_rounding_neither_makes_nor_hides_an_equilibrium(field, places):
    assert [at.x.item() for at in ac.equilibria(autonomous(field))] == pytest.approx(
        places, abs=1e-4
    )


def test_a_dead_zone_is_full_of_equilibria_and_a_tail_beside_a_damper_has_none():
    dead = ac.equilibria(autonomous(lambda x: jnp.clip(x, -1e-6, 1e-6) - x))
    assert len(dead) > 10
    assert max(abs(at.x.item()) for at in dead) == pytest.approx(1e-6)
    tail = autonomous(lambda x: jnp.array([x[1], -x[0] * jnp.exp(-(x[0] ** 2)) - x[1]]), 2)
    assert [at.x.tolist() for at in ac.equilibria(tail, ac.Grid(x1=np.arange(-50.3, 50)))] == [
        [0, 0]
    ]


@pytest.mark.parametrize(
    ("field", "x"),
    [
        (lambda x: abs(x) - x / 2, 0),
        (lambda x: jnp.where(x > 0, x, -x) - x / 2, 0),
        (lambda x: jnp.sqrt(x**2) - x / 2, 0),
        (lambda x: jnp.maximum(jnp.exp(x), 1) - 1 - 0.7 * x, 0),
        (lambda x: jnp.sign(x) - x, 0),
        (lambda x: jnp.floor(x) + 300 - 2 * x, 300),
    ],
)
def test_a_kink_or_a_jump_has_no_verdict(field, x):
    model = ac.linearise(autonomous(field), [x])
    assert (model.is_equilibrium, model.stability) == (True, "undetermined")


def test_a_derivative_that_autodiff_misses():
    class Craft(ac.Plant):
        state_names = ("x", "y", "vx", "vy")
        input_names = ("fx", "fy")

        def dynamics(self, t, x, u):
            return jnp.concatenate([x[2:], u - jnp.linalg.norm(x[2:]) * x[2:]])

    law = LQR(Craft())
    np.testing.assert_allclose(law.gain, np.kron([1, np.sqrt(3)], np.eye(2)), atol=1e-12)
    (only,) = ac.equilibria(ac.ClosedLoop(Craft(), law, disturbance=[1, 2]))
    assert (only.stability, only.x.tolist()) == ("stable", pytest.approx([1, 2, 0, 0]))
    spliced = ac.linearise(autonomous(lambda x: jnp.where(x == 0, 0, -(jnp.sin(x) ** 2) / x)), [0])
    assert (spliced.stability, spliced.A.item()) == ("stable", pytest.approx(-1))
