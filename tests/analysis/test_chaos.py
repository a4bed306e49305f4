"""Chaos and tori get their kind and their exponent. What merely looks like them does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, autonomous, unforced

import adaptivectl as ac

thorough = pytest.mark.thorough


class Lorenz(ac.Plant):
    """x is in its own `unit` and about its own `centre`, and time runs at its own `pace`."""

    rho: float = 28.0
    unit: float = 1.0
    centre: float = 0.0
    pace: float = 1.0
    state_names, input_names = ("x", "y", "z"), ()

    def dynamics(self, t, state, u):
        x, y, z = (state[0] - self.centre) / self.unit, state[1], state[2]
        rates = [self.unit * 10 * (y - x), x * (self.rho - z) - y, x * y - 8 / 3 * z]
        return self.pace * jnp.array(rates)


def lorenz(t1, samples=32, over=None, options=None, **plant):
    plant = Lorenz(**plant)
    x = np.array([-20, 20]) * plant.unit + plant.centre
    box = ac.Box(x=x, y=(-20, 20), z=(0, 50), samples=samples, sampling="sobol")
    return ac.basins(ac.ClosedLoop(plant), box, t1=t1, over=over, **options or {})


def cube(states, samples=32, side=2):
    return ac.Box({f"x{k + 1}": (-side, side) for k in range(states)}, samples=samples)


def only(found, kind, least_share=0.9):
    assert found["kind"].values.tolist() == [kind]
    assert found["share"].item() >= least_share
    return found["lyapunov_exponent"].item()


@pytest.mark.parametrize(("unit", "centre", "pace"), [(1, 0, 1), (1e-6, 0, 1e6), (1e6, 1e8, 1e-6)])
@pytest.mark.slow
def test_lorenz_has_one_chaotic_attractor_in_any_units(unit, centre, pace, tmp_path):
    found = lorenz(100 / pace, unit=unit, centre=centre, pace=pace)
    assert only(found, "chaotic", 1) / pace == pytest.approx(0.906, abs=0.01)
    loaded = ac.load(ac.save(found, tmp_path / "lorenz.nc"))
    assert "lyapunov_exponent" in ac.summary(loaded)


@thorough
def test_lorenz_has_chaos_beside_two_equilibria_with_equal_shares():
    found = lorenz(1000, samples=512, rho=24.4)
    assert found["kind"].values.tolist() == ["equilibrium", "equilibrium", "chaotic"]
    rests = np.sort(found["point"].sel(state="x")[:2])
    np.testing.assert_allclose(rests, np.sqrt(8 / 3 * 23.4) * np.array([-1, 1]), atol=1e-2)
    assert found["share_low"][0] < found["share_high"][1]
    assert found["unresolved_share"] < 0.02


@thorough
def test_a_route_to_chaos_keeps_its_labels():
    """At 23 the chaos is a transient, and at 160 there is a cycle."""
    found = lorenz(100, samples=16, over={"plant.rho": [23, 28, 35, 160]})
    chaos = found["share"].isel(label=found["kind"].values == "chaotic")
    assert chaos.values.tolist() == [[0], [1], [1], [0]]


@thorough
def test_float32_agrees():
    found = lorenz(100, 8, options={"precision": "float32", "rtol": 1e-5})
    assert only(found, "chaotic") == pytest.approx(0.906, abs=0.02)


@thorough
def test_a_sampled_law_that_is_the_logistic_map():
    """Its exponent is ln 2 a sample."""

    class Logistic(ac.Controller):
        def initial_state(self, t, x, r):
            return x[0]

        def law(self, t, x, state, r):
            return ac.Action(jnp.array([state]), 0.0)

        def next_state(self, t, x, state, r, period):
            return 4 * state * (1 - state)

    loop = ac.ClosedLoop(Lag(), Logistic(), hardware=ac.Hardware(sample_time=0.5))
    found = ac.basins(loop, ac.Box(x=(0.2, 0.8), samples=16), t1=200)
    assert only(found, "chaotic") == pytest.approx(np.log(2) / 0.5, rel=1e-2)


@thorough
def test_two_chaotic_attractors_are_told_apart():
    def field(x):  # Lorenz's system, beside a state with two wells
        return jnp.append(Lorenz().dynamics(0, x, None), x[3] - x[3] ** 3)

    found = ac.basins(autonomous(field, 4), cube(4, 64), t1=100)
    assert found["kind"].values.tolist() == ["chaotic"] * 2
    wells = found["point"].sel(state="x4").values[found["attractor"].values]
    np.testing.assert_allclose(wells, np.sign(found["x4"]), atol=1e-3)


@thorough
def test_the_exponent_follows_a_relay():
    """Two neighbouring runs, with tanh(100 x) for the relay, part at 0.19. The poles give 0.15."""

    def field(x):
        return jnp.array([x[1], x[2], 2 * jnp.sign(x[0]) - 1.2 * x[0] - x[1] - 0.6 * x[2]])

    found = ac.basins(autonomous(field, 3), cube(3, 8, side=0.5), t1=300)
    assert only(found, "chaotic") == pytest.approx(0.19, abs=0.01)


@thorough
@pytest.mark.parametrize("sample_time", [None, 0.25])
def test_the_exponent_follows_a_dead_time(sample_time):
    """Mackey and Glass's equation with a delay of 30. Plain fixed steps give 0.0071."""

    class Production(ac.Controller):
        def law(self, t, x, state, r):
            return ac.Action(0.2 * x / (1 + x**10))

    hardware = ac.Hardware(delay=30, sample_time=sample_time)
    loop = ac.ClosedLoop(Lag(0.1), Production(), hardware=hardware)
    found = ac.basins(loop, ac.Box(x=(0.5, 1.2), samples=8), t1=5000)
    assert only(found, "chaotic") == pytest.approx(0.0071, abs=5e-4)


def two_clocks(x):
    a, b = x[:2], x[2:]
    spins = ((a, 1), (b, 2**0.5))
    return jnp.concatenate([(1 - z @ z) * z + w * jnp.array([-z[1], z[0]]) for z, w in spins])


@thorough
@pytest.mark.parametrize("t1", [100, 5000], ids=["short", "long enough to nearly repeat"])
def test_a_torus_has_an_exponent_of_zero(t1):
    found = ac.basins(autonomous(two_clocks, 4), cube(4, 16), t1=t1)
    assert only(found, "quasi-periodic", 1) == pytest.approx(0, abs=1e-3)
    np.testing.assert_allclose(found["maximum"], 1, atol=1e-3)


@thorough
def test_a_response_to_two_tones_has_the_exponent_of_its_poles():
    loop = unforced(lambda t, x: [x[1], jnp.sin(t) + jnp.sin(3**0.5 * t) - x[0] - 0.6 * x[1]], 2)
    assert only(ac.basins(loop, cube(2), t1=200), "quasi-periodic") == pytest.approx(-0.3, abs=2e-3)


@thorough
def test_chaos_that_keeps_volume_is_no_attractor():
    def henon_heiles(x):
        return jnp.array([x[2], x[3], -x[0] - 2 * x[0] * x[1], -x[1] - x[0] ** 2 + x[1] ** 2])

    angles = np.linspace(0.1, 3, 16)
    starts = ac.Points(x3=0.56 * np.cos(angles), x4=0.56 * np.sin(angles))
    assert ac.basins(autonomous(henon_heiles, 4), starts, t1=500)["unresolved_share"] == 1


@thorough
def test_noise_is_no_torus():
    noisy = ac.Hardware(sample_time=0.05, noise=0.5)
    loop = ac.ClosedLoop(Lag(), ac.controllers.StateFeedback([[5]]), hardware=noisy)
    assert ac.basins(loop, ac.Box(x=(-1, 1), samples=8), t1=200)["unresolved_share"] == 1


@thorough
def test_a_model_with_no_forward_derivative_still_gets_an_answer():
    @jax.custom_vjp
    def opaque(x):
        return x

    opaque.defvjp(lambda x: (x, None), lambda _, g: (g,))
    loop = autonomous(lambda x: Lorenz().dynamics(0, opaque(x), None), 3)
    with pytest.warns(UserWarning, match="no forward derivative"):
        assert ac.basins(loop, cube(3, 4), t1=50)["unresolved_share"] == 1
