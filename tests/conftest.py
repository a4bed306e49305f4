import gc
import os

import hypothesis
import pytest
from stand_in import has_gpu, stand_in

import adaptivectl as ac

# Several processes may share a GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# JAX's caches hold millions of objects, which the collector would otherwise keep walking.
gc.set_threshold(100_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ADAPTIVECTL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def chain():
    """The single-neuron paper's first example."""
    neuron = ac.controllers.SingleNeuron(c=[1, 0.5, 0.5], eta=10)
    return ac.ClosedLoop(ac.plants.IntegratorChain(order=3), neuron)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """What `device="gpu"` finds."""
    if request.param == "stand-in":
        with stand_in():
            yield request.param
    else:
        yield request.param if has_gpu() else pytest.skip("needs a GPU")


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture(params=["native", pytest.param("xla", marks=pytest.mark.thorough), slow("diffrax")])
def engine(request):
    return request.param


@pytest.fixture(params=["native", slow("diffrax")])
def integrator(request):
    """An engine for each way to step. XLA takes the same steps as native code."""
    return request.param
