"""Branches that no lane takes are skipped, however they nest, and no value changes."""

import functools
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native import Once, on_gpus
from stand_in import stand_in

import adaptivectl  # noqa: F401  (float64)
from adaptivectl.compiler import Kernel, Program, subroutine
from adaptivectl.compiler.targets.simd import _emit

SEEDS = int(os.environ.get("ADAPTIVECTL_TEST_SEEDS", "6"))


@pytest.fixture(autouse=True)
def short_routines(monkeypatch):
    monkeypatch.setattr("adaptivectl.compiler.graph._lowering._SHORTEST_ROUTINE", 10)


class Tangle(eqx.Module):
    """Vectors that are updated through a random nest of branches and calls."""

    seed: int = eqx.field(static=True)
    gain: jax.Array

    def start(self, row):
        return [row, row[::-1], jnp.cos(row)], jnp.floor(4 * abs(row[0]))

    def step(self, row, state):
        old, left = state
        random = np.random.default_rng(self.seed)
        field = subroutine(lambda v: jnp.sin(jnp.roll(v, 1) + row))

        def pick(known):
            return known[-min(random.geometric(0.4), len(known))]

        def grown(known, depth):
            known = list(known)
            for kind in random.choice(["work", "call", "cond", "cond", "where"], 3):
                a, b = pick(known), pick(known)
                rare = (b[0] if random.random() < 0.85 else self.gain) > random.uniform(-0.5, 1)
                if kind == "cond" and depth:
                    usual = [old[random.integers(3)], a]
                    found = [pick(inner := grown(known, depth - 1)), inner[-1]]
                    known += jax.lax.cond(rare, lambda f, _: f, lambda _, u: u, found, usual)
                elif kind == "where":
                    known.append(jnp.where(rare, a, old[random.integers(3)]))
                else:
                    known.append(field(a) if kind == "call" else jnp.tanh(a + b))
            return known

        known = grown(grown(old, 2), 2)
        new = known[-3:]
        for cells in random.integers(3, size=(2, 2)):  # some change seldom, or only move along
            fresh = random.integers(len(known), size=2)
            fresh = [known[k] if random.random() < 0.5 else old[k % 3] for k in fresh]
            usual = [old[k] for k in cells]
            chosen = jax.lax.cond(
                pick(known)[1] > 0.4, lambda f, _: f, lambda _, u: u, fresh, usual
            )
            for k, value in zip(cells, chosen, strict=True):
                new[k] = value if random.random() < 0.6 else new[k]
        return new, left - 1

    def done(self, row, state):
        return state[1] < 0

    def result(self, row, state):
        return state[0]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.thorough
def test_nested_branches_and_calls_give_what_xla_gives(seed, monkeypatch):
    iteration = Tangle(seed, jnp.array(0.3))
    rows = np.sort(np.random.default_rng(seed).normal(size=(90, (2, 4, 20)[seed % 3])), axis=0)

    def run(row):
        def going(state):
            return ~iteration.done(row, state)

        step = functools.partial(iteration.step, row)
        return iteration.result(row, jax.lax.while_loop(going, step, iteration.start(row)))

    job = Kernel(Program(iteration, jax.ShapeDtypeStruct(rows.shape[1:], float))).job(
        [iteration.gain], rows
    )
    job.work()
    expected = jax.jit(jax.vmap(run))(rows)
    np.testing.assert_allclose(job.results(), expected, atol=1e-9)
    if seed % 2:  # with no calls, a GPU's thread keeps its values in registers
        monkeypatch.setattr("adaptivectl.compiler.graph._lowering._SHORTEST_ROUTINE", 10**6)
    with stand_in():
        np.testing.assert_allclose(on_gpus(iteration, rows), expected, atol=1e-9)


def test_a_call_within_two_branches_waits_for_both(monkeypatch):
    def function(x):
        def outer():
            y = jnp.tanh(x)
            return jax.lax.cond(y[1] > 0, lambda: subroutine(jnp.sin)(y), lambda: y)

        return jax.lax.cond(x[0] > 0, outer, lambda: x)

    parts, segments = [], _emit.segments

    def recorded(*args):
        parts.extend(found := segments(*args))
        return found

    monkeypatch.setattr(_emit, "segments", recorded)
    Kernel(Program(Once(function), jax.ShapeDtypeStruct((4,), float)))
    assert [len(part.conditions) for part in parts if part.call] == [2]
