import gc
import os

import torch

# Triton reads this when it is imported, which torchvision does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
from interpreter import guard_memory
from simulator import simulate_hopper
from support import CPU, GPU, SIMULATED, STREET

from fastseg.extension import native
from fastseg.target import Target

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each trace ends in a collection, which would walk over all that torch has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def gpu(monkeypatch):
    """The GPU if there is one, else the GPU plan in Triton's interpreter with every access checked."""
    pytest.importorskip("triton")
    if GPU.device.type == "cpu":
        guard_memory(monkeypatch)
    return GPU


@pytest.fixture
def hopper(gpu, monkeypatch):
    """A Hopper card if there is one, else its plan with the CUDA kernel's source on a simulator."""
    if gpu.device.type == "cpu":
        simulate_hopper(monkeypatch)
        return SIMULATED
    if not Target.of("cuda").hopper:
        pytest.skip("needs a Hopper card, or no card")
    return Target.of("cuda")


@pytest.fixture(params=["cpu", "gpu"])
def target(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else CPU


@pytest.fixture(params=[128, 256, 512])
def vectors(request):
    """The C++ kernels as they run on a CPU whose vectors have at most this many bits."""
    native.limit_vectors(request.param)
    yield
    native.limit_vectors(512)


@pytest.fixture(scope="session")
def street():
    from fastseg.models.loading import load_model

    return load_model(str(STREET / "pan"))[0].eval()
