"""Settles the device, the dtype and the kernel back end from the user's settings."""

import logging

import torch

from kvplane.contract.errors import SettingsError, UserError
from kvplane.dataplane.models.checkpoint import DTYPES
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.self_check import check_against_reference
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.interface import KernelError, Kernels
from kvplane.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
BACK_ENDS = ("auto", "reference", "cpu")


def choose_dtype(name: str, config: ModelConfig) -> torch.dtype:
    if name == "auto":
        return DTYPES.get(config.dtype, torch.float32)
    if (dtype := DTYPES.get(DTYPE_ALIASES.get(name, name))) is None:
        raise SettingsError(f"--dtype {name} is not known. Choose auto, {', '.join(DTYPES)}.")
    return dtype


def choose_device(name: str, kernels: str) -> torch.device:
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
    name: str, device: torch.device, config: ModelConfig, dtype: torch.dtype, block_size: int
) -> Kernels:
    if name not in BACK_ENDS:
        raise SettingsError(f"--kernels {name} is not known. Choose {', '.join(BACK_ENDS)}.")
    if name == "cpu" and device.type != "cpu":
        raise SettingsError(f"--kernels cpu cannot run on --device {device}. Leave one out.")
    if name == "reference" or device.type != "cpu":
        return ReferenceKernels(device)
    try:
        kernels = CpuKernels()
        check_against_reference(kernels, config, dtype, block_size)
    except KernelError as error:
        problem = f"The cpu kernels cannot be used: {error}."
        if name == "cpu":
            raise UserError(f"{problem} Or choose --kernels reference, which is slower.") from error
        log.warning("%s FALLING BACK TO THE TORCH REFERENCE, WHICH IS MUCH SLOWER.", problem)
        return ReferenceKernels(device)
    return kernels
