"""Products and embeddings with quantised weights, against those weights in float32."""

from dataclasses import replace

import pytest
import torch

from kvplane.kernels.cuda import products, tiling
from kvplane.kernels.cuda.launch import Launch
from kvplane.kernels.cuda.products import Products
from kvplane.kernels.cuda.tiling import tiled
from kvplane.kernels.formats import Code
from kvplane.kernels.operations import Buffer, Project
from kvplane.kernels.weights import Quantised, as_tensor
from support.cuda.emulator import ORDERS, Emulator
from support.cuda.quantised import CASES
from support.cuda.steps import row_error
from support.formats import FORMATS, random_weight

TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1e-3}
"""Of a row's norm: the type's epsilon. Scales, weights and results are each rounded."""

FP8_TOLERANCE = 0.05
"""The same, with activations that are rounded to FP8."""

UNTOUCHED = 7

pytestmark = pytest.mark.usefixtures("_formats_built_together")


class Case:
    """A product with a bias, into a buffer that has `margin` more columns on each side."""

    def __init__(self, device, weight, rows, margin=0, fp8=False, size=1.0):
        generator = torch.Generator().manual_seed(1)
        self.weight = weight
        self.x = (size * torch.randn(rows, weight.inputs, generator=generator)).to(weight.dtype)
        self.bias = (self.x.float() @ weight.dequantised().T)[0].flip(0).to(weight.dtype)
        self._device = device
        self._margin = margin
        self._fp8 = fp8
        self.matrix = tiled(weight, self.bias, False, device.where)
        device.load(self.matrix.tiling)

    def actual(self, rows):
        """Rows beyond the step's hold NaN, and nothing outside the result may change."""
        x = self.x.to(self._device.where, copy=True)
        x[rows:] = torch.nan
        out = x.new_full((len(x), len(self.weight) + 2 * self._margin), UNTOUCHED)
        operations = [Project(Buffer(x.shape[1]), self.matrix, Buffer(out.shape[1]))]
        product = Products(self._device, operations, self._fp8).of(
            self.matrix, x, out, self._margin
        )
        with self._device.stream():
            product(rows)
        own = out[:rows, self._margin : self._margin + len(self.weight)]
        result = own.clone()
        own.fill_(UNTOUCHED)
        assert (out == UNTOUCHED).all()
        return result.cpu()

    def error(self, rows, x=None):
        x = self.x.float() if x is None else x
        return row_error(self.actual(rows), x[:rows] @ self.weight.dequantised().T + self.bias)


def weight_of(name, outputs, inputs):
    return random_weight(FORMATS[name], outputs, inputs, CASES[name])


def check_each_route(device, name, dtype):
    """No size is a multiple of a tile, a band, a quad or a group."""
    case = Case(device, random_weight(FORMATS[name], 70, 1064, dtype), rows=257, margin=3)
    for rows in 3, 17, 65, 257:
        assert case.error(rows) < TOLERANCE[dtype], rows


@pytest.mark.parametrize("name", FORMATS)
def test_each_route_multiplies_by_the_format(name):
    device = Emulator()
    check_each_route(device, name, CASES[name])
    assert device.launches.keys() == tiling.TILE_KERNELS.keys() - {"embed_quantised"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_each_route_on_a_gpu(gpu, name, dtype):
    check_each_route(gpu, name, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["W4A16", "Q6_K", "FP8 by row"])
def test_a_matrix_of_llama_3_8b_always_gives_the_same_bits(gpu, name):
    case = Case(gpu, weight_of(name, 6144, 4096), rows=300)
    for rows in 1, 32, 256, 300:
        assert case.error(rows) < TOLERANCE[CASES[name]]
        assert torch.equal(case.actual(rows), case.actual(rows))


@pytest.mark.parametrize("name", ["Q4_0", "Q5_K", "Q6_K", "Q8_0", "W8A8", "MXFP4", "FP8 by row"])
def test_every_code_has_its_exact_value(device, name):
    format = FORMATS[name]
    codes = (torch.arange(256) % 2**format.code.bits).to(torch.uint8).repeat(2, 1)
    if format.code is Code.FP8:
        codes = codes.where(codes & 127 != 127, 0)  # or it would be NaN
    planes = {
        plane: torch.ones_like(items)
        for plane, items in weight_of(name, 2, 256).planes.items()
        if plane not in ("codes", "high_bits")
    }
    weight = Quantised.of(format, codes, CASES[name], **planes)
    case = Case(device, weight, rows=256)
    case.x = torch.eye(256, dtype=weight.dtype)
    case.matrix = replace(case.matrix, bias=None)
    assert torch.equal(case.actual(256), as_tensor(weight).T)


@pytest.mark.parametrize("name", ["NVFP4", "Q5_K", "W4A16 in groups of 16"])
def test_weights_that_are_too_small_for_float16_keep_their_precision(device, name):
    weight = weight_of(name, 32, 256)
    tiny = {p: weight.planes[p] * 2**-10 for p in weight.planes.keys() & {"scales", "minimums"}}
    case = Case(device, replace(weight, planes=weight.planes | tiny), rows=2, size=4096)
    assert weight.dtype == torch.float16
    assert case.weight.dequantised().abs().median() < torch.finfo(torch.float16).smallest_normal
    assert case.error(2) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("name", ["MXFP4", "Q5_K"])
def test_rows_whose_scales_are_zero_or_subnormal_give_the_bias(device, name):
    weight = weight_of(name, 4, 256)
    for plane in weight.planes.keys() & {"scales", "minimums"}:
        weight.planes[plane][:2] = torch.tensor([[0], [2.0**-127]])
    case = Case(device, weight, rows=1)
    assert torch.equal(case.actual(1)[0, :2], case.bias[:2])


@pytest.mark.parametrize("multiprocessors", [1, 132], ids=["whole", "split"])
def test_thread_order_does_not_change_a_bit(multiprocessors):
    weight = weight_of("Q6_K", 300, 1280)
    devices = [Emulator(order, multiprocessors) for order in ORDERS]
    cases = [Case(device, weight, rows=5) for device in devices]
    assert cases[0].error(5) < TOLERANCE[weight.dtype]
    assert all(torch.equal(case.actual(5), cases[0].actual(5)) for case in cases[1:])
    assert ("sum_splits" in devices[0].launches) == (multiprocessors > 1)


@pytest.mark.system
def test_a_missing_barrier_is_caught():
    def edit(text):
        return text.replace("__syncthreads();  // stage i is whole", "//")

    weight = random_weight(replace(FORMATS["Q4_0"], group=64), 128, 512, torch.float16)
    assert not Case(Emulator(edit=edit), weight, rows=16).error(16) < 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_embeds_its_own_tokens_and_zeros_for_others(device, name):
    weight = weight_of(name, 37, 264)
    table = tiled(weight, None, False, device.where)
    device.load(table.tiling)
    out = torch.full((6, 264), torch.nan, device=device.where)
    launch = Launch.of(
        table.tiling,
        "embed_quantised",
        **table.arguments,
        out=out,
        token_ids=torch.tensor([10, 46, 23, -2, 9, 47], dtype=torch.int32, device=device.where),
        drawn=torch.tensor([0, 13], dtype=torch.int32, device=device.where),
        rows=37,
        width=264,
        first_id=10,
        scale=1.5,
    )
    with device.stream():
        device.launch(launch, (6, 1))
    assert row_error(out[:4], 1.5 * weight.dequantised()[[0, 36, 13, 3]]) < TOLERANCE[weight.dtype]
    assert not out[4:].any()


def test_codes_that_are_not_shuffled_exceed_the_tolerance(monkeypatch):
    monkeypatch.setattr(tiling, "_in_pairs", lambda plane, bits: plane)
    assert Case(Emulator(), weight_of("Q4_0", 32, 128), rows=1).error(1) > 0.3


def test_a_large_matrix_is_packed_and_dequantised_some_rows_at_a_time(device, monkeypatch):
    monkeypatch.setattr("kvplane.kernels.weights.WEIGHTS_AT_ONCE", 64 * 256)
    monkeypatch.setattr("kvplane.kernels.weights.WEIGHTS_AT_ONCE_ON_A_GPU", 64 * 256)
    monkeypatch.setattr(products, "SLAB_WEIGHTS", 64 * 256)
    case = Case(device, weight_of("AWQ", 150, 256), rows=257, margin=8)
    assert case.error(257) < TOLERANCE[case.weight.dtype]


@pytest.mark.parametrize("name", FORMATS)
def test_weights_take_little_more_memory_than_in_a_file(name):
    weight = weight_of(name, 32, 4096)
    matrix = tiled(weight, None, False, torch.device("cpu"))
    assert (
        matrix.data.nbytes + matrix.details.nbytes + matrix.row_scales.nbytes
        <= 1.05 * weight.nbytes
    )


def test_a_step_of_one_token_reads_little_but_the_weights():
    device = Emulator(multiprocessors=132)
    case = Case(device, weight_of("W4A16", 128, 4096), rows=1)
    case.actual(1)
    assert device.bytes_read.total() < 1.1 * case.weight.nbytes


def require_fp8_products(device):
    if device.architecture < products.FP8_ARCHITECTURE:
        pytest.skip("needs FP8 tensor cores")
    if device.where.type == "cpu" and torch.__version__ < "2.13":
        pytest.skip("on a CPU, an older torch has no FP8 product with a scale for each row")


def test_torchs_fp8_product_gets_each_token_rounded_by_its_own_scale(device):
    require_fp8_products(device)
    case = Case(device, weight_of("FP8 by row", 48, 1064), rows=20, fp8=True)
    case.x[1] *= 100
    case.x[2] = 0
    scales = (case.x.float().abs().amax(dim=1, keepdim=True) / 448).clamp(min=1e-30)
    rounded = (case.x.float() * (1 / scales)).to(torch.float8_e4m3fn).float() * scales
    # Hopper's FP8 tensor cores keep fewer bits of their sums than float32 has.
    assert case.error(19, rounded) < 4e-3
    assert 0.01 < case.error(19) < FP8_TOLERANCE
    assert case.error(16) < TOLERANCE[case.weight.dtype], "few rows are not rounded"


def test_torchs_fp8_product_gives_float16_for_a_matrix_without_a_bias(device, monkeypatch):
    def scaled_mm(*factors, bias, real=torch._scaled_mm, **rest):
        assert bias.dtype == torch.float16, "torch's CUTLASS kernels choose their type by the bias"
        return real(*factors, bias=bias, **rest)

    require_fp8_products(device)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    case = Case(device, weight_of("FP8 by row", 16, 64), rows=17, fp8=True)
    case.matrix = replace(case.matrix, bias=None)
    case.bias = 0
    assert 0.01 < case.error(17) < FP8_TOLERANCE


@pytest.mark.parametrize(("outputs", "margin"), [(40, 0), (48, 8)])
def test_shapes_that_torchs_fp8_product_does_not_take_stay_in_16_bits(device, outputs, margin):
    case = Case(device, weight_of("FP8 by row", outputs, 64), rows=20, margin=margin, fp8=True)
    assert case.error(20) < TOLERANCE[case.weight.dtype]


def test_only_fp8_by_row_on_ada_or_later_has_fp8_products():
    device = Emulator()
    suited = [n for n, f in FORMATS.items() if products.has_fp8_products(device, CASES[n], [f])]
    assert suited == ["FP8 by row"]
    device.architecture = 86
    assert not products.has_fp8_products(device, torch.bfloat16, FORMATS.values())
