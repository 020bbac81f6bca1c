"""A test that takes `device` runs on the emulator, and on a GPU where there is one.

Nothing in this folder may rely on the conftest files above it: `make gpu-check` leaves them out.
"""

import pytest
import torch

from kvplane.kernels.cuda.device import Gpu
from support.cuda.emulator import SHUFFLED, Emulator


@pytest.fixture(scope="session")
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Gpu(torch.device("cuda"))


@pytest.fixture
def emulator():
    """Like a GPU, it has done no more work than the host has waited for."""
    device = Emulator(SHUFFLED)
    with device.queue.running_late():
        yield device


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
