"""The variants of the C back end that this host can run."""

import functools
import shutil
from contextlib import suppress

import pytest
import torch
from filelock import FileLock, Timeout

from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.cpu.compiler import host_flags

VARIANTS = ["host", "portable", "other lanes", "pairs", "clang"]
# The tiles of AVX-512, on whatever instructions the host has.
WIDE = ["-DLANES=16", "-DREGISTERS=32", "-O1"]


def available(variant: str) -> bool:
    return variant != "clang" or shutil.which("clang") is not None


@functools.cache
def build(variant: str) -> CpuKernels:
    """Thread counts differ, so that portions are uneven and some threads lack a core."""
    if variant == "host":
        return CpuKernels()
    if variant == "portable":
        return CpuKernels(["-DPORTABLE"], threads=1)
    if variant == "pairs":  # by several instructions, unless the host has the one
        return CpuKernels([*host_flags(), "-DPAIRS", "-DFIXED_POINT", *WIDE], threads=2)
    if variant == "other lanes":
        if "AVX-512" in build("host").description:
            return CpuKernels(["-march=haswell"], threads=5)
        return CpuKernels([*host_flags(), *WIDE], threads=5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "clang")
        return CpuKernels(threads=3)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """On a busy machine, torch's threads wait for each other far longer than they compute."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def locks(request):
    """Test processes that start together share out the compiling."""
    locks = {name: FileLock(request.config.cache.mkdir("locks") / name) for name in VARIANTS}
    for name in filter(available, VARIANTS):
        with suppress(Timeout), locks[name].acquire(blocking=False):
            build(name)
    return locks


@pytest.fixture(params=VARIANTS)
def kernels(request, locks) -> CpuKernels:
    if not available(request.param):
        pytest.skip("clang is not installed")
    with locks[request.param]:
        return build(request.param)
