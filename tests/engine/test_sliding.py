"""Filippov solutions and resets, with their derivatives, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import switched
from switched import free, servo, sign

import adaptivectl as ac

thorough, slow = pytest.mark.thorough, pytest.mark.slow
final = ac.metrics.final
VALUE, SLOPE = {"rtol": 1e-5, "atol": 1e-8}, {"rtol": 1e-4, "atol": 1e-7}

CROSSING, ARRIVAL = free(switched.crossing, 1), free(switched.arrival, 1)
SUPER_TWISTING, TWISTING = free(switched.super_twisting, 2, [1.5]), free(switched.twisting, 2, [2])
BALL = free(switched.falling, 2, [0.8], switched.bounce)
BELT = free(switched.belt, 2, [0.12, 0.3, 0.2])
RELAY = free(switched.relay, 3, [1])
THERMOSTAT = free(switched.heated, 2, [0.1], switched.thermostat)
TWO, UNIT = free(switched.two_surfaces, 3, [2]), free(switched.unit_vector, 3, [1, 2])
MASSES, MASSES_START = free(switched.three_masses, 6, [0.3]), [-1, 1, -1, -1, 1, 1]
STATIC, COULOMB = free(switched.belt, 2, [0.12, 0.3, 0]), free(switched.coulomb, 2, [0.12])
P, Q, K, A = "plant.p[0]", "plant.p[1]", "controller.k", "disturbance.amplitude"

# The loop, its start, t1, a state, its last value, and the derivatives of that.
ENDS = {
    "crossing": (CROSSING, [-1], 2, "x1", 5 / 3, {"x1": 1 / 3}),
    "arrival": (ARRIVAL, [1], 2, "x1", 0, {"x1": 0}),
    "sliding": (servo(), [1, 0], 2, "x1", 0.1696508387, {"x1": 0.2047866778, K: -0.0175679196}),
    "rejected": (servo(1), [1, 0], 2, "x1", 0.1724653569, {A: 0.0033170314, K: -0.0220931043}),
    "overcome": (servo(3), [1, 0], 2, "x1", 0.4175464692, {A: 0.4809466650}),
    "super-twisting": (SUPER_TWISTING, [1, 0], 1, "x1", -0.0349034709, {P: 0.0332033952}),
    "super-twisted": (SUPER_TWISTING, [1, 0], 5, "x2", 0.4794621373, {P: 0}),
    "twisting": (TWISTING, [1, 0], 6, "x1", 0, {P: 0}),
    "ball": (BALL, [1, 0], 1, "x1", 0.4680044525, {"x1": 1.3865022263, P: 2.4294469181}),
    "ball at rest": (BALL, [1, 0], 5, "x1", 0, {"x1": 0, P: 0}),
    "coulomb": (COULOMB, [1, 0], 20, "x1", 0.04, {P: -8, "x1": 1}),
    "static": (STATIC, [1, 0], 20, "x1", -0.28, {P: 6, Q: 0}),
    "two": (TWO, [1, 2, 0], 3, "x3", 0.0106550629, {P: -0.0080012763, "x1": -0.0165610891}),
    "unit vector": (UNIT, [0, 1, 0], 1, "x3", 1 / 12, {P: 5 / 36, Q: -1 / 9}),
    "first mass": (MASSES, MASSES_START, 10, "x1", 0.1792634346, {P: 0.5531508}),
    "second mass": (MASSES, MASSES_START, 10, "x2", 0.2270226214, {P: 0.3704008}),
    "third mass": (MASSES, MASSES_START, 10, "x3", -0.7912021601, {P: 0.6102937}),
}
QUICK = {"overcome", "ball", "ball at rest", "super-twisting"}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if name in QUICK and mode == "forward" else thorough)
        for mode in ("forward", "reverse")
        for name in ENDS
    ],
)
def test_a_last_value_and_its_derivatives(name, mode):
    loop, start, t1, state, value, slopes = ENDS[name]
    found = ac.gradient(loop, start, t1=t1, cost=final(state), wrt=list(slopes), mode=mode)
    np.testing.assert_allclose(found[0], value, **VALUE)
    np.testing.assert_allclose([found[1][path] for path in slopes], [*slopes.values()], **SLOPE)


def at(index):
    return lambda events: events.t[index]


def last(events):
    return events.t[events.count - 1]


def period(events):
    """The time since the last event's like."""
    end = events.count - 1
    alike = (events.change == events.change[end]) & (events.surface == events.surface[end])
    return (
        events.t[end]
        - events.t[jnp.where(alike & (events.t < events.t[end]), jnp.arange(len(events)), 0).max()]
    )


def belted(rate):
    loop = free(rate, 2, [0.12, 0.3, 0.2])
    return loop, [0, 0.2], 13.5, period, 6.6175551036, {Q: 4.4751381215}


# The loop, its start, t1, a time from its events, the value of that, and its derivatives.
TIMES = {
    "arrival": (ARRIVAL, [1], 2, at(0), 1, {"x1": 1}),
    "leaving": (servo(3), [1, 0], 2, at(1), 0.9894878705, {A: -0.3706222979}),
    "super-twisting": (SUPER_TWISTING, [1, 0], 5, last, 1.4553396293, {P: -0.92479337}),
    "twisting": (TWISTING, [1, 0], 6, last, 4.4614202866, {"x1": 2.2307101433, P: 0.544331054}),
    "ball": (BALL, [1, 0], 5, last, 4.0637127689, {P: 22.5761820493}),
    "stick-slip": belted(switched.belt),
    "stick-slip by balance": belted(switched.belt_by_balance),
    "stick-slip by cases": belted(switched.belt_by_cases),
    "relay": (RELAY, [0, 0, 1], 60, lambda e: 2 * period(e), 3.6797506709, {P: -3.6797506709}),
    "thermostat": (THERMOSTAT, [1, 1], 5, period, 0.3007541540, {P: 3.0227082859}),
    "unit vector": (UNIT, [0, 1, 0], 1, at(0), 2 / 3, {Q: -5 / 9}),
}


@pytest.mark.parametrize("name", TIMES)
@thorough
def test_the_time_of_an_event_under_jax_grad(name):
    loop, start, t1, pick, value, slopes = TIMES[name]

    def time(values):
        x0 = jnp.array(start, float).at[0].set(values.get("x1", start[0]))
        changed = loop.with_parameters({path: v for path, v in values.items() if path != "x1"})
        return pick(ac.simulate(changed, x0, t1=t1, ts=[0.0]).events)

    given = {p: float(start[0] if p == "x1" else ac.loop.parameter(loop, p)) for p in slopes}
    found = jax.jit(jax.value_and_grad(time))(given)
    np.testing.assert_allclose(found[0], value, **VALUE)
    np.testing.assert_allclose([found[1][path] for path in slopes], [*slopes.values()], **SLOPE)


@slow
def test_a_run_shows_the_equivalent_control_and_lists_its_events():
    run = ac.simulate(servo(3), [1, 0], t1=2)
    np.testing.assert_allclose(run.events.t, [0.6781478974, 0.9894878705], rtol=1e-6)
    assert run.events.change.tolist() == [ac.Change.SLIDES, ac.Change.LEAVES]
    sliding = (run.t > run.events.t[0]) & (run.t < run.events.t[1])
    wanted = np.where(sliding, run["x1"] - 3 * np.sin(run.t), -2)
    np.testing.assert_allclose(run.u[:, 0], wanted, atol=1e-5)
    assert "slides" in repr(run.events)


@thorough
def test_the_three_masses_switch_22_times_and_the_ball_stays_above_the_floor():
    run = ac.simulate(MASSES, MASSES_START, t1=10)
    assert len(run.events) == 22
    np.testing.assert_allclose(run.events.t[run.events.surface == 0][-1], 3.7289936123, rtol=1e-5)
    assert ac.simulate(BALL, [1, 0], t1=5).x[:, 0].min() > -1e-15


@pytest.mark.parametrize("engine", ["native", pytest.param("xla", marks=thorough)])
def test_random_servos_in_any_units_match_the_closed_form(engine):
    def rate(t, x, gain, slope):
        return [x[1], -gain * sign(slope * x[0] + x[1])]

    random = np.random.default_rng(0)
    size, pace = 10 ** random.uniform(-6, 6, 200), 10 ** random.uniform(0, 1, 200)
    k = random.uniform(1.5, 5, 200)
    columns = {"x1": size, P: k * size * pace**2, Q: pace}
    loop, metrics = free(rate, 2, [1, 1]), {"end": final("x1")}
    found = ac.sweep(loop, ac.Points(columns), t1=1.5, metrics=metrics, engine=engine)
    reached = np.sqrt(1 + 2 / k) - 1
    wanted = k * reached * np.exp(reached - 1.5 * pace)
    np.testing.assert_allclose(found["end"] / size, wanted, rtol=1e-5, atol=1e-8)
    assert (found["outcome"][pace > 6] == ac.Outcome.CONVERGED).all()


def test_bad_models_are_named():
    def repelling(t, x, _):
        return [sign(x[0]) + 0.5]

    found = ac.region_of_attraction(free(repelling, 1), [[0], [1e-9]], t1=1)
    assert found["reason"].values.tolist() == [ac.Reason.REPELLING, ac.Reason.NONE]

    def stuck(t, x, _):
        return [ac.Reset(x[0], x.at[0].set(0))]

    found = ac.region_of_attraction(free(switched.falling, 2, jumps=stuck), [1, 0], t1=1)
    assert (found["outcome"], found["reason"]) == (ac.Outcome.FAILED, ac.Reason.ENDLESS_RESETS)


@pytest.mark.parametrize(
    ("jumps", "message"),
    [
        (lambda t, x, _: [ac.Reset(x[0] < 0, x)], "falls through zero"),
        (lambda t, x, _: [(x[0], x)], "list of ac.Reset"),
        (lambda t, x, _: [ac.Reset(x[0], x[0])], "one number for each"),
    ],
)
def test_a_badly_written_reset_is_refused(jumps, message):
    with pytest.raises(ac.InputError, match=message):
        ac.simulate(free(switched.falling, 2, jumps=jumps), [1, 0], t1=1)


def chain(law, **more):
    return ac.ClosedLoop(ac.plants.IntegratorChain(order=2), law, **more)


class Tracking(ac.Controller):
    def law(self, t, x, state, r):
        return -2 * sign(x[0] - r(t) + x[1])


SETTLING = {
    "time-optimal": free(lambda t, x, _: [x[1], -sign(x[0] + x[1] * abs(x[1]) / 2)], 2),
    "terminal": free(lambda t, x, _: [x[1], -2 * sign(x[1] + sign(x[0]) * abs(x[0]) ** 0.5)], 2),
    "a corner written with where": free(
        lambda t, x, _: [x[1], -x[1] - jnp.where(x[0] > 0, 3 * x[0], x[0])], 2
    ),
    "a step in the reference": chain(Tracking(), reference=ac.waveforms.Step(value=1, time=5)),
    "an actuator's lag": chain(Tracking(), hardware=ac.Hardware(lag=0.05)),
    "super-twisting": chain(
        ac.controllers.SuperTwisting([[1, 1]], 3, 3), disturbance=ac.waveforms.Sine()
    ),
    "adaptive super-twisting": chain(
        ac.controllers.AdaptiveSuperTwisting([[1, 1]], 1, 0.3, rate=2, width=1e-5),
        disturbance=ac.waveforms.Sine(),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "time-optimal" else thorough) for n in SETTLING]
)
def test_laws_that_provably_converge_do_so_from_anywhere(name):
    starts = np.r_[[[0, 0]], np.random.default_rng(0).uniform(-2, 2, (63, 2))]
    found = ac.region_of_attraction(SETTLING[name], starts, t1=60, max_steps=50_000)
    assert (found["outcome"] == ac.Outcome.CONVERGED).all()


@slow
def test_a_body_rests_on_a_floor_until_it_is_pulled_off():
    loop = free(lambda t, x, _: [x[1], t - 2], 2, [0.0], switched.bounce)
    starts = [[0, 0], [0.1, 0], [-1e-30, 0], [-1e-3, 0]]  # the last is truly below the floor
    ends = ac.sweep(loop, starts, t1=3, metrics={"end": final("x1")})["end"]
    np.testing.assert_allclose(ends[:3], 1 / 6, rtol=1e-5)
    np.testing.assert_allclose(ends[3], -4.501, rtol=1e-5)


@thorough
def test_a_side_with_no_value_past_its_surface_is_crossed():
    tank = free(lambda t, x, _: [-jnp.where(x[0] > 0, jnp.sqrt(x[0]), 0), x[0]], 2)
    ends = ac.sweep(tank, [[1, 0], [0, 0]], t1=5, metrics={"end": final("x2")})["end"]
    np.testing.assert_allclose(ends, [2 / 3, 0], rtol=1e-5)


@thorough
def test_the_shipped_parts_give_their_closed_forms():
    def block(t, x, static):
        return [x[1], -x[0] - ac.plants.Friction(0.12, static)(x[1])]

    def gear(t, x, width):
        return [ac.plants.Backlash(width)(jnp.sin(t), jnp.cos(t), x[0])]

    def end(loop, start, t1):
        return ac.sweep(loop, start, t1=t1, metrics={"end": final("x1")})["end"].item()

    assert end(free(block, 2, [0.3]), [1, 0], 20) == pytest.approx(-0.28, rel=1e-5)
    assert end(free(gear, 1, [0.4]), [0], 2) == pytest.approx(0.8, rel=1e-5)
    assert end(free(gear, 1, [0.4]), [0], 3) == pytest.approx(np.sin(3) + 0.2, rel=1e-5)
    heater = ac.plants.StateSpace([[-1.0]], [[1.0]])
    loop = ac.ClosedLoop(heater, ac.controllers.Relay(3, 0, 0.1), reference=1)
    times = ac.simulate(loop, [1], t1=2).events.t
    assert times[-1] - times[-3] == pytest.approx(0.3007541540, rel=1e-5)


@thorough
def test_a_sampled_law_drives_a_plant_that_sticks():
    class Block(ac.Plant):
        state_names, input_names = ("x", "v"), ("u",)

        def dynamics(self, t, x, u):
            return jnp.array([x[1], u[0] - ac.plants.Friction(0.5, 0.95)(x[1])])

    class Ramp(ac.Controller):
        def law(self, t, x, state, r):
            return t

    # It breaks away at the sample at t = 1, and then has 0.5 and 0.6 to spare for a sample each.
    loop = ac.ClosedLoop(Block(), Ramp(), hardware=ac.Hardware(sample_time=0.1))
    found = ac.sweep(loop, [0, 0], t1=1.2, metrics={"end": final("v")})
    assert found["end"].item() == pytest.approx(0.11, rel=1e-5)


@pytest.mark.parametrize("variant", ["integral-sign", "constant-rate", "exponential"])
@thorough
def test_the_robots_sign_laws_run_as_printed_and_are_the_limit_of_fast_sampling(variant):
    def error(hardware):
        loop = ac.studies.omni_robot_loop(variant, hardware=hardware)
        found = ac.sweep(loop, t1=3, metrics={"size": ac.metrics.rms("error")})
        assert found["reason"].item() == ac.Reason.NONE
        return found["size"].item()

    assert error(ac.Hardware()) == pytest.approx(error(ac.Hardware(sample_time=1e-5)), rel=2e-3)


@pytest.mark.parametrize("precision", ["float64", "float32"])
@thorough
def test_a_gpu_slides_and_bounces(gpu, precision):
    options = {
        "device": "gpu",
        "precision": precision,
        "rtol": 1e-5,
        "metrics": {"end": final("x1")},
    }
    found = ac.sweep(servo(3), [1, 0], t1=2, **options)["end"].item()
    assert found == pytest.approx(0.4175464692, rel=1e-3)
    assert abs(ac.sweep(BALL, [1, 0], t1=5, **options)["end"].item()) < 1e-6
