"""A test that takes `device` runs on the emulator, and on a GPU where there is one.

Nothing in this folder may rely on the conftest files above it: `make gpu-check` leaves them out.
"""

import pytest
import torch

from kvplane.kernels.cuda.device import Gpu
from support.cuda.emulator import SHUFFLED, Emulator
from support.cuda.mixtures import BUILT_TOGETHER
from support.cuda.quantised import TILINGS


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


@pytest.fixture
def _formats_built_together(monkeypatch):
    """Emulators load all of a dtype's formats from one build, and its experts from another."""
    load_alone = Emulator.load

    def load(self, module):
        if module in TILINGS:
            self.load_together(tuple(each for each in TILINGS if each.dtype == module.dtype))
        for modules in BUILT_TOGETHER:
            if module in modules:
                self.load_together(modules)
        load_alone(self, module)

    monkeypatch.setattr(Emulator, "load", load)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
