import numpy as np
import pytest
import xarray as xr
from models import Cubic

import adaptivectl as ac
from adaptivectl.runs._bench import _crossover


@pytest.mark.thorough
def test_bench_covers_every_engine_and_precision():
    starts = ac.Box(x=(-2, 2), samples=200)
    result = ac.bench(ac.ClosedLoop(Cubic()), starts, t1=20, escape=10, sizes=[1, 100])
    paths, precisions = ("native", "xla", "diffrax"), ("float64", "float32")
    assert {f"cpu, {p}, {q}" for p in paths for q in precisions} <= set(result["setup"].values)
    assert np.isfinite(result["throughput"]).all()
    assert (result["agreement"] == 1).all()


def test_crossover_is_the_first_size_at_which_the_gpu_wins():
    rates = {
        "cpu, native, float64": [10, 50, 60, np.nan],
        "gpu, xla, float64": [1, 20, 55, 900],
        "gpu, xla, float32": [1, 99, 99, 999],
    }
    coordinates = {"setup": list(rates), "size": [1, 10, 100, 1000]}
    result = xr.Dataset({"throughput": (("setup", "size"), list(rates.values()))}, coordinates)
    assert _crossover(result) == 1000
    assert _crossover(result.isel(setup=[0])) == 0
