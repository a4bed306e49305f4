"""A sampled law's slower tasks, and the step that its state takes."""

import control
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies
from models import TwoRates
from tiers import each_engine

import adaptivectl as ac
from adaptivectl import Hardware, Outcome
from adaptivectl.loop import Dynamics
from adaptivectl.loop.waveforms import Constant

MASS = ac.plants.IntegratorChain(2)
END = ac.metrics.final("x1")


TWO_RATES = ac.ClosedLoop(MASS, TwoRates(), hardware=Hardware(sample_time=0.1))


@each_engine
def test_two_rates_give_the_exact_value_and_gradient(engine):
    end, slopes = ac.gradient(
        TWO_RATES, [1, 0], t1=2, cost=END, wrt="controller.gain", engine=engine
    )
    assert [end, *slopes.values()] == pytest.approx([0.0096717158, 0.1864477069], rel=1e-7)


def test_two_rates_are_stable_below_their_exact_limit(gpu):
    over = {"controller.gain": 620 / 83 * np.array([0.99, 1.01])}
    table = ac.sweep(TWO_RATES, [1, 0], t1=2000, over=over, device="gpu")
    assert table["outcome"].values.ravel().tolist() == [Outcome.CONVERGED, Outcome.DIVERGED]


class Counters(ac.Controller):
    def initial_state(self, t, x, r):
        return {"slow": 0.0, "copy": 0.0}

    def tasks(self, t, x, state, r):
        return [ac.Task(3, {"slow": state["slow"] + 1}), ac.Task(2, {"copy": state["slow"]})]

    def law(self, t, x, state, r):
        return ac.Action(state["copy"], {"slow": 0.0, "copy": 0.0})


def test_each_task_sees_what_the_last_one_left():
    dynamics = Dynamics(ac.ClosedLoop(MASS, Counters(), hardware=Hardware(0.1)), jnp.zeros(2))
    memory, commands = dynamics.processor.start(dynamics.initial_controller_state()), []
    step = jax.jit(dynamics.processor.step)
    for _ in range(8):
        action, _, memory = step(0.0, jnp.zeros(2), memory)
        commands.append(action.u.item())
    assert commands == [1, 1, 1, 1, 2, 2, 3, 3]


class Thermostat(ac.Controller):
    def initial_state(self, t, x, r):
        return 1.0

    def resets(self, t, x, state, r):
        return [ac.Reset(1 - x[0], to=0.0), ac.Reset(x[0] + 1, to=1.0)]

    def law(self, t, x, state, r):
        return ac.Action(state, 0.0)


def test_a_sampled_reset_fires_at_the_sample_after_its_level_falls():
    processor = Dynamics(ac.ClosedLoop(MASS, Thermostat(), hardware=Hardware(0.1)), None).processor
    memory, commands, step = processor.start(jnp.ones(())), [], jax.jit(processor.step)
    for reading in (2.0, 0.5, 1.5, 0.0, -1.5, 0.0):
        action, _, memory = step(0.0, jnp.full(2, reading), memory)
        commands.append(action.u.item())
    assert commands == [1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (ac.Task(0.5, {}), "whole number"),
        (ac.Task(2, {"sped": 0.0}), "Did you mean 'speed'"),
        (ac.Task(2, {"speed": [0.0, 1.0]}), "has shape"),
        ((2, {}), "list of Task"),
    ],
)
def test_a_bad_task_is_refused(task, message):
    class Bad(TwoRates):
        def tasks(self, t, x, state, r):
            return [task]

    with pytest.raises(ac.InputError, match=message):
        ac.ClosedLoop(MASS, Bad(), hardware=Hardware(sample_time=0.1))


def test_tasks_need_a_sample_time():
    with pytest.raises(ac.InputError, match="sample_time is not set"):
        ac.ClosedLoop(MASS, TwoRates())


class FilterAndWeight(ac.Controller):
    """One array holds a linear filter, a leaky weight and a weight whose slope varies."""

    a: ac.Real

    def law(self, t, x, state, r):
        filtered = self.a @ state[:3] + x[0]
        weights = jnp.array([x[0] * state[0] - 2 * state[3], -(x[0] ** 2) * state[4]])
        return ac.Action(state[0], jnp.concatenate([filtered, weights]))


@jax.jit
def stepped(law, state, period):
    return law.next_state(jnp.zeros(()), jnp.array([3.0]), state, Constant(0), period)


@hypothesis.settings(max_examples=30)
@hypothesis.given(strategies.integers(0, 1000), strategies.floats(-3, 2.5))
def test_the_linear_part_of_a_state_is_stepped_exactly_in_any_units(seed, log_period):
    random, period = np.random.default_rng(seed), 10**log_period
    units, a = 10 ** random.uniform(-6, 6, 3), random.normal(size=(3, 3))
    a -= (np.linalg.eigvals(a).real.max() + 0.1) * np.eye(3)
    z = random.normal(size=5) * [*units, 1, 1]
    held = scipy.linalg.expm(period * np.block([[a, 3 / units[:, None]], [np.zeros((1, 4))]]))
    exact = units * (held @ [*z[:3] / units, 1])[:3]
    leaky = z[3] - np.expm1(-2 * period) / 2 * (3 * z[0] - 2 * z[3])
    found = stepped(FilterAndWeight(units[:, None] * a / units), z, period)
    np.testing.assert_allclose(found, [*exact, leaky, z[4] * (1 - 9 * period)], rtol=1e-6)


class Notched(ac.Controller):
    """A gain behind a fast filter and a lightly damped one. Euler would make both unstable."""

    lag: float = 0.01

    def initial_state(self, t, x, r):
        return {"fast": 0.0, "ring": [0.0, 0.0]}

    def law(self, t, x, state, r):
        fast, (position, speed) = state["fast"], state["ring"]
        ring = [speed, 100 * (fast - position) - 4 * speed]
        return ac.Action(-0.5 * position, {"fast": (x[0] - fast) / self.lag, "ring": ring})


@each_engine
def test_a_sampled_filter_equals_python_controls(engine):
    def exact(lag):
        law = control.ss(
            [[-1 / lag, 0, 0], [0, 0, 1], [100, -100, -4]], [1 / lag, 0, 0], [0, 0.5, 0], 0
        )
        closed = control.feedback(control.ss(0, 1, 1, 0).sample(0.1), law.sample(0.1))
        return np.linalg.matrix_power(closed.A, 30)[0, 0]

    loop = ac.ClosedLoop(ac.plants.IntegratorChain(1), Notched(), hardware=Hardware(0.1))
    end, slopes = ac.gradient(loop, [1], t1=3, cost=END, wrt="controller.lag", engine=engine)
    assert end == pytest.approx(exact(0.01), rel=1e-7)
    assert slopes["controller.lag"] == pytest.approx(
        (exact(0.010001) - exact(0.009999)) / 2e-6, rel=1e-5
    )
