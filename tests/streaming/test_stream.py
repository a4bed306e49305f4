"""Runs that are written to disk, interrupted, damaged, changed and spread over workers."""

import collections
import errno
import importlib.util
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import distributed
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lag, ReversedVanDerPol, autonomous

import adaptivectl as ac

LOOP = ac.ClosedLoop(Lag(pole=-1), ac.controllers.StateFeedback([[3]], limit=1))
BOX = ac.Box(x=(-2, 2), samples=500, sampling="sobol")
OPTIONS = {
    "t1": 20,
    "over": {"controller.limit": [0.5, 1, 1.5]},
    "metrics": {"effort": ac.metrics.ise("u"), "end": ac.metrics.final("state")},
}


def stream(folder, loop=LOOP, starts=BOX, **changes):
    return ac.stream(loop, starts, folder, **{"chunk": 128} | OPTIONS | changes)


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("chunk-*")}


@pytest.fixture(scope="module")
def expected():
    return ac.sweep(LOOP, BOX, **OPTIONS)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, stream(folder)


def test_a_stream_is_the_sweep(finished, expected):
    opened = ac.open_stream(finished[0])
    xr.testing.assert_identical(opened.drop_attrs(deep=False), expected.drop_attrs(deep=False))
    assert opened.attrs.items() >= expected.attrs.items()
    xr.testing.assert_equal(ac.share_of(opened), ac.share_of(expected))


def test_a_grid_streams_and_is_read_only_where_it_is_indexed(tmp_path):
    grid = ac.Grid({"plant.pole": [-1, -2]}, x=np.linspace(-2, 2, 100))
    opened, whole = stream(tmp_path, starts=grid), ac.sweep(LOOP, grid, **OPTIONS)
    xr.testing.assert_equal(opened, whole)
    (tmp_path / "chunk-0000004.npz").write_bytes(b"")
    first = {"controller.limit": 0}
    xr.testing.assert_equal(opened.isel(first), whole.isel(first))
    with pytest.raises(ac.InputError, match=r"0004\.npz is missing or damaged"):
        opened.load()


def indexers(size):
    position = st.integers(-size, size - 1)
    # xarray itself fails on an empty slice that runs backwards.
    slices = st.slices(size).filter(lambda cut: range(size)[cut] or (cut.step or 1) > 0)
    return position | slices | st.lists(position, min_size=1, max_size=5)


@settings(max_examples=40)
@given(indexers(3), indexers(500))
def test_any_selection_reads_as_it_would_in_memory(finished, expected, limit, start):
    picks = {"controller.limit": limit, "start": start}
    xr.testing.assert_equal(finished[1].isel(picks), expected.isel(picks))


def test_ctrl_c_and_a_full_disk_lose_no_finished_chunk(tmp_path, expected, monkeypatch):
    def interrupt(done, total):
        if done > 400:
            raise KeyboardInterrupt

    def full_after_eight_chunks(descriptor):
        if len(files(tmp_path)) == 8:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(KeyboardInterrupt):
        stream(tmp_path, progress=interrupt)
    with pytest.raises(ac.InputError, match="3 of its 12 chunks"):
        ac.open_stream(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_after_eight_chunks)
        stream(tmp_path)
    before = files(tmp_path)
    xr.testing.assert_equal(stream(tmp_path, chunk=999, threads=1, overwrite=True), expected)
    assert len(before) == 8
    assert files(tmp_path).items() > before.items()


def test_damaged_chunks_and_a_damaged_header_are_made_again(tmp_path, expected):
    stream(tmp_path)
    before, paths = files(tmp_path), sorted(tmp_path.glob("chunk-*"))
    content = bytearray(paths[0].read_bytes())
    content[content.index(expected["effort"].values[0, :4].tobytes())] ^= 1
    paths[0].write_bytes(content)
    paths[1].write_bytes(paths[1].read_bytes()[:-30])
    paths[5].write_bytes(paths[6].read_bytes())
    paths[7].unlink()
    (tmp_path / "stream.nc").write_bytes(b"\x89HDF")
    (tmp_path / f".{'a' * 32}.partial").touch()
    xr.testing.assert_equal(stream(tmp_path), expected)
    remade = [k for k, path in enumerate(paths) if files(tmp_path)[path.name] != before[path.name]]
    assert remade == [0, 1, 5, 7]
    assert len(list(tmp_path.iterdir())) == 13


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"loop": LOOP.with_parameters({"plant.pole": -1 - 1e-15})}, "the loop's parameters"),
        ({"starts": BOX.redrawn(500, seed=1)}, "the starts"),
        ({"over": {"controller.limit": [0.5, 1, 2]}}, "over"),
        ({"metrics": OPTIONS["metrics"] | {"effort": ac.metrics.iae("u")}}, "the code"),
        ({"t1": 21}, "t1"),
        ({"rtol": 1e-7}, "solver"),
    ],
)
def test_a_changed_run_is_refused(finished, change, named):
    before = files(finished[0])
    with pytest.raises(ac.InputError, match=f"differs from this one in: [^;]*{named}[^;]*Undo"):
        stream(finished[0], **change)
    assert files(finished[0]) == before


@pytest.mark.slow
def test_edited_code_is_refused_wherever_the_edit_is(tmp_path):
    table, outside = np.ones(1000), {"gain": 1.0}

    def field(x):
        shape = jax.ShapeDtypeStruct((), float)
        hidden = jax.pure_callback(lambda: np.float64(outside["gain"]), shape)
        return -jnp.mean(table * x) * hidden * jnp.ones(1)

    def run(loop, **options):
        return ac.stream(loop, [[1.0]], tmp_path, t1=1, **options)

    def refused(loop):
        with pytest.raises(ac.InputError, match="the code"):
            run(loop)

    loop = autonomous(field)
    run(loop)
    table[500] = 2
    refused(loop)
    table[500], outside["gain"] = 1, 2.0
    refused(loop)
    outside["gain"] = 1.0
    run(loop)

    (tmp_path / "notes.txt").write_text("mine")
    assert run(autonomous(lambda x: -20 * x), overwrite=True)["outcome"] == ac.Outcome.CONVERGED
    refused(autonomous(lambda x: -20.000000001 * x))
    run(autonomous(lambda y: -20 * y))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_files_of_unknown_origin_and_newer_formats_are_left_alone(tmp_path, finished):
    header = ac.load(finished[0] / "stream.nc").assign_attrs(stream_format=2)
    ac.save(header, tmp_path / "stream.nc")
    for call in (stream, ac.open_stream):
        with pytest.raises(ac.InputError, match="stream format 2"):
            call(tmp_path)
    assert ac.load(tmp_path / "stream.nc").attrs["stream_format"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk": 0}, "chunk is 0"),
        ({"starts": ac.Box(x=(0, 1), samples=10**15), "chunk": None}, "1,000,000 files"),
        ({"client": 8786}, "scheduler's address"),
    ],
)
def test_bad_input(tmp_path, change, message):
    with pytest.raises(ac.InputError, match=message):
        stream(tmp_path, **change)
    assert not list(tmp_path.iterdir())


def python(code, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | variables
    prelude = "import jax, numpy as np, adaptivectl as ac; from models import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(command, env=environment)


@pytest.mark.thorough
def test_a_killed_run_resumes_exactly(tmp_path):
    call = "ac.ClosedLoop(ReversedVanDerPol()), ac.Box(x1=(-3, 3), x2=(-3, 3), samples=60_000)"
    with python(f"ac.stream({call}, {str(tmp_path)!r}, t1=60, chunk=300)") as process:
        while len(files(tmp_path)) < 5 and process.poll() is None:
            time.sleep(0.001)
        time.sleep(random.Random(0).uniform(0, 0.02))
        process.kill()
    before = files(tmp_path)
    assert 5 <= len(before) < 200
    problem = ac.ClosedLoop(ReversedVanDerPol()), ac.Box(x1=(-3, 3), x2=(-3, 3), samples=60_000)
    xr.testing.assert_equal(ac.stream(*problem, tmp_path, t1=60), ac.sweep(*problem, t1=60))
    assert files(tmp_path).items() > before.items()


@pytest.mark.thorough
def test_two_virtual_devices_give_the_labels_that_one_does(tmp_path):
    code = f"""
        used, put = set(), jax.device_put
        def record(values, device, **options):
            if not options and np.any(values[2]):  # it has rows to run
                used.add(device)
            return put(values, device, **options)
        jax.device_put = record
        box = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=3000)
        roa = ac.sweep(ac.ClosedLoop(ReversedVanDerPol()), box, t1=60, engine="xla", threads=1)
        assert len(used) == 2
        np.save({str(tmp_path / "labels.npy")!r}, roa["outcome"])
    """
    with python(code, JAX_NUM_CPU_DEVICES="2") as process:
        assert process.wait() == 0
    box = ac.Box(x1=(-3, 3), x2=(-3, 3), samples=3000)
    one = ac.sweep(ac.ClosedLoop(ReversedVanDerPol()), box, t1=60)
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), one["outcome"])


USER_MODULE = """
import jax.numpy as jnp
import adaptivectl as ac

WEIGHTS = jnp.array([1.0, 0.5])

def spring(x):
    return WEIGHTS[0] * x - x**3

class Base(ac.Plant):
    damping: ac.Positive
    power: int = 1
    state_names = ("x", "v")
    input_names = ("u",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0] - self.damping * x[1] ** self.power - spring(x[0])])

class Faster(Base):
    speed: float = 2.0

    def dynamics(self, t, x, u):
        return self.speed * super().dynamics(t, x, u)

class Law(ac.Controller):
    gains: ac.Real

    def __init__(self, gain):
        self.gains = gain * WEIGHTS

    def law(self, t, x, state, r):
        return -self.gains @ x
"""


@pytest.mark.thorough
def test_dask_runs_a_users_classes_and_survives_a_killed_worker(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USER_MODULE)  # which the workers cannot import
    specification = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
    mine = importlib.util.module_from_spec(specification)
    monkeypatch.setitem(sys.modules, "mine", mine)
    specification.loader.exec_module(mine)
    problem = ac.ClosedLoop(mine.Faster(0.5), mine.Law(0.3)), ac.Ball(x=0, v=0, radius=2)
    options = {"t1": 30, "metrics": {"cost": ac.metrics.integral(lambda now: now["u"] ** 2)}}
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster:
        doomed = [cluster.workers[0].pid]

        def kill_one_midway(done, total):
            if done > total / 2 and doomed:
                os.kill(doomed.pop(), signal.SIGKILL)

        address, folder = cluster.scheduler_address, tmp_path / "out"
        streamed = ac.stream(
            *problem, folder, chunk=250, client=address, progress=kill_one_midway, **options
        )
    assert not doomed
    xr.testing.assert_equal(streamed, ac.sweep(*problem, **options))


def test_dask_outlasts_a_chunks_workers_only_while_chunks_are_finished(tmp_path, monkeypatch):
    """Dask's own verdict on a task whose workers died is played by a task that raises it."""
    from adaptivectl.streaming import _cluster

    deaths, compute = collections.Counter(), _cluster.compute_chunk

    def dying(sweep, first, last):
        if deaths[first] > 0:
            deaths[first] -= 1
            raise distributed.KilledWorker("chunk", types.SimpleNamespace(address="here"), 3)
        return compute(sweep, first, last)

    monkeypatch.setattr(_cluster, "compute_chunk", dying)
    local = {"host": "127.0.0.1", "protocol": "tcp://", "processes": False}
    local |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local)
    with cluster, distributed.Client(cluster) as client:
        deaths.update({640: 10**6})
        with pytest.raises(RuntimeError, match="Workers keep dying with runs 640 to 767"):
            stream(tmp_path / "stuck", client=client)
        assert len(files(tmp_path / "stuck")) == 11
        deaths.clear()
        deaths.update(dict.fromkeys(range(0, 1500, 128), 3))
        streamed = stream(tmp_path / "flaky", client=client)
    assert deaths.total() == 0
    xr.testing.assert_equal(streamed, ac.sweep(LOOP, BOX, **OPTIONS))
