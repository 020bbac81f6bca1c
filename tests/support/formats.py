"""Each kind of format that a file or `--quantization` can give."""

import torch

from kvplane.kernels import formats
from kvplane.kernels.formats import Code, Format, Offset
from kvplane.kernels.random_weights import random_matrix

FORMATS = {
    "Q8_0": formats.Q8_0,
    "Q4_0": formats.Q4_0,
    "Q4_K": formats.Q4_K,
    "Q5_K": formats.Q5_K,
    "Q6_K": formats.Q6_K,
    "Q4_K cut inside a group": formats.Q4_K.from_column(96),
    "MXFP4": formats.MXFP4,
    "NVFP4": formats.NVFP4,
    "FP8 by row": Format(Code.FP8),
    "FP8 by block": Format(Code.FP8, 128),
    "W8A8": Format(Code.INT8),
    "W4A16": Format(Code.INT4, 128, "bfloat16"),
    "W4A16 in groups of 16": Format(Code.INT4, 16),
    "AWQ": Format(Code.INT4, 128, "float16", offset=Offset.ZERO_POINT),
    "GPTQ by row": Format(Code.INT4, 0, "float16", offset=Offset.ZERO_POINT),
    "GPTQ in 8 bits": Format(Code.INT8, 64, "float16", offset=Offset.ZERO_POINT),
}


def random_weight(format, outputs, inputs, dtype=torch.float32, seed=0):
    return random_matrix((outputs, inputs), format, dtype, torch.Generator().manual_seed(seed))
