"""Settles the device, the dtype and the kernel back end from the user's settings."""

import logging
import os
from functools import partial
from pathlib import Path

import torch

from kvplane.common.errors import SettingsError, UserError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.checkpoint import DTYPES
from kvplane.dataplane.runner.options import settle_dtype
from kvplane.dataplane.runner.self_check import check_cpu, check_cuda_in_child
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.cuda.attention import check_heads
from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.device import Gpu
from kvplane.kernels.cuda.products import has_fp8_products
from kvplane.kernels.interface import KernelError, Kernels
from kvplane.kernels.reference.backend import ReferenceKernels

log = logging.getLogger(__name__)

BACK_ENDS = ("auto", "reference", "cpu", "cuda")

DEVICE_FILES = Path("/dev")
DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")
"""The host's GPUs, which show even in a container that was given none."""


def choose_dtype(name: str, config: ModelConfig) -> torch.dtype:
    return DTYPES[settle_dtype(name, config)]


def choose_tower_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Never float16, which the activations of Qwen's towers can overflow."""
    if dtype == torch.float32:
        return dtype
    if device.type != "cpu":
        return torch.bfloat16
    # Without instructions for them, torch's 16-bit products take four times as long.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def choose_device(name: str, kernels: str) -> torch.device:
    if name == "auto":
        return torch.device("cpu") if kernels == "cpu" else _gpu_if_usable(kernels)
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise SettingsError(f"--device {name} is not known. Choose auto, cpu, cuda or cuda:N.")
    usable = torch.cuda.device_count() if kind == "cuda" and torch.cuda.is_available() else 0
    if kind == "cuda" and int(index or 0) >= usable:
        raise SettingsError(
            f"--device {name} is not there: torch {torch.__version__} sees {usable} GPUs. "
            f"{gpu_problem() or 'Choose another --device, or check the driver.'}"
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


def _gpu_if_usable(kernels: str) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    problem = gpu_problem()
    if kernels == "cuda":
        raise SettingsError(
            f"--kernels cuda needs a GPU, and torch {torch.__version__} sees none. "
            f"{problem or 'Leave it out, or check the driver.'}"
        )
    if problem:
        log.warning("%s RUNNING ON THE CPU. If that is meant, say so with --device cpu.", problem)
    return torch.device("cpu")


def gpu_problem() -> str:
    """If the machine has a GPU and torch can use none, the cause and the cure."""
    reachable = any(DEVICE_FILES.glob("nvidia[0-9]*"))
    present = reachable or any(DRIVER_GPUS.glob("*"))
    if not present or torch.cuda.is_available():
        return ""
    problem = f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.version.cuda is None:
        return f"{problem}: it is built without CUDA. Install a build of torch for CUDA 13."
    if visible in ("", "-1"):
        return f"{problem}: CUDA_VISIBLE_DEVICES={visible} hides it. Unset that variable."
    if not reachable:
        return (
            f"{problem}: {DEVICE_FILES} has no file for it. Start the container with --gpus all, "
            "or have the pod ask for nvidia.com/gpu."
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        problem += f" ({str(error).splitlines()[0]})"
    return (
        f"{problem}. Check that nvidia-smi works and shows CUDA {torch.version.cuda} or later, "
        "and that CUDA_VISIBLE_DEVICES is unset or right."
    )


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
    variant = variant_for(dtype)
    for attention in config.attentions:  # The check would find this too, but later.
        check_heads(attention.heads)
    graphs = not enforce_eager
    check = partial(check_cuda_in_child, partial(Gpu, device), config, dtype, block_size, graphs)
    check()
    gpu = Gpu(device)
    fp8_products = has_fp8_products(gpu, dtype, config.formats.values())
    if fp8_products:
        try:
            check(fp8_products=True)
        except KernelError as error:
            log.warning(
                "With torch's FP8 products the cuda kernels fail (%s). Multiplying FP8 weights in "
                "16 bits instead, which is slower for large batches.",
                error,
            )
            fp8_products = False
    return CudaKernels(gpu, variant, graphs, fp8_products)
