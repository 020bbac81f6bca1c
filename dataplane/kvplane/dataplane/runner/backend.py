"""Settles the device, the dtype and the kernel back end from the user's settings."""

import logging
from functools import partial

import torch

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.layers import heads_of
from kvplane.dataplane.models.weights.checkpoint import DTYPES
from kvplane.dataplane.runner.options import DTYPE_ALIASES
from kvplane.dataplane.runner.self_check import check_cpu, check_cuda_in_child
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.device import Gpu
from kvplane.kernels.interface import KernelError, Kernels
from kvplane.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

BACK_ENDS = ("auto", "reference", "cpu", "cuda")


def choose_dtype(name: str, config: ModelConfig) -> torch.dtype:
    if name == "auto":
        return DTYPES.get(config.dtype, torch.float32)
    if (dtype := DTYPES.get(DTYPE_ALIASES.get(name, name))) is None:
        raise SettingsError(f"--dtype {name} is not known. Choose auto, {', '.join(DTYPES)}.")
    return dtype


def choose_device(name: str, kernels: str) -> torch.device:
    if name == "auto" and kernels == "cuda" and not torch.cuda.is_available():
        raise SettingsError(
            f"--kernels cuda needs a GPU, and torch {torch.__version__} sees none. Leave it out, "
            "or check the driver and that torch is a CUDA build."
        )
    if name == "auto":
        return torch.device("cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise SettingsError(f"--device {name} is not known. Choose auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"--device {name} is not there: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Choose --device cpu, or check the driver and "
            "that torch is a CUDA build."
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def choose_kernels(
    name: str,
    device: torch.device,
    config: ModelConfig,
    dtype: torch.dtype,
    block_size: int,
    enforce_eager: bool = False,
) -> Kernels:
    if name not in BACK_ENDS:
        raise SettingsError(f"--kernels {name} is not known. Choose {', '.join(BACK_ENDS)}.")
    if name == "reference":
        return ReferenceKernels(device)
    if name not in ("auto", device.type):
        raise SettingsError(f"--kernels {name} cannot run on --device {device}. Leave one out.")
    try:
        return tuned_kernels(device, config, dtype, block_size, enforce_eager)
    except KernelError as error:
        problem = f"The {device.type} kernels cannot be used: {error}."
        if name != "auto":
            raise UserError(f"{problem} Or choose --kernels reference, which is slower.") from error
        log.warning("%s FALLING BACK TO THE TORCH REFERENCE, WHICH IS MUCH SLOWER.", problem)
        return ReferenceKernels(device)


def tuned_kernels(
    device: torch.device,
    config: ModelConfig,
    dtype: torch.dtype,
    block_size: int,
    enforce_eager: bool = False,
) -> Kernels:
    """The device's own back end. Raise KernelError unless it passes the check."""
    if device.type == "cpu":
        kernels = CpuKernels()
        check_cpu(kernels, config, dtype, block_size)
        return kernels
    variant, graphs = variant_for(dtype, heads_of(config)), not enforce_eager
    check_cuda_in_child(partial(Gpu, device), config, dtype, block_size, graphs)
    return CudaKernels(Gpu(device), variant, graphs)
