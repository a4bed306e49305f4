import control
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import xarray as xr
from models import Lag, SecondOrder

import adaptivectl as ac
from adaptivectl import Hardware, Outcome
from adaptivectl.controllers import StateFeedback

INTEGRATOR = ac.plants.IntegratorChain(1)
END = {"end": ac.metrics.final("state")}


class PassThrough(ac.Controller):
    def law(self, t, x, state, r):
        return r(t)


def driven(reference, plant=INTEGRATOR, **hardware):
    return ac.ClosedLoop(plant, PassThrough(), reference=reference, hardware=Hardware(**hardware))


def test_no_stage_sees_the_next_sample(integrator):
    loop = driven(lambda t: jnp.where(t < 1, 1.0, 0.5), Lag(), sample_time=1)
    for t1, expected in [(1, 1 - np.exp(-1)), (2, 0.5 + (0.5 - np.exp(-1)) * np.exp(-1))]:
        end = ac.sweep(loop, t1=t1, metrics=END, engine=integrator)["end"].item()
        assert end == pytest.approx(expected, abs=1e-7)


def test_held_feedback_shrinks_by_one_minus_kh(integrator):
    loop = ac.ClosedLoop(INTEGRATOR, StateFeedback([[1]]), hardware=Hardware(sample_time=0.1))
    gains = np.array([3, 19.5, 20.5])
    over = {"controller.gain[0, 0]": gains}
    table = ac.sweep(loop, [[1]], t1=1, over=over, metrics=END, engine=integrator)
    np.testing.assert_allclose(table["end"].values.ravel(), (1 - 0.1 * gains) ** 10, rtol=1e-11)
    table = ac.sweep(loop, [[1]], t1=30, over=over, metrics=END, engine=integrator)
    assert table["outcome"].values.ravel().tolist() == [0, 0, Outcome.DIVERGED]


def test_delayed_integrator_is_stable_below_half_pi():
    hardware = Hardware(sample_time=0.01, delay=0.995)  # the hold adds half a sample
    loop = ac.ClosedLoop(INTEGRATOR, StateFeedback([[1]]), hardware=hardware)
    over = {"controller.gain[0, 0]": np.pi / 2 * np.array([0.98, 1.02])}
    roa = ac.region_of_attraction(loop, [[1]], t1=1200, over=over)
    assert roa["outcome"].values.ravel().tolist() == [Outcome.CONVERGED, Outcome.DIVERGED]


@pytest.mark.parametrize("delay", [None, 0, 0.03, 0.2, 0.27])
@pytest.mark.thorough
def test_sampled_linear_loop_equals_the_exact_discretisation(delay):
    period, gain = 0.1, np.array([[2.0, 0.7]])
    plant = control.ss([[0, 1], [-1, -0.6]], [[0], [1]], np.eye(2), 0)
    whole, part = divmod(round((delay or 0) * 1000), 100)
    early, late = (plant.sample(h) if h else None for h in (part / 1000, period - part / 1000))
    states, commands = [np.array([1.0, 0])], [np.zeros(1)] * (whole + 1)
    for _ in range(40):
        x = states[-1]
        commands.append(-gain @ x)
        if early:
            x = early.A @ x + early.B @ commands[-2 - whole]
        states.append(late.A @ x + late.B @ commands[-1 - whole])

    hardware = Hardware(sample_time=period, delay=delay)
    loop = ac.ClosedLoop(SecondOrder(), StateFeedback(gain), hardware=hardware)
    tight = {"t1": 4, "rtol": 1e-10, "atol": 1e-12}
    run = ac.simulate(loop, [1, 0], ts=np.linspace(0, 4, 41), **tight)
    np.testing.assert_allclose(run.x, states, rtol=0, atol=1e-9)
    np.testing.assert_allclose(run["command"], -run.x @ gain.T, rtol=0, atol=1e-9)
    np.testing.assert_allclose(
        ac.sweep(loop, [1, 0], metrics=END, **tight)["end"][0], states[-1], atol=1e-9
    )


def test_sampled_chain_approaches_the_continuous_one_at_first_order(chain):
    options = {"starts": [0.4, -0.2, 0.1], "t1": 5, "metrics": END}
    sampled = ac.sweep(chain, over={"hardware.sample_time": [4e-3, 2e-3, 1e-3]}, **options)["end"]
    errors = abs(sampled - ac.sweep(chain, **options)["end"]).max("end.axis0").values.ravel()
    np.testing.assert_allclose(errors[:-1] / errors[1:], 2, rtol=0.02)


@pytest.mark.thorough
def test_noise_is_the_same_whatever_the_batch_or_engine(chain, engine):
    loop = chain.with_parameters({"hardware.sample_time": 0.01, "hardware.noise": 0.01})
    starts = np.random.default_rng(0).uniform(-0.3, 0.3, (70, 3))
    batch = ac.sweep(loop, starts, t1=2, metrics=END, engine=engine)
    alone = ac.sweep(loop, starts[[41]], t1=2, metrics=END, engine=engine, threads=1)
    xr.testing.assert_equal(alone, batch.isel(start=[41]))
    np.testing.assert_allclose(
        alone["end"][0], ac.simulate(loop, starts[41], t1=2).x[-1], atol=1e-9
    )
    reseeded = ac.sweep(
        loop.with_parameters({"hardware.seed": 1}), starts, t1=2, metrics=END, engine=engine
    )
    assert (reseeded["end"] != batch["end"]).all()


@pytest.mark.thorough
def test_noise_is_white_and_gaussian():
    hardware = Hardware(sample_time=1, noise=[1, 2, 3], bias=5)
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(3), hardware=hardware)
    noise = np.asarray(ac.simulate(loop, t1=4000, ts=np.arange(4000))["measured"] - 5) / [1, 2, 3]
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    correlation = np.corrcoef(np.hstack([noise[1:], noise[:-1]]).T)
    np.testing.assert_allclose(correlation, np.eye(6), atol=0.06)


@pytest.mark.slow
def test_quantisation():
    loop = driven(1.0, sample_time=0.1, quantisation=0.25)
    run = ac.simulate(loop, t1=1, ts=np.linspace(0, 1, 11))
    np.testing.assert_allclose(run["measured[0]"], 0.25 * np.round(run.t / 0.25))


@pytest.mark.parametrize(
    ("hardware", "area"),
    [
        ({"saturation": 0.5}, 2),
        ({"dead_zone": 0.5}, 6),
        ({"lag": 0.5}, 8 - (1 - np.exp(-8))),
        ({"lag": 0.5, "sample_time": 0.3}, 8 - (1 - np.exp(-8))),
        ({"rate_limit": 1, "sample_time": 0.3}, 6),
        ({"rate_limit": 1, "lag": 1e-4}, 6),
        ({"effectiveness": 0.25, "fault_time": 1}, 3.5),
        ({"sample_time": 0.3, "delay": 1.25}, 5.5),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_actuator_delivers_the_known_area(hardware, area):
    end = ac.sweep(driven(2.0, **hardware), t1=4, metrics=END, rtol=1e-9)["end"].item()
    assert end == pytest.approx(area, abs=1e-6)


@pytest.mark.slow
def test_a_map_over_delay_equals_separate_loops(chain):
    loop, delays = chain.with_parameters({"hardware.sample_time": 0.01}), [0, 0.015, 0.07]
    options = {"starts": [0.4, -0.2, 0.1], "t1": 3, "metrics": END}
    table = ac.sweep(loop, over={"hardware.delay": delays}, **options)
    for delay, end in zip(delays, table["end"].values, strict=True):
        single = ac.sweep(loop.with_parameters({"hardware.delay": delay}), **options)
        np.testing.assert_allclose(end, single["end"], atol=1e-9)


@pytest.mark.thorough
def test_gradient_through_samples_and_delay_matches_finite_differences():
    def cost(values):
        hardware = Hardware(sample_time=0.05, delay=values[0], queue=4)
        loop = ac.ClosedLoop(SecondOrder(), StateFeedback(values[1:]), hardware=hardware)
        run = ac.simulate(loop, [1, 0], t1=3.02, rtol=1e-10, atol=1e-12)
        return (ac.metrics.ise("x") + ac.metrics.ise("u"))(run)

    compiled, slopes, step = jax.jit(cost), jax.jit(jax.grad(cost)), 1e-6
    # At a whole number of samples the cost has a kink, and the slope is that of a longer delay.
    for values in jnp.array([[0.07, 2.0, 0.7], [0.1, 2.0, 0.7]]):
        differences = [(compiled(values + step * e) - compiled(values)) / step for e in np.eye(3)]
        np.testing.assert_allclose(slopes(values), differences, rtol=1e-4)


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        ({"sample_time": -1}, "sample_time is -1.0"),
        ({"sample_time": 1, "delay": -1}, "delay is -1.0"),
        ({"sensor_delay": -1}, "sensor_delay is -1.0"),
        ({"noise": 0.1}, "Give a sample time"),
        ({"rate_limit": 1}, "sample time or a lag"),
        ({"sample_time": 1, "noise": [1, 2]}, "one for each output"),
        ({"sample_time": 1e-6, "delay": 1}, "longer sample_time"),
        ({"seed": 0.5}, "whole number"),
    ],
)
def test_bad_hardware_is_refused(hardware, message):
    with pytest.raises(ac.InputError, match=message):
        driven(1.0, **hardware)


@pytest.mark.thorough
def test_noise_on_a_single_output_of_several_states():
    class Positioned(SecondOrder):
        output_names = ("position",)

        def outputs(self, t, x):
            return x[:1]

    hardware = Hardware(sample_time=0.05, noise=0.1)
    loop = ac.ClosedLoop(Positioned(), StateFeedback([1]), hardware=hardware)
    native, xla = (ac.sweep(loop, [0, 1], t1=1, metrics=END, engine=e) for e in ("native", "xla"))
    xr.testing.assert_allclose(native["end"], xla["end"])
