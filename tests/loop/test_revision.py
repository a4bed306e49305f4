"""What was last written is what runs, however the edit reaches the model."""

import functools
import inspect
import random
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from models import Lag, autonomous

import adaptivectl as ac
from adaptivectl.loop import Trim, revision
from adaptivectl.loop.revisions import _probes

# Each is a cell that defines `rate(x)`, and a later cell that changes it.
EDITS = {
    "global": ("K = 1.0; rate = lambda x: K * x", "K = 2.0"),
    "helper": ("f = lambda x: x; rate = lambda x: f(x)", "f = lambda x: 2 * x"),
    "library function": ("f = jnp.tanh; rate = lambda x: f(x)", "f = jnp.sin"),
    "data frame": ("T = pd.DataFrame({'k': [1.0]}); rate = lambda x: T.k[0] * x", "T['k'] = 2.0"),
    "submodule": (
        "m = ModuleType('m'); m.sub = ModuleType('s'); m.sub.k = 1.0; rate = lambda x: m.sub.k * x",
        "m.sub.k = 2.0",
    ),
    "property": (
        "K = 1.0; o = type('O', (), {'k': property(lambda _: K)})(); rate = lambda x: o.k * x",
        "K = 2.0",
    ),
    "keyword default": ("rate = lambda x, *, k=1.0: k * x", "rate.__kwdefaults__['k'] = 2.0"),
    "default": ("rate = lambda x, k=1.0: k * x", "rate.__defaults__ = (2.0,)"),
    "array in place": ("A = np.ones(5000); rate = lambda x: jnp.mean(A * x) * x", "A[2500] = 2"),
    "matrix in place": ("A = np.ones((1, 1)); rate = lambda x: A @ x", "A[0, 0] = 2"),
    "JAX array": ("A = jnp.ones(1); rate = lambda x: A * x", "A = 2 * A"),
    "dictionary": ("D = {'a': {'k': 1.0}}; rate = lambda x: D['a']['k'] * x", "D['a']['k'] = 2.0"),
    "list": ("L = [1.0]; rate = lambda x: sum(L) * x", "L.append(1.0)"),
    "set": ("S = set(); rate = lambda x: 2 * x if 'fast' in S else x", "S.add('fast')"),
    "closure": (
        "rate = (lambda k: lambda x: k * x)(1.0)",
        "rate.__closure__[0].cell_contents = 2.0",
    ),
    "class attribute": ("C = type('C', (), {'k': 1.0}); rate = lambda x: C.k * x", "C.k = 2.0"),
    "slot": (
        "o = type('O', (), {'__slots__': 'k'})(); o.k = 1; rate = lambda x: getattr(o, 'k') * x",
        "o.k = 2",
    ),
    "partial": ("rate = partial(lambda x, k: k * x, k=1.0)", "rate.keywords['k'] = 2.0"),
    "code": ("rate = lambda x: x", "rate.__code__ = (lambda x: -x).__code__"),
    "integer power": ("N = 2; rate = lambda x: x**N", "N = 3"),
    "index": ("I = 0; rate = lambda x: jnp.append(x, 1)[I : I + 1]", "I = 1"),
    "order of operands": ("rate = lambda x: x - x**2", "rate = lambda x: x**2 - x"),
    "last digit": ("K = 1e-9; rate = lambda x: K * x", "K = np.nextafter(K, 1)"),
    "sign of zero": ("Z = 0.0; rate = lambda x: jnp.arctan2(Z, -x)", "Z = -0.0"),
    "random key": ("K = jax.random.key(0); rate = lambda x: jax.random.normal(K) * x", "K = K1"),
    "branch": ("K = 1.0; rate = lambda x: lax.cond(x[0] > 0, lambda: K * x, lambda: x)", "K = 2.0"),
    "named branch": (
        "K = 1.0; f = lambda x: K * x; rate = lambda x: lax.cond(x[0] > 0, f, jnp.sin, x)",
        "K = 2.0",
    ),
    "jitted helper": ("K = 1.0; rate = jax.jit(lambda x: K * x)", "K = 2.0"),
    "loop count": ("N = 2; rate = lambda x: lax.fori_loop(0, N, lambda _, y: y / 2, x)", "N = 3"),
    "custom_jvp rule": (
        "rate = jax.custom_jvp(lambda x: x); rate.defjvp(lambda p, t: (rate(*p), t[0]))",
        "rate.defjvp(lambda p, t: (rate(*p), 2 * t[0]))",
    ),
    "custom_vjp rule": (
        "K = 1; rate = jax.custom_vjp(lambda x: x); "
        "rate.defvjp(lambda x: (x, None), lambda _, g: (K * g,))",
        "K = 2",
    ),
    "callback": ("f = np.sin; rate = lambda x: jax.pure_callback(f, x, x)", "f = np.cos"),
}


def notebook(cell):
    names = {"jax": jax, "jnp": jnp, "lax": jax.lax, "np": np, "pd": pd, "K1": jax.random.key(1)}
    names |= {"ModuleType": types.ModuleType, "partial": functools.partial}
    exec(cell, names)
    return names, autonomous(lambda x: -names["rate"](x))


@pytest.fixture
def kept_caches(monkeypatch):
    """Clearing JAX's caches would slow every later test, and is tried in a process of its own."""
    monkeypatch.setattr(jax, "clear_caches", lambda: pytest.fail("JAX's caches were cleared"))


HIDDEN = ("named branch", "jitted helper")


@pytest.mark.parametrize("kind", [kind for kind in EDITS if kind not in HIDDEN])
def test_every_kind_of_edit_is_seen(kind, kept_caches):
    names, loop = notebook(EDITS[kind][0])
    before = revision(loop)
    assert revision(loop) == before
    exec(EDITS[kind][1], names)
    assert revision(loop) != before


@pytest.mark.slow
def test_other_processes_agree_and_see_through_jaxs_own_caches():
    code = f"""
        import sys, adaptivectl
        sys.path[:0] = {[str(Path(__file__).parent), *sys.path]!r}
        from test_revision import *
        for first, _ in EDITS.values():
            print(revision(notebook(first)[1]))
        for kind in HIDDEN:
            names, loop = notebook(EDITS[kind][0])
            for names["K"] in (1.0, 2.0, 1.0):
                assert ac.linearise(loop, [1]).A.item() == -names["K"]
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.split() == [str(revision(notebook(first)[1])) for first, _ in EDITS.values()]


@pytest.mark.thorough
def test_an_edit_reaches_the_verbs_and_outdates_what_they_made(tmp_path):
    names, loop = notebook(EDITS["data frame"][0])
    end = ac.metrics.final("x1")
    run, table = ac.simulate(loop, [1], t1=1), ac.sweep(loop, [1], t1=1, metrics={"end": end})
    table = ac.load(ac.save(table, tmp_path / "table.nc"))
    names["T"]["k"] = 2.0
    again = ac.sweep(loop, [1], t1=1, metrics={"end": end})["end"].item()
    np.testing.assert_allclose([again, ac.simulate(loop, [1], t1=1).x[-1, 0]], np.exp(-2), 1e-5)
    for outdated in (lambda: end(run), lambda: ac.replay(loop, table)):
        with pytest.raises(ac.InputError, match="was edited"):
            outdated()
    with pytest.warns(UserWarning, match="other versions"):
        ac.replay(loop, table.assign_attrs(versions="{}"))
    names["T"]["k"] = 1.0
    np.testing.assert_allclose([end(run), ac.replay(loop, table).x[-1, 0]], np.exp(-1), 1e-5)


def test_an_array_that_was_edited_in_place_does_not_haunt_its_old_value():
    names, loop = notebook(EDITS["matrix in place"][0])
    ac.sweep(loop, [1], t1=1)
    names["A"][0, 0] = 2
    names["A"] = np.ones((1, 1))
    end = ac.sweep(loop, [1], t1=1, metrics={"end": ac.metrics.final("x1")})["end"].item()
    assert end == pytest.approx(np.exp(-1), rel=1e-5)


GAINS, CALLS = {}, []
NOT_FOR_USERS = {"act", "between", "derivative", "for_window", "hindsight", "with_hindsight"}
NOT_FOR_USERS |= {"euler_step", "measure"}


def gain(name):
    CALLS.append(name)
    return GAINS.get(name, 1.0)


class Plant(ac.Plant):
    pole: float = 1.0
    state_names, input_names = ("x",), ("u",)
    scales = property(lambda self: {"x": gain("scales")})

    def dynamics(self, t, x, u):
        return u - gain("dynamics") * self.pole * x

    def default_start(self):
        return [gain("default_start")]

    def outputs(self, t, x):
        return gain("outputs") * x

    def limits(self, t, x):
        return gain("limits") + x

    def resets(self, t, x):
        return [ac.Reset(gain("resets") + x[0], x)]

    def signals(self, t, x, u):
        return {"power": gain("signals") * u}


class Law(ac.Controller):
    eta: float = 1.0

    def initial_state(self, t, x, r):
        return gain("initial_state")

    def law(self, t, x, state, r):
        return ac.Action(-state * x, gain("law") * self.eta)

    def sampled(self, sample_time):
        return eqx.tree_at(lambda law: law.eta, self, gain("sampled") * self.eta)

    def next_state(self, t, x, state, r, sample_time):
        return gain("next_state") * state

    def limited(self, minimum, maximum):
        return eqx.tree_at(lambda law: law.eta, self, gain("limited") * self.eta)

    def holding(self, state, u):
        return gain("holding") * state

    def tracking_error(self, t, x, state, r):
        return gain("tracking_error") * x


class TaskedLaw(Law):
    def tasks(self, t, x, state, r):
        return [ac.Task(2, gain("tasks") * state)]


class Wave(ac.waveforms.Waveform):
    def at(self, t):
        return gain("at") * t

    def next_jump(self, t):
        return t + gain("next_jump")


class Sensor(ac.Hardware):
    def sense(self, outputs, start, sample):
        return gain("sense") * outputs


class Cost(ac.metrics.Metric):
    def integrand(self, now, t1):
        return gain("integrand") * now["x"]

    def start(self, now):
        return gain("start") * now["x"]

    def observe(self, tally, step, t1):
        return tally + gain("observe") * step.at(0.5)["x"]

    def value(self, integral, tally):
        return gain("value") * integral + tally

    def next_jump(self, t, t1):
        return t + gain("metric's jump")


def test_every_method_counts_and_is_traced_once(monkeypatch):
    hardware, point = Sensor(sample_time=0.1, minimum=0), Trim([0], [0], [0], ("x", "u", "x"))
    loop = ac.ClosedLoop(Plant(), TaskedLaw(), disturbance=Wave(), hardware=hardware, trim=point)
    signal = ac.metrics.norm(lambda now: gain("signal") * now["power"])
    metrics = {"cost": 2 * Cost().between(1) + ac.metrics.peak(signal)}
    before = revision(loop, metrics)
    other_numbers = loop.with_parameters({"plant.pole": 3, "controller.eta": 4})
    CALLS.clear()
    assert revision(other_numbers, metrics) == before
    called = CALLS.copy()
    assert len(called) == len(set(called)) == 24
    for base in (ac.Plant, ac.Controller, ac.waveforms.Waveform, ac.metrics.Metric):
        hooks = {name for name, member in vars(base).items() if inspect.isfunction(member)}
        assert {name for name in hooks - NOT_FOR_USERS if name[0] != "_"} <= set(called)
    for name in called:
        with monkeypatch.context() as patch:
            patch.setitem(GAINS, name, 2.0)
            assert revision(loop, metrics) != before, name


def test_a_warm_sweep_traces_the_model_once():
    loop = ac.ClosedLoop(Plant(), Law())
    for poles in ([1, 2], [3, 4]):
        CALLS.clear()
        over = {"plant.pole": poles, "hardware.saturation": [1]}
        ac.sweep(loop, ac.Grid(x=[1], w=[1]), t1=1, over=over)
    assert CALLS.count("dynamics") == CALLS.count("law") == 1


def test_a_warm_search_traces_the_model_once_for_all_its_sweeps():
    names, loop = notebook("calls = []; rate = lambda x: calls.append(1) or x")
    for _ in range(2):
        names["calls"].clear()
        found = ac.margin(
            loop.with_parameters({"target": [0]}),
            [1],
            t1=20,
            parameter="target[0]",
            between=(0, 1),
            longest=20,
        )
    assert found.runs.sizes["target[0]"] > 32
    assert len(names["calls"]) == 1


def test_shipped_parts_are_traced_only_if_patched_or_holding_a_function(monkeypatch):
    loop = ac.ClosedLoop(ac.plants.IntegratorChain(order=1), ac.controllers.PID(kp=1))
    before = revision(loop, {"cost": ac.metrics.ise()})
    with monkeypatch.context() as patch:
        patch.setattr(jax, "make_jaxpr", None)
        assert revision(loop, {"cost": ac.metrics.ise()}) == before
    monkeypatch.setattr(ac.plants.IntegratorChain, "dynamics", lambda self, t, x, u: 2 * u)
    assert revision(loop, {"cost": ac.metrics.ise()}) != before
    assert _probes.Outline(ac.waveforms.Function(jnp.sin)).foreign == [jnp.sin]


def test_an_edit_is_checked_as_a_new_loop_is():
    names, loop = notebook("rate = lambda x: x")
    names["rate"] = lambda x: jnp.append(x, 1)
    with pytest.raises(ac.InputError, match=r"dynamics has shape \(2,\)"):
        loop.shapes()


@pytest.mark.parametrize("draw", [np.random.default_rng(0).normal, random.random, time.time_ns])
def test_noise_that_would_become_a_constant_is_refused(draw):
    with pytest.raises(ac.InputError, match=r"random noise.*Hardware\(noise"):
        ac.ClosedLoop(Lag(), disturbance=lambda t: float(draw() % 1e9))
    noisy = ac.metrics.ise(lambda now: now["x"] + float(draw() % 1e9))
    with pytest.raises(ac.InputError, match="random noise"):
        ac.sweep(ac.ClosedLoop(Lag()), t1=1, metrics={"cost": noisy})


@pytest.mark.slow
def test_a_function_may_close_over_a_callers_tracer():
    def end(push):
        return ac.simulate(ac.ClosedLoop(Lag(), disturbance=lambda t: push), t1=30).x[-1, 0]

    np.testing.assert_allclose(jax.vmap(end)(jnp.array([1.0, 2.0])), [1, 2], rtol=1e-4)


@pytest.mark.parametrize("rate", [lambda w: [0, 0], jnp.zeros_like, lambda w: 0 * w])
def test_a_law_that_only_steps_is_refused_until_it_has_a_sample_time(rate):
    class Summing(ac.Controller):
        def initial_state(self, t, x, r):
            return jnp.zeros(2)

        def law(self, t, x, state, r):
            return ac.Action(-state[0], rate(state))

        def next_state(self, t, x, state, r, sample_time):
            return state + sample_time * x

    loop = ac.ClosedLoop(Lag(), Summing())
    for verb in (ac.simulate, ac.sweep):
        with pytest.raises(ac.InputError, match=r"Summing's state .* Hardware\(sample_time"):
            verb(loop, [1], t1=1)
    assert revision(loop.with_parameters({"hardware.sample_time": 0.1}))
    Summing.law = lambda self, t, x, state, r: -state[0]
    with pytest.raises(ac.InputError, match=r"no rate.*sample_time"):
        ac.ClosedLoop(Lag(), Summing())
