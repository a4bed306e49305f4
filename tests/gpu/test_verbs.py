"""Each verb gives on a GPU what it gives on the CPU."""

import _thread
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from models import Cubic, Lag, SecondOrder, autonomous

import adaptivectl as ac
from adaptivectl.compiler import JOBS_AT_ONCE, gpus

AXIS = np.linspace(-3, 3, 24)
EFFORT = {"effort": ac.metrics.itse("u"), "peak": ac.metrics.peak("u")}


def on_both(verb, *args, **options):
    return [verb(*args, **options, device=device) for device in ("cpu", "gpu")]


def assert_same_runs(cpu, gpu, names, rtol):
    assert (gpu.attrs["path"], gpu.attrs["device"]) == ("native", "gpu")
    xr.testing.assert_equal(cpu["outcome"], gpu["outcome"])
    for name in names:
        xr.testing.assert_allclose(cpu[name], gpu[name], rtol=rtol, atol=0)


@pytest.mark.slow
def test_a_map_has_the_same_labels_and_metrics(gpu, chain):
    grid, over = ac.Grid(x1=AXIS, x2=AXIS[:17]), {"controller.eta": [2, 10]}
    cpu, found = on_both(ac.sweep, chain, grid, t1=60, escape=50, over=over, metrics=EFFORT)
    assert set(np.unique(found["outcome"])) >= {ac.Outcome.CONVERGED, ac.Outcome.DIVERGED}
    assert_same_runs(cpu, found, [*EFFORT, "settling_time"], 1e-4)


def test_float32_gives_the_labels_of_float64(gpu, chain):
    box, options = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=1000), {"t1": 60, "escape": 50}
    single = ac.sweep(chain, box, **options, device="gpu", precision="float32", rtol=1e-5)
    assert (single["outcome"] == ac.sweep(chain, box, **options)["outcome"]).mean() > 0.995


@pytest.mark.thorough
@pytest.mark.parametrize("name", ac.studies.shipped_studies())
def test_every_shipped_loop_gives_the_same_runs(gpu, name):
    loop = ac.load_study(name).loop
    centre = np.asarray(loop.plant.default_start())
    starts = centre + np.random.default_rng(0).uniform(-0.01, 0.01, (40, len(centre)))
    metrics = {"travel": ac.metrics.ise("state")}
    assert_same_runs(*on_both(ac.sweep, loop, starts, t1=1, metrics=metrics), metrics, 1e-4)


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_the_gpu_makes_the_hosts_own_starts(gpu, precision):
    loop = ac.ClosedLoop(SecondOrder(frequency=0.0))
    bounds = {"position": (-3e-7, 2e6), "speed": (0, 0), "plant.damping": (0.1, 0.3)}
    axes = {"position": AXIS, "speed": [0], "plant.damping": np.linspace(0, 1, 50)}
    end, over = {"end": ac.metrics.final("position")}, {"plant.frequency": [0, 0, 0]}
    for starts in (
        ac.Grid(axes),
        ac.Box(bounds, samples=1234, seed=5),
        ac.Box(bounds, samples=1234, seed=6, sampling="sobol"),
    ):
        options = {"over": over, "metrics": end, "precision": precision}
        found = ac.sweep(loop, starts, t1=1, device="gpu", **options)["end"].values
        expected = starts.rows(0, len(starts))[:, 0].astype(precision)
        np.testing.assert_array_equal(found.reshape(3, -1), np.tile(expected, (3, 1)))


@pytest.mark.slow
def test_a_stiff_loop_is_run_again_and_counted(gpu):
    loop = autonomous(lambda x: jnp.array([-x[0] + x[0] ** 3, -1e7 * (x[1] - x[0])]), 2)
    box = ac.Box(x1=(-0.9, 0.9), x2=(-1, 1), samples=300)
    cpu, found = on_both(ac.sweep, loop, box, t1=20)
    assert found.attrs["stiff_runs"] == 300
    assert_same_runs(cpu, found, ["settling_time"], 1e-3)
    assert ac.converged_share(loop, box, t1=20, device="gpu")["share"] == 1


def test_a_sampled_loop_with_noise_and_a_delay(gpu):
    hardware = ac.Hardware(sample_time=0.05, delay=0.1, noise=0.01)
    loop = ac.ClosedLoop(Lag(), ac.controllers.StateFeedback([[2.0]]), hardware=hardware)
    assert_same_runs(*on_both(ac.sweep, loop, AXIS, t1=5, metrics=EFFORT), EFFORT, 1e-9)


@pytest.mark.slow
def test_a_gradient_is_exact_and_tuning_finds_the_optimum(gpu):
    loop = ac.ClosedLoop(Lag(pole=0.0), ac.controllers.StateFeedback([[3.0]]))
    options = {"t1": 30, "cost": ac.metrics.ise() + ac.metrics.ise("u"), "wrt": "controller.gain"}
    value, slopes = ac.gradient(loop, [1.0], **options, device="gpu")
    assert value == pytest.approx((1 + 9) / 6, rel=1e-5)
    assert slopes["controller.gain"] == pytest.approx((1 - 1 / 9) / 2, rel=1e-5)
    tuned = ac.tune(loop, [1.0], **options, device="gpu")
    assert tuned.loop.controller.gain == pytest.approx(1, rel=1e-2)


@pytest.mark.slow
def test_shares_basins_and_streams(gpu, tmp_path):
    loop, box = ac.ClosedLoop(Cubic()), ac.Box(x=(-2, 2), samples=3000, sampling="sobol")
    xr.testing.assert_equal(*on_both(ac.converged_share, loop, box, t1=30))
    streamed = ac.stream(loop, box, tmp_path, t1=30, chunk=1100, device="gpu")
    assert_same_runs(ac.sweep(loop, box, t1=30), streamed.load(), ["settling_time"], 1e-4)
    wells = on_both(ac.basins, autonomous(lambda x: x - x**3), ac.Grid(x1=AXIS), t1=30)
    np.testing.assert_array_equal(*(each["attractor"] for each in wells))


def test_chaos_is_no_disagreement(gpu):
    def lorenz(x):
        return jnp.array(
            [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - x[2] * 8 / 3]
        )

    metrics = {"end": ac.metrics.final("state")}
    found = ac.sweep(autonomous(lorenz, 3), np.eye(3) + 1, t1=100, metrics=metrics, device="gpu")
    assert (abs(found["end"]) < 60).all()


def test_an_interrupt_stops_the_gpu_and_leaves_it_usable(gpu):
    def run(t1):
        loop = ac.ClosedLoop(SecondOrder(damping=0))
        return ac.sweep(loop, [[1, 0]] * 99, t1=t1, device="gpu")

    before = run(1.0)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        run(1e8)
    # All of a GPU's threads can meet only if none is still launching.
    meeting = threading.Barrier(JOBS_AT_ONCE, timeout=30)
    for future in [gpus()[0].submit(meeting.wait) for _ in range(JOBS_AT_ONCE)]:
        future.result()
    xr.testing.assert_equal(run(1.0), before)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["xla", "diffrax"])
def test_jax_gives_the_cpus_labels(chain, engine):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    box = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=2000)
    cpu, found = on_both(ac.sweep, chain, box, t1=60, escape=50, engine=engine)
    assert (cpu["outcome"] == found["outcome"]).mean() > 0.999
