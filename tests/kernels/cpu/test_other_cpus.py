"""CPUs that the host is not: the kernels must compile for them, and run on emulated Arm."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvplane.kernels.cpu.compiler import FLAGS, SOURCE_FOLDER, sources

pytestmark = pytest.mark.system  # cross compilers and QEMU

DRIVER = Path(__file__).with_name("driver.c")
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]


def tool(name: str) -> str:
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


def build_driver(compiler: str, program: Path, *flags: str) -> Path:
    inputs = ["-I", SOURCE_FOLDER, DRIVER, *sources(), "-lm"]
    subprocess.run([tool(compiler), *FLAGS, *WARNINGS, *flags, *inputs, "-o", program], check=True)
    return program


def output_of(*command: str | Path) -> np.ndarray:
    """A row for each dtype."""
    stdout = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return np.frombuffer(stdout, np.float32).reshape(4, -1)


@pytest.fixture(scope="module")
def arm_driver(tmp_path_factory) -> Path:
    return build_driver("aarch64-linux-gnu-gcc", tmp_path_factory.mktemp("arm") / "run", "-static")


def test_the_kernels_cross_compile_for_aarch64(arm_driver):
    assert b"NEON" in arm_driver.read_bytes()


def test_emulated_arm_agrees_with_the_portable_build(arm_driver, tmp_path):
    """The portable build has Arm's four lanes, and other tests hold it to the reference."""
    arm = output_of(tool("qemu-aarch64"), arm_driver)
    portable = output_of(build_driver("cc", tmp_path / "run", "-DPORTABLE", "-O1"))
    assert portable.std() > 0.5
    for ours, expected, tolerance in zip(arm, portable, (1e-4, 2e-2, 3e-3, 2e-2), strict=True):
        np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0, equal_nan=False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_the_kernels_compile_for_avx512_with_bfloat16_dot_products(tmp_path):
    program = build_driver("cc", tmp_path / "run", "-march=cooperlake", "-DPAIRS")
    assert b"AVX-512" in program.read_bytes()
    assert b"vdpbf16ps" in subprocess.check_output([tool("objdump"), "--disassemble", program])
