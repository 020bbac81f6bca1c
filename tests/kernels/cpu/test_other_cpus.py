"""CPUs that the host is not: the kernels must compile for them, and run on emulated Arm."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from kvplane.kernels.cpu import abi
from kvplane.kernels.cpu.compiler import FLAGS, SOURCE_FOLDER, sources
from support.formats import FORMATS, random_weight

pytestmark = pytest.mark.system  # cross compilers and QEMU

DRIVER = Path(__file__).with_name("driver.c")
QUANTISED_SOURCES = [
    DRIVER.with_name("quantised_driver.c"),
    *(SOURCE_FOLDER / name for name in ("quantised.c", "repack.c", "pool.c", "rows.c")),
]
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]


def tool(name: str) -> str:
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


def build_driver(compiler: str, program: Path, *flags: str, files=None) -> Path:
    inputs = ["-I", SOURCE_FOLDER, *(files or (DRIVER, *sources())), "-lm"]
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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_gcc_before_12_gets_the_intrinsics_of_avx512():
    """Ubuntu 22.04 and RHEL 9 have GCC 11."""
    flags = ("-march=icelake-server", "-U__clang__", "-U__GNUC__", "-D__GNUC__=11", "-dM", "-E")
    macros = subprocess.check_output([tool("cc"), *flags, SOURCE_FOLDER / "bytes.h"], text=True)
    assert '#define BYTE_PRODUCTS "VNNI"' in macros
    assert "#define FIXED_POINT 1" in macros


def quantised_case(weight, x) -> bytes:
    """As quantised_driver.c reads it."""
    format = weight.format
    absent = torch.empty(0, 0, dtype=torch.uint8)
    planes = [weight.planes.get(name, absent).view(torch.uint8).numpy() for name in abi.PLANES]
    shape = [len(x), *weight.shape, *(plane.shape[1] for plane in planes)]
    parts = (np.array(shape, np.int32), *planes, x.numpy())
    return bytes(abi.Format.of(format, weight.inputs)) + b"".join(part.tobytes() for part in parts)


def check_quantised_products(*command: str | Path) -> None:
    x = torch.randint(-127, 128, (7, 288), generator=torch.Generator().manual_seed(0)) / 64
    x[:, ::32] = 127 / 64  # so that rounding changes nothing
    weights = {name: random_weight(format, 32, x.shape[1]) for name, format in FORMATS.items()}
    cases = b"".join(quantised_case(weight, x) for weight in weights.values())
    stdout = subprocess.run(command, input=cases, stdout=subprocess.PIPE, check=True).stdout
    results = np.frombuffer(stdout, np.float32).reshape(len(weights), -1)
    for (name, weight), result in zip(weights.items(), results, strict=True):
        exact = weight.dequantised()
        expected = torch.cat(((x @ exact.T).flatten(), exact.flatten()))
        np.testing.assert_allclose(result, expected, atol=3e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize(("cpu", "has_dot_product"), [("cortex-a72", False), ("neoverse-n1", True)])
def test_emulated_arm_multiplies_by_quantised_weights(tmp_path, cpu, has_dot_product):
    flags = ("-static", f"-mcpu={cpu}")
    program = build_driver(
        "aarch64-linux-gnu-gcc", tmp_path / "run", *flags, files=QUANTISED_SOURCES
    )
    listing = subprocess.check_output([tool("aarch64-linux-gnu-objdump"), "--disassemble", program])
    assert (b"\tsdot\t" in listing) == has_dot_product
    check_quantised_products(tool("qemu-aarch64"), "-cpu", cpu, program)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(
    ("flags", "feature"),
    [("-march=skylake-avx512", "avx512bw"), ("-march=haswell -mavxvnni", "avx_vnni")],
)
def test_other_x86_cpus_multiply_by_quantised_weights(tmp_path, flags, feature):
    program = build_driver("cc", tmp_path / "run", *flags.split(), "-O1", files=QUANTISED_SOURCES)
    if feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"it compiles, but the host has no {feature} to run it")
    check_quantised_products(program)
