import pytest

from gradparity._launch.devices import resolve_device


@pytest.fixture
def device():
    """The kind of device that the checks run on."""
    return resolve_device("auto")


@pytest.fixture
def gpu(device, request):
    if device != "cuda":
        pytest.skip(f"{request.node.originalname} needs kernels that torch has only for a GPU")
