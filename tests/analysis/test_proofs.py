"""Proved levels against exact ones. A level above the exact one is a false proof."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from provable import (
    TWO_MACHINES_BOX,
    VAN_DER_POL_BOX,
    ModelReference,
    Unstable,
    cube,
    system,
    ten_states,
    two_machines,
    van_der_pol,
)

import adaptivectl as ac
from adaptivectl.analysis.proofs import _search

SPOT = np.array([0.3, 0.4])
ADAPTIVE = ac.ClosedLoop(Unstable(), ModelReference())
PROJECTED = ac.ClosedLoop(Unstable(), ModelReference((ac.adaptation.Projection(2, 4),)))


def square(x):
    return x @ x


def sharp(x):
    return 1.5 * x[0] ** 2 - x[0] * x[1] + x[1] ** 2


# The field, its size, the box's radius, the function and the exact limit.
LIMITS = {
    "van der Pol": (van_der_pol, 2, 3, sharp, 2.3044775650),
    "sliver": (
        lambda x: -x * (1 - 2 * jnp.exp(-square(x - SPOT) / 1e-10)),
        *(2, 1, square, (0.5 - 1e-5 * math.sqrt(math.log(2))) ** 2),
    ),
    "polynomial sliver": (lambda x: -x * (square(x - SPOT) - 1e-10), 2, 1, square, 0.2499900001),
    "Parrilo": (
        lambda x: [x[1] - x[0], 0.1 * x[0] - 2 * x[1] - x[0] ** 2 - 0.1 * x[0] ** 3],
        *(2, 4, square, 7.11147105),
    ),
    "cubic": (lambda x: x**3 - x, 1, 2, square, 1),
    "saturation": (lambda x: x + jnp.clip(-3 * x, -1, 1), 1, 2, square, 1),
    "flat at rest": (lambda x: jnp.sin(x) ** 3 * (x**2 - 1), 1, 2, square, 1),
    "relay": (lambda x: x - jnp.sign(x), 1, 2, square, 1),
    "narrow band": (lambda x: jnp.where(abs(x - 0.7) < 1e-9, x, -x), 1, 2, square, 0.49),
    "undefined": (lambda x: 0 * jnp.sqrt(x + 0.5) - x, 1, 2, square, 0.25),
    "kinked function": (lambda x: x**3 - x, 1, 2, lambda x: abs(x[0]), 1),
    # Both sides push towards x1 = 1/2, where a run slides and never arrives.
    "sliding": (lambda x: -x - jnp.sign(x - 0.5) * (x > 0.49999), 1, 2, square, 0.49999**2),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_level_is_just_below_the_exact_one(name):
    field, size, radius, function, limit = LIMITS[name]
    proof = ac.prove_region(system(field, size), cube(radius, size), function=function)
    assert limit * (1 - 1e-6) < proof.level < limit
    point = jnp.asarray(proof.counterexample)
    assert not jax.jvp(function, (point,), (jnp.asarray(field(point)),))[1] < -1e-12
    assert function(point) == pytest.approx(limit, rel=1e-6)
    assert ac.check_proof(proof.to_dataset()).level == proof.level


@pytest.mark.parametrize("seed", range(12))
def test_no_sampled_point_refutes_a_level_of_a_random_loop(seed):
    random = np.random.default_rng(seed)
    size = 2 + seed % 2
    a, b, c = random.normal(size=(3, size, size))
    shapes = jnp.sin, jnp.tanh, lambda v: jnp.clip(v, -0.3, 0.5), jnp.expm1, jnp.abs, jnp.arctan

    def field(x):
        return (a - a.T) @ x - x + shapes[seed % 6](b @ x) * (c @ x)

    def function(x):
        return x @ x + (seed % 3 == 0) * x[0] ** 4

    proof = ac.prove_region(system(field, size), cube(3, size), function=function)
    points = random.normal(size=(50_000, size)) * random.random((50_000, 1))
    levels, rates = jax.jit(jax.vmap(lambda x: jax.jvp(function, (x,), (field(x),))))(points)
    lowest = np.min(np.where(rates >= 0, levels, 9))
    assert 0.7 * lowest < proof.level <= lowest


@pytest.mark.parametrize(
    ("first", "second", "pace"), [(1e-6, 1e6, 1), (1e6, 1e6, 1e-6), (1e-6, 1e-6, 1e6)]
)
def test_the_level_does_not_depend_on_units(first, second, pace):
    units = np.array([first, second])
    loop = system(lambda x: pace * units * jnp.array(van_der_pol(x / units)), 2)
    box = {"x1": (-3 * first, 3 * first), "x2": (-3 * second, 3 * second)}
    proof = ac.prove_region(loop, box, function=lambda x: sharp(x / units))
    assert proof.level == pytest.approx(2.3044775650, rel=1e-6)
    assert proof.volume == pytest.approx(6.47541 * first * second, rel=1e-4)


def test_the_box_and_the_plants_limits_bound_the_level():
    class Railed(Unstable):
        def limits(self, t, x):
            return 0.5 - x

    free = ac.prove_region(Unstable(-1), {"x": (-2, 3)}, function=square)
    assert (free.level, free.counterexample) == (4, None)
    railed = ac.prove_region(Railed(-1), {"x": (-2, 3)}, function=lambda x: jnp.cosh(x) - 1)
    assert 1 - 1e-6 < railed.level / (math.cosh(0.5) - 1) < 1
    assert "limit" in railed.reason


@pytest.mark.parametrize(
    ("field", "function"),
    [
        (lambda x: 1e-6 * x - x * square(x), square),  # a tiny cycle around an unstable rest
        (lambda x: [x[1], -jnp.sin(x[0]) - x[1]], lambda x: 1 - jnp.cos(x[0]) + x[1] ** 2 / 2),
        (lambda x: [-x[0], x[1]], lambda x: x[0] ** 2 - x[1] ** 2),
        (two_machines, lambda x: square(x) + x[0] * x[1] / 2),
    ],
)
def test_a_function_that_fails_at_rest_proves_nothing(field, function):
    proof = ac.prove_region(system(field, 2), cube(2, 2), function=function)
    assert (proof.level, proof.volume, proof.claim) == (0, 0, "Nothing is proved.")
    assert not proof.contains([0.0, 0.0])


def test_a_rest_that_rounding_has_moved_is_enclosed():
    loop = ac.ClosedLoop(system(lambda x: 2 - x**2, 1).plant, target=[math.sqrt(2)])
    proof = ac.prove_region(loop, {"x1": (-3, 6)}, function=lambda x: square(x - math.sqrt(2)))
    assert 8 * (1 - 1e-6) < proof.level < 8
    assert "an equilibrium with x1 in [1.414213, 1.414214]" in proof.claim


def test_a_trimmed_loop_with_a_one_sided_limit():
    """About x = 1, the input is -1 - 3 (x - 1), and at most zero. So x = 0 is a second rest."""
    point = ac.trim(Unstable(), hold={"x": 1})
    law, hardware = ac.controllers.StateFeedback([[3]]), ac.Hardware(maximum=0)
    loop = ac.ClosedLoop(Unstable(), law, trim=point, hardware=hardware)
    proof = ac.prove_region(loop, {"x": (-2, 4)}, function=lambda x: square(x - 1))
    assert 1 - 1e-6 < proof.level < 1


def test_running_out_of_time_gives_a_smaller_level(monkeypatch):
    loop, levels = system(van_der_pol, 2), []
    for ticks in (2, 16, 22, 28):
        clock = itertools.count()
        monkeypatch.setattr(
            _search.Budget, "left", property(lambda _, c=clock, t=ticks: t - next(c))
        )
        proof = ac.prove_region(loop, VAN_DER_POL_BOX, function=sharp)
        assert "Time ran out" in proof.reason
        levels.append(proof.level)
    assert 0 == levels[0] < levels[1] < levels[2] < levels[3] < 2.3044775650


def test_ctrl_c_keeps_what_is_proved():
    calls = itertools.count()

    def progress(done, total):
        if next(calls) == 25:
            raise KeyboardInterrupt

    proof = ac.prove_region(
        system(van_der_pol, 2), VAN_DER_POL_BOX, function=sharp, progress=progress
    )
    assert 0 < proof.level < 2.3044775650


def test_uncertain_parameters_are_proved_at_once():
    loop = ac.ClosedLoop(Unstable(), ac.controllers.StateFeedback([[3]], limit=1))
    proof = ac.prove_region(loop, {"x": (-2, 2), "plant.pole": (0.5, 1.25)}, function=square)
    assert 0.64 * (1 - 1e-3) < proof.level < 0.64
    assert abs(proof.counterexample) == pytest.approx([0.8, 1.25], rel=1e-3)
    assert "plant.pole in [0.5, 1.25]" in str(proof)


def test_weights_stay_in_their_range():
    proof = ac.prove_region(ADAPTIVE, {"x": (-3, 3), "k": (2, 4)}, function=lambda x: square(x) / 2)
    assert 1 <= proof.level < 2.5  # k ends at 4 from x^2 = 5
    assert 2 <= proof.weights["k"][0] < 3 < proof.weights["k"][1] <= 4
    x, k = np.meshgrid(np.linspace(-3, 3, 61), np.linspace(1, 5, 401))
    inside = proof.contains({"x": x, "k": k})
    assert inside.sum() > 1000
    assert (1 + np.hypot(k - 1, x))[inside].max() <= 4
    assert proof.contains({"x": 1.0, "m": [0.0, 0.1]}).tolist() == [True, False]


def test_a_function_of_the_weights_too():
    def textbook(x, w):
        return x[0] ** 2 + (w[0] - 2) ** 2

    proof = ac.prove_region(ADAPTIVE, {"x": (-3, 3)}, function=textbook)
    assert (proof.level, proof.weights["k"]) == (9, pytest.approx((-1, 5)))
    # With the wrong factor, the rate is x^2 (k - 3).
    wrong = ac.prove_region(ADAPTIVE, {"x": (-3, 3)}, function=lambda x, w: textbook(x / 2**0.5, w))
    assert 1 - 1e-6 < wrong.level < 1
    assert wrong.counterexample[1] == pytest.approx(3)
    bent = ac.prove_region(
        ADAPTIVE, {"x": (-3, 3), "k": (0, 6)}, function=lambda x, w: jnp.log1p(textbook(x, w))
    )
    assert bent.level == pytest.approx(math.log(5))


def test_the_textbook_function_is_found_for_uncertain_wing_rock():
    loop = ac.load_study("wing-rock").loop
    box = {"roll": (-2, 2), "rate": (-2, 2), "plant.weights[0]": (0.4, 1.2)}
    proof = ac.prove_region(loop, box)
    assert proof.volume == pytest.approx(16)
    low, high = proof.weights["weights1"]
    assert -10 < low < 0 < 1.2 < high < 10
    assert ac.check_proof(proof.to_dataset(), loop).level == proof.level
    with pytest.raises(ac.InputError, match="not confirmed"):
        ac.check_proof(proof, loop.with_parameters({"plant.weights[5]": 1.0}))


def test_a_weight_whose_rate_is_of_first_order():
    class Sliding(ac.Controller):
        def initial_state(self, t, x, r):
            return {"k": 3.0}

        def law(self, t, x, state, r):
            return ac.Action(-state["k"] * x, {"k": -x[0]})

    # Along a run, x - (k - 1)^2 / 2 is constant. So from x > 2 it never rests.
    proof = ac.prove_region(ac.ClosedLoop(Unstable(), Sliding()), {"x": (-5, 5)})
    assert proof.contains([0.5, 2.0]).tolist() == [True, False]
    reach = proof.sample(256).max()
    assert proof.weights["k"][0] < 1 + math.sqrt(4 - 2 * reach)


def test_a_disturbance_needs_weights_that_are_held():
    box = {"x": (-3, 3), "k": (2, 4)}
    free = ac.prove_region(ADAPTIVE, box, disturbance_bound=0.1)
    assert free.level == 0
    assert "can leave its range" in free.reason
    for function in (None, lambda x: square(x) + square(x) ** 2):
        held = ac.prove_region(PROJECTED, box, disturbance_bound=0.1, function=function)
        assert 0.1 <= held.ultimate_bound["x"] < 0.1001  # d / (k - 1) at k = 2
        assert held.volume == pytest.approx(6, rel=1e-3)
        assert ac.check_proof(held.to_dataset()).ultimate_bound == held.ultimate_bound


def test_a_disturbance_shrinks_the_region():
    loop = ac.ClosedLoop(Unstable(), ac.controllers.StateFeedback([[3]], limit=1))
    proof = ac.prove_region(loop, {"x": (-2, 2)}, function=square, disturbance_bound=0.25)
    assert 0.999 < proof.level / 0.75**2 < 1
    assert 0.125 <= proof.ultimate_bound["x"] < 0.1251
    assert ac.prove_region(loop, {"x": (-2, 2)}, disturbance_bound=0.7).level == 0


def test_a_saved_proof_is_checked_from_its_file(tmp_path):
    proof = ac.prove_region(system(van_der_pol, 2), VAN_DER_POL_BOX, function=sharp)
    path = ac.save(proof, tmp_path / "proof.nc")
    again = ac.check_proof(path)
    assert (again.level, again.volume, again.claim) == (proof.level, proof.volume, proof.claim)
    assert ac.summary(ac.load(path))["level"].item() == proof.level

    raised = ac.load(path).assign(level=2.3045)
    with pytest.raises(ac.InputError, match="damaged"):
        ac.check_proof(raised)
    raised.attrs["certificate"] = raised.attrs["certificate"].replace(repr(proof.level), "2.3045")
    with pytest.raises(ac.InputError, match=r"not confirmed.*does not fall"):
        ac.check_proof(raised)


def test_a_proof_is_checked_against_a_changed_loop():
    proof = ac.prove_region(ADAPTIVE, {"x": (-1, 1)}, function=square, start={"k": 2.5})
    assert ac.check_proof(proof, ADAPTIVE.with_parameters({"plant.pole": 0.9})).level == proof.level
    with pytest.raises(ac.InputError, match="not confirmed"):
        ac.check_proof(proof, ADAPTIVE.with_parameters({"plant.pole": 2.6}))
    moved = proof.to_dataset().assign_attrs(start=f'{{"k": {proof.weights["k"][1] - 1e-3}}}')
    with pytest.raises(ac.InputError, match="could drift"):
        ac.check_proof(moved, ADAPTIVE)


class Bouncing(Unstable):
    def resets(self, t, x):
        return [ac.Reset(when=x[0] + 1, to=-x)]


def stable(**parts):
    return ac.ClosedLoop(Unstable(-1), **parts)


@pytest.mark.parametrize(
    ("loop", "arguments", "message"),
    [
        (stable(hardware=ac.Hardware(sample_time=0.1)), {}, "sample_time"),
        (stable(hardware=ac.Hardware(delay=0.1)), {}, "hardware.delay"),
        (stable(hardware=ac.Hardware(sensor_delay=0.1)), {}, "hardware.sensor_delay"),
        (stable(disturbance=ac.waveforms.Noise(1.0)), {}, "Noise"),
        (Bouncing(-1), {}, "resets"),
        (stable(disturbance=ac.waveforms.Sine(1, 1)), {}, "depend on time"),
        (stable(disturbance=0.5), {}, "rest where its error is zero, but at x = 0.5"),
        (Unstable(), {}, "unstable at rest"),
        (stable(), {"within": {}}, "no range for 'x'"),
        (stable(), {"within": {"x": (1, 2)}}, "rests at 0"),
        (stable(), {"within": {"x": (1, -1)}}, "low below high"),
        (stable(), {"within": {"x": (-1, 1), "y": (0, 1)}}, "Unknown state 'y'"),
        (stable(), {"function": lambda x: x @ x + 1}, "zero there"),
        (stable(), {"function": lambda x: x @ np.eye(2) @ x}, "fails on a vector"),
        (stable(), {"function": lambda x: jnp.interp(x, SPOT, SPOT)}, "cannot follow"),
        (stable(), {"disturbance_bound": -1}, "zero or more"),
        (stable(), {"seconds": 0}, "seconds"),
        (ADAPTIVE, {"disturbance_bound": 1}, "no range for the weight 'k'"),
        (PROJECTED, {"start": {"k": 0}}, "learnt weights"),
        (stable(), {"function": lambda x, w: x @ x}, "takes weights"),
        (ADAPTIVE, {"within": {"x": (-1, 1), "k": (4, 5)}}, "starts at 3"),
    ],
)
def test_what_cannot_be_proved_is_refused_by_name(loop, arguments, message):
    with pytest.raises(ac.InputError, match=message):
        ac.prove_region(loop, **{"within": {"x": (-1, 1)}} | arguments)


def test_ten_states_are_proved_throughout_a_box():
    proof = ac.prove_region(system(ten_states, 10), cube(4, 10))
    assert proof.volume == pytest.approx(8.0**10)
    assert proof.contains(np.full(10, 4.0))


def converges(loop, proof, count, t1, start=None):
    starts = dict(zip(proof.names, proof.sample(count).T, strict=False))
    starts |= {name: np.full(count, value) for name, value in (start or {}).items()}
    outcome = ac.region_of_attraction(loop, ac.Points(starts), t1=t1)["outcome"]
    return (outcome == ac.Outcome.CONVERGED).all()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("field", "box", "area", "share"),
    [
        (van_der_pol, VAN_DER_POL_BOX, 13.72222, 0.97),
        (two_machines, TWO_MACHINES_BOX, 9.93971, 0.9),
    ],
)
def test_a_found_function_nearly_fills_the_region(field, box, area, share):
    loop = system(field, 2)
    proof = ac.prove_region(loop, box, seconds=600)
    assert share < proof.volume / area < 1
    assert converges(loop, proof, 100_000, t1=100)
    assert ac.check_proof(proof.to_dataset()).level == proof.level


@pytest.mark.thorough
def test_saturated_wing_rock_from_learnt_weights():
    loop = ac.load_study("wing-rock").loop.with_parameters({"hardware.saturation": 2})
    learnt = {f"weights{k + 1}": w for k, w in enumerate(loop.plant.weights.tolist())}
    proof = ac.prove_region(loop, {"roll": (-4, 4), "rate": (-4, 4)}, start=learnt, seconds=40)
    assert converges(loop, proof, 10_000, t1=60, start=learnt)


@pytest.mark.thorough
def test_the_single_neuron_from_zero_weights(chain):
    proof = ac.prove_region(chain, cube(3, 3), seconds=40)
    assert converges(chain, proof, 10_000, t1=60)
