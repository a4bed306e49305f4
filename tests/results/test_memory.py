"""A job that cannot fit is refused before it starts."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import Lag

import adaptivectl as ac
from adaptivectl.engine import Batch
from adaptivectl.results import _memory

LOOP = ac.ClosedLoop(Lag())
WIDE = {"spectrum": ac.metrics.integral(lambda now: now["x"] * jnp.ones(1000))}
AXIS = np.linspace(0, 1, 10**4)


def box(samples):
    return ac.Box(x=(0, 1), samples=samples)


JOBS = {
    "runs": lambda: ac.region_of_attraction(LOOP, box(10**12), t1=1),
    "vector metric": lambda: ac.sweep(LOOP, box(10**5), t1=1, metrics=WIDE),
    "coordinates": lambda: ac.sweep(
        ac.ClosedLoop(ac.plants.IntegratorChain(order=20)),
        ac.Box({f"x{k + 1}": (0, 1) for k in range(20)}, samples=10**6),
        t1=1,
        over={"hardware.bias": [0]},
    ),
    "saved times": lambda: ac.simulate(LOOP, t1=1, ts=np.broadcast_to(0.0, 10**7)),
    "gradient": lambda: ac.gradient(LOOP, box(10**7), t1=1, cost=ac.metrics.ise(), wrt="x"),
    "tuning": lambda: ac.tune(LOOP, box(10**7), t1=1, cost=ac.metrics.ise(), wrt="plant.pole"),
    "refinement": lambda: ac.refined_region(LOOP, ac.Grid({"plant.pole": AXIS}, x=AXIS), t1=1),
    "basins": lambda: ac.basins(LOOP, box(10**6), t1=1),
    "margin": lambda: ac.margin(LOOP, box(10**6), t1=1, parameter="plant.pole", between=(1, 0)),
    "chunk": lambda: ac.stream(LOOP, box(10**6), "unused", t1=1, metrics=WIDE, chunk=10**5),
}


@pytest.mark.parametrize("job", JOBS)
def test_what_does_not_fit_is_refused_with_its_size(job, monkeypatch):
    monkeypatch.setattr(_memory, "free_memory", lambda: 2 * 10**8)
    monkeypatch.setattr(Batch, "__init__", lambda *_: pytest.fail("The job was started"))
    with pytest.raises(ac.InputError, match=r"\d [GM]B of memory, and 200 MB is free.*`stream`"):
        JOBS[job]()


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/unmounted",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(line, folder, names, tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"7:cpu:/\n{line}\n")
    group = tmp_path / folder
    group.mkdir(exist_ok=True)
    (group / names[0]).write_text("5000\n")
    (group / names[1]).write_text("3000\n")
    (group / "memory.stat").write_text(f"anon 2600\n{names[2]} 400\n")
    monkeypatch.setattr(_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_GROUPS", tmp_path / "own")
    assert _memory.free_memory() == 2400
