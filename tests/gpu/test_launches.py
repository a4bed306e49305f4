"""The launch code, over a stand-in for the driver."""

import gc
import types

import jax
import numpy as np
import pytest
import xarray as xr
from models import Cubic, Lag, autonomous
from stand_in import HEADER, stand_in

import adaptivectl as ac
from adaptivectl.compiler.targets.ptx import _cuda, _kernel
from adaptivectl.engine import Execution
from adaptivectl.streaming import _cluster

LOOP, BOX = ac.ClosedLoop(Cubic()), ac.Box(x=(-2, 2), samples=5000)
END = {"end": ac.metrics.final("x")}


def sweep(starts=BOX, **options):
    return ac.sweep(LOOP, starts, t1=30, **{"device": "gpu"} | options)


def test_the_signatures_are_those_of_the_header():
    assert _cuda.SIGNATURES == HEADER


def test_several_gpus_share_many_blocks_in_short_launches(monkeypatch):
    monkeypatch.setattr(_kernel, "_MOST_ROWS", 300)
    seen = []
    with stand_in(cards=3, kilohertz=1) as driver:
        found = sweep(progress=lambda done, total: seen.append(done))
        share = ac.converged_share(LOOP, BOX, t1=30, device="gpu")
    xr.testing.assert_equal(found["outcome"], sweep(device="cpu")["outcome"])
    assert share["share"] == (abs(found["x"]) < 1).mean()
    assert min(driver.launches[card] for card in range(3)) > 30
    assert seen == sorted(seen)
    assert seen[-1] == len(BOX)


def test_a_share_moves_less_than_a_byte_for_each_start():
    with stand_in(kilohertz=1000) as driver:
        ac.converged_share(LOOP, BOX, t1=30, device="gpu")
        driver.bytes_moved = 0
        ac.converged_share(LOOP, BOX, t1=30, device="gpu")
    assert 0 < driver.bytes_moved < len(BOX)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cards": 0}, "offers none .*error 100.* device='cpu'"),
        ({"version": 9020}, r"for CUDA 9\.2. Install one for 10\.0 or later"),
        ({"capability": (6, 1)}, r"none of \['Stand-in'\] has compute capability 7\.5"),
        ({"memory": 1000}, "too little free memory"),
    ],
)
def test_a_gpu_that_cannot_serve_says_why(options, message):
    with stand_in(**options), pytest.raises(ac.InputError, match=message):
        sweep()


def test_a_missing_driver_says_so(monkeypatch):
    with stand_in():
        monkeypatch.setattr(_cuda, "open_library", lambda: _cuda.ctypes.CDLL("no-such-driver"))
        with pytest.raises(ac.InputError, match="no NVIDIA driver"):
            sweep()
        monkeypatch.undo()


def test_a_stream_that_runs_out_of_memory_keeps_its_chunks(tmp_path):
    def stream(**options):
        return ac.stream(LOOP, BOX, tmp_path, t1=30, chunk=1000, device="gpu", **options)

    def fail_later(done, total):
        if done >= 2000:
            driver.failures["cuLaunchKernel"] = 2

    with stand_in() as driver:
        with pytest.raises(ac.InputError, match="too little free memory"):
            stream(progress=fail_later)
        assert len(list(tmp_path.glob("chunk-*"))) == 2
        driver.failures.clear()
        xr.testing.assert_equal(stream()["outcome"], sweep()["outcome"])


def test_a_fault_or_a_refusal_of_the_code_is_passed_on():
    with stand_in() as driver:
        driver.failures["cuStreamSynchronize"] = 702
        with pytest.raises(RuntimeError, match="CUDA error 702"):
            sweep()
    with stand_in() as driver:
        driver.sources = type("Forgetful", (dict,), {"__contains__": lambda *_: False})()
        with pytest.raises(RuntimeError, match=r"could not compile.*218.*line 1: unknown"):
            sweep()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("fsub contract", "fadd contract"), ("0x3CA0000000000000", "0x3C90000000000000")],
    ids=["in the step", "in the starts"],
)
def test_a_gpu_that_computes_wrongly_gives_no_answer(right, wrong):
    with stand_in() as driver:
        driver.edit = lambda ir: ir.replace(right, wrong)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"Stand-in.*cannot be trusted"):
                ac.sweep(ac.ClosedLoop(Lag()), BOX, t1=1, metrics=END, device="gpu")


def test_an_error_of_a_thousandth_is_caught():
    with stand_in() as driver:
        right, wrong = (f"0x{np.float64(v).view(np.uint64):016X}" for v in (-0.7, -0.7007))
        driver.edit = lambda ir: ir.replace(right, wrong)
        loop, end = autonomous(lambda x: -0.7 * x), {"end": ac.metrics.final("x1")}
        with pytest.raises(RuntimeError, match="where the CPU gave"):
            ac.sweep(loop, [1.0], t1=1, metrics=end, device="gpu")


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="JAX has a GPU")
def test_what_needs_xla_names_the_install_command():
    with stand_in(), pytest.raises(ac.InputError, match=r"lgamma.*pip install 'jax\[cuda13\]'"):
        ac.sweep(autonomous(lambda x: -jax.lax.lgamma(x + 3)), t1=1, device="gpu")


@pytest.mark.slow
def test_code_that_is_forgotten_is_unloaded():
    with stand_in() as driver:
        sweep([0.5])
        ac.engine.backends._batch._compile.cache_clear()
        gc.collect()
        sweep([0.5])
        assert driver.modules[0] is None
        assert all(driver.modules[1:])


def test_dask_workers_on_one_computer_take_different_gpus(monkeypatch):
    workers = ["tcp://a:1", "tcp://b:1", "tcp://a:2", *(f"tcp://c:{k}" for k in range(5))]

    def cards(address):
        worker = types.SimpleNamespace(address=address)
        monkeypatch.setattr(_cluster.distributed, "get_worker", lambda: worker)
        return [gpu.slot[1] for gpu in Execution(device="gpu", turn=_cluster._turn(workers)).gpus()]

    with stand_in(cards=4):
        assert list(map(cards, workers)) == [[0, 2], [0, 1, 2, 3], [1, 3], [0], [1], [2], [3], [0]]
