"""With device="cpu", nothing goes to JAX's default device, which may be a GPU."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, jax.numpy as jnp, adaptivectl as ac
host, other = jax.devices()
jax.config.update("jax_default_device", other)
used = set()

class Lag(ac.Plant):
    pole: float = 1.0
    state_names, input_names = ("x",), ()
    def default_start(self):
        used.add(jax.config.jax_default_device)
        return jnp.ones(1)
    def dynamics(self, t, x, u):
        return -self.pole * x

loop = ac.ClosedLoop(Lag())
used.clear()  # so far it was only traced
ac.sweep(loop, t1=1, over={"plant.pole": [1, 2]})
ac.gradient(loop, t1=1, cost=ac.metrics.ise(), wrt="plant.pole")
assert used == {host}, used
assert {device for array in jax.live_arrays() for device in array.devices()} == {host}
"""


@pytest.mark.thorough
def test_a_batch_on_the_cpu_leaves_the_default_device_alone():
    two_devices = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=two_devices, check=True)
