import os

import torch

# Triton reads this when it is imported, which torchvision does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
from interpreter import guard_memory
from support import CPU, GPU, STREET

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch):
    """The GPU if there is one, else the GPU plan in Triton's interpreter with every access checked."""
    pytest.importorskip("triton")
    if GPU.device.type == "cpu":
        guard_memory(monkeypatch)
    return GPU


@pytest.fixture(params=["cpu", "gpu"])
def target(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else CPU


@pytest.fixture(scope="session")
def street():
    from fastseg.models.loading import load_model

    return load_model(str(STREET / "pan"))[0].eval()
