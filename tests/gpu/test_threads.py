"""The GPU's code for one thread, against NumPy and XLA."""

import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native import Once, assert_within_ulps, flushed, on_gpus, rounded, whole_range
from stand_in import stand_in

import adaptivectl as ac
from adaptivectl.compiler.targets._machine import GPU, object_code
from adaptivectl.compiler.targets.ptx._census import COUNT
from adaptivectl.compiler.targets.ptx._rows import FILL

NAMES = "exp expm1 log log1p cbrt sin cos tan arcsin arccos arctan sinh tanh arcsinh sqrt round"
PRECISIONS = pytest.mark.parametrize("dtype", [np.float64, np.float32])
CARDS = (75, 80, 86, 89, 90, 100, 120)


@PRECISIONS
def test_elementary_functions_are_within_four_ulps_of_numpy(gpu, dtype):
    x, names = whole_range(0, dtype), NAMES.split()
    found = on_gpus(Once(lambda r: [getattr(jnp, name)(r[0]) for name in names]), x[:, None])
    for name, values in zip(names, found, strict=True):
        assert_within_ulps(flushed(values), rounded(getattr(np, name), x), 4)


@PRECISIONS
def test_quotients_are_within_an_ulp_and_exact_where_they_can_be(gpu, dtype):
    x, y = whole_range(1, dtype), whole_range(2, dtype)
    edges = np.array(np.meshgrid(x[-14:], y[-14:])).reshape(2, -1)
    factors = np.random.default_rng(0).integers(1, 4000, (2, 20_000)).astype(dtype)
    x, y = np.concatenate([[x, y], edges, [factors[0] * factors[1], factors[1]]], axis=1)
    y[(abs(y) > 1 / np.finfo(dtype).tiny) & np.isfinite(y)] = 3  # whose inverse is subnormal
    function = Once(lambda r: (r[0] / r[1], jax.lax.rem(*r)))
    quotients, remainders = map(flushed, on_gpus(function, np.column_stack([x, y])))
    exact, limits = rounded(np.divide, x, y), np.finfo(dtype)
    refined = abs(x) > limits.tiny / limits.eps**2  # or else its remainder may underflow
    assert_within_ulps(quotients[refined], exact[refined], 1)
    assert_within_ulps(quotients, exact, 2)
    assert_within_ulps(remainders, rounded(np.fmod, x, y), 0)
    np.testing.assert_array_equal(quotients[-20_000:], factors[0])


def kernels_of(loop, **options):
    """The PTX of each kernel that a sweep loads."""
    with stand_in() as driver:
        ac.sweep(loop, t1=0.01, device="gpu", **options)
        return [ptx for ptx in driver.sources if b".entry run(" in ptx]


@pytest.mark.slow
def test_float32_code_has_no_float64_in_it():
    study = ac.load_study("cart-pendulum")
    (single,), (double,) = (kernels_of(study.loop, precision=p) for p in ("float32", "float64"))
    assert b"f64" not in single
    assert b"f64" in double


def assembled(ptx, card, folder):
    (folder / "kernel.ptx").write_bytes(ptx)
    command = ["ptxas", "-v", f"-arch=sm_{card}", "kernel.ptx", "-o", "kernel.cubin"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs NVIDIA's assembler")
@pytest.mark.slow
def test_the_chain_assembles_for_every_card_with_no_spills(chain, tmp_path):
    kernels = [*kernels_of(chain, escape=50), object_code(FILL, GPU), object_code(COUNT, GPU)]
    for card in CARDS:
        for ptx in kernels:
            for line in assembled(ptx, card, tmp_path).splitlines():
                assert "spill" not in line or " 0 bytes spill stores" in line, (card, line)
