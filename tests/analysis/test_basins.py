"""Attractors that are found unaided, and things that must not pass for attractors."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl import NoAttractor


class Pendulum(ac.Plant):
    """It does not declare its angle."""

    damping: float = 0.1
    torque: float = 0.5
    state_names = ("angle", "rate")
    input_names = ("u",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0] + self.torque - self.damping * x[1] - jnp.sin(x[0])])


def pendulum_box(samples):
    return ac.Box(angle=(-np.pi, np.pi), rate=(-10, 10), samples=samples, sampling="sobol")


@pytest.mark.thorough
def test_pendulum_rests_or_rotates_with_the_shares_of_bstab(tmp_path):
    torques, published = [0.11, 0.16, 0.31, 0.5, 0.71], [1, 0.483, 0.2756, 0.152, 0.0653]
    loop = ac.ClosedLoop(Pendulum())
    # With this `escape`, a rotation that counted towards it would be taken to diverge.
    options = {"t1": 400, "over": {"plant.torque": torques}, "escape": 100}
    found = ac.basins(loop, pendulum_box(2048), **options)
    assert found["kind"].values.tolist() == ["equilibrium", "rotation"]
    assert json.loads(found.attrs["angles"]) == ["angle"]
    assert found.attrs["path"] == "native"
    np.testing.assert_allclose(found["share"].sel(label=0), published, atol=0.02)
    np.testing.assert_allclose(found["share"].sum("label"), 1, atol=1e-3)
    rest = found["point"].sel(label=0)
    np.testing.assert_allclose(rest, np.c_[np.arcsin(torques), np.zeros(5)], atol=1e-4)
    rotation = found.sel({"label": 1, "plant.torque": 0.5})
    assert rotation["turns"].values.tolist() == [1, 0]
    assert rotation["period"] == pytest.approx(2 * np.pi / 5, rel=2e-3)
    assert rotation["share_low"] < 1 - 0.152 < rotation["share_high"]
    assert ac.load(ac.save(found, tmp_path / "basins.nc")).identical(found)


def test_feedback_that_is_not_periodic_makes_no_angle():
    loop = ac.ClosedLoop(Pendulum(1.0, 0.0), ac.controllers.StateFeedback([[0.1, 0]], limit=5))
    found = ac.basins(loop, ac.Grid(angle=np.linspace(-8, 8, 40)), t1=80)
    assert json.loads(found.attrs["angles"]) == []
    rests = np.sort(found["point"].sel(state="angle"))
    np.testing.assert_allclose(rests, [-5.67921, 0, 5.67921], atol=1e-4)  # sin x = -0.1 x


def test_two_wells_and_no_saddle():
    loop = autonomous(lambda x: jnp.array([x[1], x[0] - x[0] ** 3 - 0.5 * x[1]]), 2)
    axis = np.linspace(-2, 2, 11)
    found = ac.basins(loop, ac.Grid(x1=axis, x2=axis), t1=80)
    np.testing.assert_allclose(np.sort(found["point"].sel(state="x1")), [-1, 1], atol=1e-4)
    assert found["attractor"][5, 5] == NoAttractor.UNRESOLVED
    np.testing.assert_allclose(found["share"], 60 / 121)
    assert "share_low" not in found


def test_van_der_pol_cycle_from_a_short_run():
    loop = autonomous(lambda x: jnp.array([x[1], (1 - x[0] ** 2) * x[1] - x[0]]), 2)
    found = ac.basins(loop, ac.Box(x1=(-3, 3), x2=(-3, 3), samples=200), t1=60)
    assert (found["kind"].item(), found["share"].item()) == ("cycle", 1)
    assert found["period"].item() == pytest.approx(6.66329, abs=1e-3)
    assert found["maximum"].sel(state="x1").item() == pytest.approx(2.00862, abs=1e-3)


def test_nested_cycles_an_equilibrium_and_divergence():
    def field(x):
        square = jnp.sum(x**2)
        rings = jnp.prod(jnp.tanh(square - jnp.array([1.0, 4, 9, 16, 25])))
        return 0.2 * rings * x + jnp.array([-x[1], x[0]])

    radii = np.array([0.5, 1.5, 2.5, 2.9, 3.5, 4.5, 5.5])
    found = ac.basins(autonomous(field, 2), ac.Points(x1=radii), t1=100)
    assert found["attractor"].values.tolist() == [0, 1, 1, 1, 2, 2, NoAttractor.DIVERGED]
    np.testing.assert_allclose(found["maximum"].sel(state="x1"), [0, 2, 4], atol=1e-3)


@pytest.mark.thorough
def test_cycles_that_fill_the_same_box_are_told_apart():
    def field(x):  # two unit oscillators that lock in phase or in opposition
        a, b = x[:2], x[2:]
        pull = 0.5 * (a @ b) * (a[0] * b[1] - a[1] * b[0])
        spin = [(1 - z @ z) * z + w * jnp.array([-z[1], z[0]]) for z, w in ((a, 1 + pull), (b, 1))]
        return jnp.concatenate(spin)

    box = ac.Box({f"x{k}": (-1, 1) for k in (1, 2, 3, 4)}, samples=200)
    found = ac.basins(autonomous(field, 4), box, t1=100)
    assert found["kind"].values.tolist() == ["cycle", "cycle"]
    np.testing.assert_allclose(found["share"], 0.5, atol=0.1)


@pytest.mark.thorough
def test_forced_duffing_has_five_periodic_responses():
    """Thompson and Stewart's example: x'' + 0.08 x' + x^3 = 0.2 cos t."""

    class Duffing(SecondOrder):
        def dynamics(self, t, x, u):
            return jnp.array([x[1], 0.2 * jnp.cos(t) - 0.08 * x[1] - x[0] ** 3])

    box = ac.Box(position=(-1, 1), speed=(-0.5, 1), samples=1024, sampling="sobol")
    found = ac.basins(ac.ClosedLoop(Duffing()), box, t1=1000, period=2 * np.pi)
    assert set(found["kind"].values) == {"periodic response"}
    np.testing.assert_allclose(np.sort(found["period"]) / (2 * np.pi), [1, 1, 2, 2, 3])
    assert found["unresolved_share"] < 0.01


def test_adaptive_loop_has_one_attractor_wherever_its_weights_end(chain):
    axis = np.linspace(-3, 3, 21)
    found = ac.basins(chain, ac.Grid(x1=axis, x2=axis), t1=100, escape=50)
    assert found["kind"].values.tolist() == ["equilibrium"]
    np.testing.assert_array_equal(found["attractor"] == 0, found["outcome"] == ac.Outcome.CONVERGED)
    assert 0.7 < found["share"] < 0.8


def test_sampled_loop_with_a_step_keeps_the_side_it_was_on():
    class Bistable(Lag):
        def dynamics(self, t, x, u):
            return x - x**3 + u

    loop = ac.ClosedLoop(
        Bistable(),
        ac.controllers.StateFeedback([[0.0]]),
        disturbance=ac.waveforms.Pulse(1.5, time=0, duration=1),
        hardware=ac.Hardware(sample_time=0.1),
    )
    found = ac.basins(loop, ac.Grid(x=np.linspace(-3, 3, 30)), t1=30)
    np.testing.assert_allclose(found["point"].values.ravel(), [1, -1], atol=1e-4)
    assert found["unresolved_share"] == 0


@pytest.mark.parametrize(
    ("field", "states", "t1"),
    [
        (lambda x: jnp.array([x[1], -jnp.sin(x[0])]), 2, 200),
        (lambda x: jnp.array([x[1], -x[1]]), 2, 200),
        (lambda x: jnp.array([x[1], -x[0] - 0.002 * x[1]]), 2, 100),
    ],
    ids=["no damping", "continuum", "too slow"],
)
@pytest.mark.thorough
def test_what_does_not_attract_stays_unresolved(field, states, t1):
    box = ac.Box({f"x{k + 1}": (-2, 2) for k in range(states)}, samples=300)
    found = ac.basins(autonomous(field, states), box, t1=t1)
    assert (found.sizes["label"], found["unresolved_share"]) == (0, 1)


class Wells(ac.Plant):
    """Wells at `centre` +- `gap`, with the speed in its own `unit`."""

    gap: float = 1.0
    centre: float = 0.0
    unit: float = 1.0
    state_names = ("x", "v")
    input_names = ()

    def dynamics(self, t, x, u):
        a, b = (x[0] - self.centre) / self.gap, x[1] / self.unit
        return jnp.array([self.gap * b, self.unit * (a - a**3 - 0.5 * b)])


@pytest.mark.parametrize(
    ("gap", "centre", "unit", "far"),
    [(5e-4, 0, 5e-4, 2), (1e-3, 300, 1, 2), (1e-9, 0, 1e9, 2), (1e9, 0, 1e-9, 2), (1, 0, 1, 3e3)],
    ids=["small", "offset", "mixed", "mixed the other way", "from afar"],
)
def test_two_wells_are_told_apart_whatever_their_size(gap, centre, unit, far):
    places = np.linspace(-far, far, 12)
    grid = ac.Grid(x=centre + gap * places, v=[-unit, unit])
    found = ac.basins(ac.ClosedLoop(Wells(gap, centre, unit)), grid, t1=120)
    wells = (found["point"].sel(state="x") - centre) / gap
    np.testing.assert_allclose(np.sort(wells), [-1, 1], atol=1e-6)
    np.testing.assert_array_equal(found["share"], 0.5)
    assert len({line.split()[-2] for line in repr(ac.summary(found)).splitlines()[-2:]}) == 2


@pytest.mark.thorough
def test_a_given_tolerance_is_absolute():
    grid = ac.Grid(x=np.linspace(-2e-5, 2e-5, 8))
    found = ac.basins(ac.ClosedLoop(Wells(1e-5, 0, 1e-5)), grid, t1=120, tolerance=0.01)
    assert found["share"].values.tolist() == [1]


@pytest.mark.parametrize(("centre", "label"), [(-1, 0), (0, NoAttractor.UNRESOLVED)])
def test_a_lone_start_at_the_origin_is_on_a_well_or_on_the_saddle(centre, label):
    found = ac.basins(ac.ClosedLoop(Wells(centre=centre)), [0, 0], t1=60)
    assert found["attractor"].item() == label


def test_a_tiny_cycle_is_no_equilibrium_even_from_afar():
    def field(x):
        return (1e-6 / jnp.linalg.norm(x) - 1) * x + jnp.array([-x[1], x[0]])

    found = ac.basins(autonomous(field, 2), ac.Points(x1=[1e-7, 1e-5, 1.0]), t1=100)
    assert (found["kind"].item(), found["share"].item()) == ("cycle", 1)
    assert found["period"].item() == pytest.approx(2 * np.pi, rel=1e-3)
    np.testing.assert_allclose(found["maximum"], 1e-6, rtol=1e-3)


@pytest.mark.slow
def test_an_angle_is_found_beside_a_state_in_tiny_units():
    def field(x):
        return jnp.array([1e9 * x[1], -0.5 * x[1] - 1e-9 * jnp.sin(x[0])])

    found = ac.basins(autonomous(field, 2), ac.Points(x2=np.linspace(-8e-9, 8e-9, 9)), t1=80)
    assert (json.loads(found.attrs["angles"]), found["share"].item()) == (["x1"], 1)


def test_a_plant_at_rest_is_on_its_attractor_though_a_weight_runs_away():
    class Runaway(ac.Controller):
        def initial_state(self, t, x, r):
            return 1.0

        def law(self, t, x, state, r):
            return ac.Action(jnp.tanh(state), state)

    found = ac.basins(ac.ClosedLoop(Lag(), Runaway()), [[-2.0], [3.0]], t1=40)
    assert (found["outcome"] == ac.Outcome.DIVERGED).all()
    assert (found["share"].item(), found["point"].item()) == (1, pytest.approx(1))


def test_a_narrow_dead_zone_is_one_attractor():
    class Integral(ac.Controller):
        def initial_state(self, t, x, r):
            return 0.0

        def law(self, t, x, state, r):
            return ac.Action(-state, 0.2 * (x[0] - jnp.clip(x[0], -1e-4, 1e-4)))

    found = ac.basins(ac.ClosedLoop(Lag(0.3), Integral()), ac.Box(x=(-3, 3), samples=64), t1=200)
    assert found["share"].values.tolist() == [1]


def test_failed_runs_are_not_unresolved():
    found = ac.basins(autonomous(lambda x: 1 - jnp.sqrt(x)), [[-1.0], [4.0]], t1=40)
    assert found["attractor"].values.tolist() == [NoAttractor.FAILED, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": -1}, "period is -1"),
        ({"period": 50}, "Give 500 or more"),
        ({"confidence": 1}, "below 1"),
        ({"starts": pendulum_box(10**10)}, "GB"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ac.InputError, match=message):
        ac.basins(ac.ClosedLoop(Pendulum()), **{"starts": [[0, 0]], "t1": 100} | options)
