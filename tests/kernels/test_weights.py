import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvplane.kernels import formats, weights
from kvplane.kernels.formats import Code, Format, Offset
from kvplane.kernels.weights import Quantised, as_tensor, format_of, joined
from support.formats import FORMATS, random_weight

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def filled(value, columns, dtype):
    return torch.full((1, columns), value).to(dtype)


def test_a_code_is_worth_what_the_formula_says():
    def worth(format, code, **planes):
        weight = Quantised.of(format, filled(code, 32, torch.uint8), torch.float32, **planes)
        return weight.dequantised().unique().item()

    half = filled(0.5, 1, torch.float16)
    two = filled(2, 1, torch.float32)
    assert worth(formats.Q4_0, 3, scales=half) == -2.5
    assert worth(formats.Q8_0, 255, scales=half) == 63.5
    assert worth(formats.Q6_K, 50, scales=half, subscales=filled(-3, 2, torch.int8)) == -27
    small = {"subscales": filled(3, 1, torch.int8), "subminimums": filled(5, 1, torch.int8)}
    assert worth(formats.Q5_K, 20, scales=half, minimums=4 * half, **small) == 20
    asymmetric = Format(Code.INT4, offset=Offset.ZERO_POINT)
    assert worth(asymmetric, 1, scales=two, zero_points=filled(6, 1, torch.uint8)) == -10
    assert worth(Format(Code.FP8), 0xFE, scales=two) == -896
    assert worth(formats.NVFP4, 13, scales=two, subscales=filled(4, 2, torch.float8_e4m3fn)) == -24


@each_format
def test_a_weight_slices_joins_and_sizes_itself(format):
    weight = random_weight(format, 6, 544)
    whole = weight.dequantised()
    assert 0.8 < whole.square().sum(1).mean() < 1.2
    assert weight.nbytes == sum(plane.nbytes for plane in weight.planes.values())
    for taken in (range(544), range(256, 512), range(96, 544), range(160)):
        assert weight.columns(taken).dequantised().equal(whole[:, taken])
    swapped = joined([weight[4:], weight[torch.arange(4)]])
    assert format_of(swapped) == format
    assert swapped.dequantised().equal(whole.roll(2, dims=0))


class DividingAsAGpu(TorchFunctionMode):
    """A divisor of no dimensions takes the dividend's dtype. On a CPU it keeps its own."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "div" and isinstance(args[1], torch.Tensor):
            args = args[0], args[1].to(torch.result_type(*args))
        return function(*args, **kwargs or {})


@each_format
def test_random_weights_of_a_large_models_width_keep_their_size_on_a_gpu(format):
    with DividingAsAGpu():
        weight = random_weight(format, 2, 28672)
    assert 0.8 < weight.dequantised().square().sum(1).mean() < 1.2


def test_unlike_formats_join_as_a_tensor(monkeypatch):
    monkeypatch.setattr(weights, "WEIGHTS_AT_ONCE", 64)
    parts = [random_weight(format, 3, 32) for format in (formats.Q4_0, formats.Q8_0)]
    assert joined(parts).equal(torch.cat([part.dequantised() for part in parts]))
    assert as_tensor(random_weight(formats.Q4_0, 3, 32, torch.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("format", "file_bytes"),
    [("Q8_0", 272), ("Q4_0", 144), ("Q4_K", 144), ("Q5_K", 176), ("Q6_K", 210), ("MXFP4", 136)],
)
def test_256_weights_take_little_more_than_in_their_file(format, file_bytes):
    assert file_bytes <= FORMATS[format].nbytes(1, 256) <= 1.06 * file_bytes
