"""The tensor-core instructions against NVIDIA's CuTe headers.

A wrong fragment layout that the kernels and the emulator shared would pass every other test.
"""

import functools
import json
import struct
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvplane.kernels.cuda import compiler
from kvplane.kernels.cuda.launch import DTYPES, INTS, Struct, Variant
from support import needs
from support.cuda import emulator

MMA = {
    torch.bfloat16: "SM80_16x8x16_F32BF16BF16F32_TN",
    torch.float16: "SM80_16x8x16_F32F16F16F32_TN",
}

PRINT_LAYOUTS = """
#include <cstdio>
#include <cute/tensor.hpp>
using namespace cute;
template <class Layout> void show(Layout layout) {
    for (int i = 0; i < size(layout); i++) printf("%s%d", i ? "," : "[", int(layout(i)));
    puts("]");
}
template <class Traits> void show_product() {
    show(typename Traits::ALayout()), show(typename Traits::BLayout());
    show(typename Traits::CLayout());
}
int main() {
    show(Copy_Traits<SM75_U32x4_LDSM_N>::DstLayout());
    show(Copy_Traits<SM75_U16x8_LDSM_T>::DstLayout());
    show_product<MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>>();
    show_product<MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>>();
}
"""

PROBE = Struct("Probe", {INTS: "a b out"})
EMULATED_PROBES = """
KERNEL(32, 1) product(const Probe p) {
    const Halves a = p.a.load<Halves>(lane_id() * 4);
    float c[4] = {};
    multiply_add(c, a.words, p.b.load(lane_id() * 2), p.b.load(lane_id() * 2 + 1));
    for (int i = 0; i < 4; i++) p.out.store(lane_id() * 4 + i, int(c[i]));
}
KERNEL(32, 1) loads(const Probe p) {
    const unsigned row = shared_start() + lane_id() * 16;
    shared<Halves>(row) = p.a.load<Halves>(lane_id() * 4);
    Halves plain, transposed;
    load_matrices(plain.words, row);
    load_matrices_transposed(transposed.words, row);
    p.b.store(lane_id() * 4, plain);
    p.out.store(lane_id() * 4, transposed);
}
"""

TWINS = {
    "product": (
        "multiply_add(c, r, w[4], w[5]);",
        "cute::MMA::fma(c[0], c[1], c[2], c[3], r[0], r[1], r[2], r[3], w[4], w[5], "
        "c[0], c[1], c[2], c[3]);",
    ),
    "plain": (
        "load_matrices(r, address);",
        "cute::SM75_U32x4_LDSM_N::copy(row, r[0], r[1], r[2], r[3]);",
    ),
    "transposed": (
        "load_matrices_transposed(r, address);",
        "cute::SM75_U16x8_LDSM_T::copy(row, r[0], r[1], r[2], r[3]);",
    ),
    "copy": (
        "start_copy(address, far); close_copy_group(); await_copies<1>();",
        "cute::SM80_CP_ASYNC_CACHEGLOBAL<cute::uint128_t>::copy(*far, row); "
        "cute::cp_async_fence(); cute::cp_async_wait<1>();",
    ),
    "pack": ("r[0] = pack(c[0], c[1]);", "r[0] = word_of(PAIR_OF(c[0], c[1]));"),
    "widen": ("c[0] = widen_float16(r[0]);", "c[0] = __half2float(__ushort_as_half(r[0]));"),
    "logic": ("r[0] = masked_xor(r[1], r[2], r[3]);", "r[0] = (r[1] & r[2]) ^ r[3];"),
    "pairs": (
        "r[0] = fma_pairs(r[1], r[2], r[3]);",
        "r[0] = word_of(__hfma2(pair_in(r[1]), pair_in(r[2]), pair_in(r[3])));",
    ),
}
"""One of our instructions, and the same by NVIDIA's headers."""

TWIN = """
KERNEL(32, 1) %s(unsigned *w, float *f, const cute::uint128_t *far) {
    cute::uint128_t &row = reinterpret_cast<cute::uint128_t *>(shared_memory)[threadIdx.x];
    const unsigned address = __cvta_generic_to_shared(&row);
    w += threadIdx.x * 8, f += threadIdx.x * 4;
    unsigned r[4] = {w[0], w[1], w[2], w[3]};
    float c[4] = {f[0], f[1], f[2], f[3]};
    %s
    for (int i = 0; i < 4; i++) w[i] = r[i], f[i] = c[i];
}
"""

TWIN_HEADERS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
template <class T> INLINE unsigned word_of(T pair) { return reinterpret_cast<unsigned &>(pair); }
#if BFLOAT16
#define PAIR_OF __floats2bfloat162_rn
#else
#define PAIR_OF __floats2half2_rn
#endif
INLINE auto pair_in(unsigned word) { return reinterpret_cast<decltype(PAIR_OF(0, 0)) &>(word); }
"""


@functools.cache
def includes():
    from cuda.pathfinder import find_nvidia_header_directory

    cutlass = find_spec("cutlass_library") or needs.missing("nvidia-cutlass, for its headers")
    runtime = Path(find_nvidia_header_directory("cudart"))
    folders = Path(cutlass.origin).parent / "source/include", runtime, runtime / "cccl"
    return [f"-I{folder}" for folder in folders]


@functools.cache
def layouts():
    """CuTe's tables, each as [lane, value]."""
    printer = emulator.built(PRINT_LAYOUTS, ["-std=c++17", "-w", *includes()])
    lines = subprocess.run([printer], capture_output=True, text=True, check=True).stdout.split()
    return [np.array(json.loads(line)).reshape(-1, 32).T for line in lines]


def probe(kernel, dtype, a, b, out):
    text = compiler.source(Variant(dtype), emulator.HERE / "instructions.h")
    text = text[: text.index("struct Embedding")] + PROBE.declaration() + EMULATED_PROBES
    library = emulator.library_of(
        text + emulator.entry("product", PROBE) + emulator.entry("loads", PROBE)
    )
    parameters = np.array([(a.data_ptr(), b.data_ptr(), out.data_ptr())], PROBE.dtype)
    launch = SimpleNamespace(
        kernel=kernel, parameters=parameters, tensors=(a, b, out), threads=32, shared_bytes=512
    )
    emulator.execute(library, launch, (1, 1))


@pytest.mark.system
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_emulated_product_has_cutes_fragments(dtype):
    of_a, of_b, of_c = layouts()[2:5] if dtype == torch.bfloat16 else layouts()[5:]
    a, b = (np.random.default_rng(rows).integers(-9, 10, (rows, 16)) for rows in (16, 8))
    fragments = [matrix.ravel("F")[table] for matrix, table in ((a, of_a), (b, of_b))]
    out = torch.zeros(32, 4, dtype=torch.int32)
    probe("product", dtype, *(torch.tensor(f).to(dtype).contiguous() for f in fragments), out)
    assert out.tolist() == (a @ b.T).ravel("F")[of_c].tolist()


@pytest.mark.system
def test_the_emulated_matrix_loads_have_cutes_fragments():
    loaded = torch.zeros(2, 32, 8, dtype=torch.int16)
    probe("loads", torch.bfloat16, torch.arange(256, dtype=torch.int16), *loaded)
    assert loaded.tolist() == [(bits[:, ::16] // 16).tolist() for bits in layouts()[:2]]


def machine_code(cubin):
    """The .text sections of an ELF file, by kernel."""
    (table,), (size, count, of_names) = (
        struct.unpack_from("Q", cubin, 40),
        struct.unpack_from("3H", cubin, 58),
    )
    sections = [struct.unpack_from("I20xQQ", cubin, table + i * size) for i in range(count)]
    names = cubin[sections[of_names][1] :]
    named = {
        names[name:].split(b"\0", 1)[0].decode(): cubin[at : at + n] for name, at, n in sections
    }
    return {name[6:]: code for name, code in named.items() if name.startswith(".text.")}


@pytest.mark.system
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_our_ptx_assembles_to_the_same_code_as_nvidias(dtype):
    text = f"#define BFLOAT16 {int(dtype == torch.bfloat16)}\n#define MMA {MMA[dtype]}\n"
    text += (compiler.SOURCE_FOLDER / "ptx.cuh").read_text() + TWIN_HEADERS
    for name, (ours, theirs) in TWINS.items():
        text += TWIN % (f"our_{name}", ours) + TWIN % (f"their_{name}", theirs)
    text += TWIN % ("swapped", "multiply_add(c, r, w[5], w[4]);")
    code = machine_code(compiler.compile_source(text, 90, includes())[0])
    assert [name for name in TWINS if code[f"our_{name}"] != code[f"their_{name}"]] == []
    assert code["our_plain"] != code["their_transposed"]
    assert code["swapped"] != code["their_product"]
