"""The formats on the emulator. Each has one dtype there, since a build takes a while."""

import torch

from kvplane.kernels.cuda.tiling import Tiling
from support.formats import FORMATS

IN_FLOAT16 = ("Q5_K", "NVFP4", "FP8 by row", "W8A8", "W4A16 in groups of 16", "AWQ", "GPTQ by row")
CASES = {name: torch.float16 if name in IN_FLOAT16 else torch.bfloat16 for name in FORMATS}
TILINGS = tuple(Tiling(dtype, FORMATS[name]) for name, dtype in CASES.items())
