"""What NVRTC makes of the kernels, and how it reaches a GPU. None of this needs one."""

import contextlib
import ctypes
import functools
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from kvplane.kernels.cuda import compiler
from kvplane.kernels.cuda.attention import ATTENTION_VARIANTS, AttentionVariant
from kvplane.kernels.cuda.device import Gpu, start
from kvplane.kernels.cuda.elementwise import Elementwise
from kvplane.kernels.cuda.experts import Router
from kvplane.kernels.cuda.launch import KERNELS, Launch, Variant
from kvplane.kernels.cuda.recurrence import RecurrentVariant
from kvplane.kernels.cuda.stacks import ExpertTiling
from kvplane.kernels.cuda.tiling import Tiling
from kvplane.kernels.interface import KernelError
from support import needs
from support.cuda.steps import GRANITE_4, QWEN_3_5
from support.formats import FORMATS

pytestmark = needs.CUDA_EXTRA

MAIN = Variant(torch.bfloat16)
ATTENTION = AttentionVariant(torch.bfloat16, 128)
SAMPLING = "draw", "penalise"
SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227}
"""The most that a block may ask for, by architecture."""

FEWER_BUILDS = {
    "float16-256-fp8": [80],
    "float16-64-fp8": [89],
    "bfloat16-128-fp8": [90],
    "bfloat16-256-fp8": [100],
    "bfloat16-128-extras": [100],
    "bfloat16-256-extras": [80],
    "bfloat16-512-extras": SHARED_KB,
    "float16-512-fp8-extras": [89],
}
"""To save time, other variants with an FP8 cache, extras or heads of 512 are left out."""


def builds(module, architectures=SHARED_KB):
    return [
        pytest.param(
            module,
            architecture,
            id=f"{module}-sm_{architecture}",
            marks=() if module in (MAIN, ATTENTION) and architecture == 90 else pytest.mark.system,
        )
        for architecture in architectures
    ]


class WithoutSampling(Variant):
    """sampling.cu takes most of a build's time, and is the same in every variant."""

    files = tuple(name for name in Variant.files if name != "sampling.cu")

    @property
    def kernels(self):
        return {name: struct for name, struct in KERNELS.items() if name not in SAMPLING}


BUILDS = builds(MAIN) + builds(WithoutSampling(torch.float16))
for each in ATTENTION_VARIANTS:
    common = not each.fp8_kv and not each.extras and each.head_size < 512
    BUILDS += builds(each, SHARED_KB if common else FEWER_BUILDS.get(str(each), []))

BUILDS += builds(RecurrentVariant.of(torch.bfloat16, QWEN_3_5))
BUILDS += builds(RecurrentVariant.of(torch.bfloat16, GRANITE_4), [80, 90])
BUILDS += builds(RecurrentVariant.of(torch.float16, replace(GRANITE_4, key_size=256, taps=9)), [89])

for dtype, architecture in (torch.bfloat16, 90), (torch.float16, 80):
    BUILDS += builds(Router(dtype), [architecture]) + builds(Elementwise(dtype), [architecture])
BUILDS += builds(ExpertTiling(torch.bfloat16, None), [90])
BUILDS += builds(ExpertTiling(torch.bfloat16, FORMATS["MXFP4"]), [100])
BUILDS += builds(ExpertTiling(torch.bfloat16, FORMATS["FP8 by block"]), [89])
BUILDS += builds(ExpertTiling(torch.float16, FORMATS["AWQ"]), [80])

FORMAT_BUILDS = (
    ("Q4_K", torch.bfloat16, 80),
    ("NVFP4", torch.float16, 89),
    ("FP8 by row", torch.bfloat16, 90),
    ("Q6_K", torch.float16, 100),
)
"""Likewise, one format for each. `make gpu-check` compiles them all."""

BUILDS += [
    pytest.param(Tiling(dtype, FORMATS[name]), a, id=f"{name}-sm_{a}", marks=pytest.mark.system)
    for name, dtype, a in FORMAT_BUILDS
]


@functools.cache
def build(variant, architecture):
    """The PTX and the assembler's report, by kernel."""
    code, ptx, log = compiler.compile_source(
        compiler.source(variant), architecture, ["--ptxas-options=-v"]
    )
    assert code.startswith(b"\x7fELF")
    assert "warning" not in log
    entries = dict(re.findall(r"(?s)\.entry (\w+)(.*?)(?=\.entry|\Z)", ptx))
    reports = dict(re.findall(r"(?s)entry function '(\w+)'(.*?)(?=entry function|\Z)", log))
    assert entries.keys() == reports.keys() == variant.kernels.keys()
    return entries, reports


@pytest.mark.parametrize(("variant", "architecture"), BUILDS)
def test_every_kernel_compiles_without_spills_and_fits(variant, architecture):
    for kernel, report in build(variant, architecture)[1].items():
        assert " 0 bytes stack frame, 0 bytes spill stores" in report, f"{kernel}: {report}"
        assert "smem" not in report, "static shared memory is not in the launch's count"
        assert variant.shared_bytes(kernel) <= SHARED_KB[architecture] * 1024


@pytest.mark.parametrize(
    ("module", "kernel"), [(m, k) for m in (MAIN, ATTENTION) for k in m.kernels], ids=str
)
def test_the_description_fits_the_compiled_parameters(module, kernel):
    ptx = build(module, 90)[0][kernel]
    dtype = module.kernels[kernel].dtype
    assert re.findall(r"\.param \.align 8 \.b8 \w+\[(\d+)\]", ptx) == [str(dtype.itemsize)]
    assert re.findall(r"\.maxntid (\d+)", ptx) == [str(module.threads(kernel))]
    types = {"uint64": "u64", "int32": "u32", "float32": "f32"}
    fields = {offset: types[kind.name] for kind, offset in dtype.fields.values()}
    loads = re.findall(rf"ld\.param\.(v2\.)?(\w+)\s[^\[]+\[{kernel}_param_0\+?(\d*)\]", ptx)
    assert len(loads) >= 3
    for pair, kind, offset in loads:
        # A pair of words may be a float and an int.
        read = fields[int(offset or 0)]
        assert kind[1:] == read[1:] if pair else kind.replace("s", "u") == read


def test_keys_and_values_move_in_asynchronous_128_bit_copies_to_the_tensor_cores():
    entries = build(MAIN, 90)[0] | build(ATTENTION, 90)[0]
    for kernel in "decode_attention", "prefill_attention":
        assert set(re.findall(r"cp\.async\.cg.*, (\d+);", entries[kernel])) == {"16"}
        assert "mma.sync.aligned.m16n8k16" in entries[kernel]
    for kernel in "activate", "add_and_normalise", "rotate_and_cache", "copy_blocks":
        assert set(re.findall(r"st\.global\.(\w+)", entries[kernel])) == {"v4"}


def gating(**changed):
    x = torch.zeros(2, 16, dtype=MAIN.dtype)
    return Launch.of(MAIN, "activate", **{"gate_up": x, "out": x, "width": 8, "gelu": 0} | changed)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"height": 1}, "height"),
        ({"width": 8.0}, "for an int"),
        ({"out": torch.zeros(8)}, "float32 for Global<Half>"),
        ({"out": torch.zeros(16, dtype=MAIN.dtype)[1:]}, "misaligned"),
        ({"out": torch.zeros(16, dtype=MAIN.dtype)[::2]}, "gaps"),
    ],
)
def test_a_wrong_argument_is_refused(changed, message):
    with pytest.raises(AssertionError, match=message):
        gating(**changed)


def test_the_cache_is_used_and_a_damaged_or_unwritable_one_is_not(monkeypatch, tmp_path):
    compiled = []

    def compile_source(*arguments):
        compiled.append(arguments)
        return b"code", "", ""

    monkeypatch.setattr(compiler, "compile_source", compile_source)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [compiler.cubin(MAIN, 90), compiler.cubin(MAIN, 90), len(compiled)] == [
        b"code",
        b"code",
        1,
    ]
    [kept] = tmp_path.glob("kvplane/*")
    kept.write_bytes(kept.read_bytes()[1:])
    assert (compiler.cubin(MAIN, 90), len(compiled)) == (b"code", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))
    assert (compiler.cubin(MAIN, 90), len(compiled)) == (b"code", 3)


def test_an_architecture_that_nvrtc_does_not_know_is_named():
    with pytest.raises(KernelError, match=r"cannot compile for sm_999.*newer NVRTC"):
        compiler.compile_source("", 999)


def test_without_cupy_the_cure_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(KernelError, match=r"CuPy does not load.*pip install"):
        Gpu(torch.device("cuda"))


@pytest.fixture
def driverless(monkeypatch):
    """The real CuPy and torch, but for the calls that need a driver."""
    import cupy

    loaded, functions, streams = [], {}, []

    def module(*, path):
        loaded.append(Path(path).read_bytes())
        make = functools.partial(create_autospec, cupy.RawKernel, instance=True, spec_set=True)
        return SimpleNamespace(get_function=lambda name: functions.setdefault(name, make()))

    def from_external(stream, real=cupy.cuda.Stream.from_external):
        streams.append(real(stream).ptr)
        return contextlib.nullcontext()

    attributes = {"MultiProcessorCount": 132, "MaxSharedMemoryPerMultiprocessor": 233472}
    h100 = SimpleNamespace(use=lambda: None, compute_capability="90", attributes=attributes)
    monkeypatch.setattr(cupy, "RawModule", module)
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: h100)
    monkeypatch.setattr(cupy.cuda, "Stream", SimpleNamespace(from_external=from_external))
    for name in "set_device", "Stream", "get_device_name":
        monkeypatch.setattr(torch.cuda, name, lambda _: "H100")
    gpu = Gpu(torch.device("cuda:0"))
    return SimpleNamespace(gpu=gpu, h100=h100, loaded=loaded, functions=functions, streams=streams)


def test_cupy_gets_the_description_on_torchs_current_stream(driverless, monkeypatch):
    gpu, launch = driverless.gpu, gating()
    gpu.load(MAIN)
    assert driverless.loaded == [compiler.cubin(MAIN, 90)]
    assert driverless.functions["draw"].max_dynamic_shared_size_bytes == 33 * 1024
    for handle, grid in (11, (2, 1)), (12, (0, 1)):
        stream = SimpleNamespace(__cuda_stream__=lambda handle=handle: (0, handle))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _, stream=stream: stream)
        with gpu.stream():
            start(gpu, launch, grid)
    assert driverless.streams == [11, 12]
    [(arguments, options)] = driverless.functions["activate"].call_args_list
    assert (arguments, options) == (((2, 1), (128,), (launch.parameters,)), {"shared_mem": 0})
    assert launch.parameters.size == 1, "CuPy passes only such an array by value"


def test_cupy_takes_the_parameters_without_running_any_python():
    from cupy.cuda.function import CNumpyArray  # what a launch wraps such an argument in

    launch = gating(width=24)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        argument = CNumpyArray(launch.parameters)
    finally:
        sys.setprofile(None)
    assert called == []
    struct = KERNELS["activate"].dtype
    assert np.frombuffer(ctypes.string_at(argument.ptr, struct.itemsize), struct)["width"] == 24


def test_pinned_memory_from_cupy_becomes_a_tensor(driverless, monkeypatch):
    memory = (ctypes.c_uint16 * 12)()
    block = SimpleNamespace(ptr=ctypes.addressof(memory), size=24)
    monkeypatch.setattr("cupy.cuda.PinnedMemory", {24: block}.get)
    driverless.gpu.pinned((3, 4), torch.bfloat16)[2, 3] = 1
    assert list(memory) == [0] * 11 + [0x3F80]


def test_a_gpu_that_is_too_old_is_named(driverless):
    driverless.h100.compute_capability = "75"
    with pytest.raises(KernelError, match=r"sm_80 or later.*sm_75"):
        Gpu(torch.device("cuda:0"))
