"""`kvplane doctor`"""

import json
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from kvplane.app.cli import extras
from kvplane.app.settings.model import DoctorSettings
from kvplane.common.errors import UserError

_PACKAGES = ("kvplane", "torch", "transformers", "cupy-cuda13x", "cuda-bindings")
_BLOCK_SIZE = 16
_SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "dtype": "bfloat16",
}


def run(settings: DoctorSettings) -> int:
    _say("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _say(package, _version(package))
    try:
        extras.require_node()
    except UserError as error:
        _say("back end", f"none, which is enough for a scheduler. {error}")
        return 0
    _describe_gpus()
    return _check(settings.options.device)


def _say(what: str, text: str) -> None:
    print(f"{what:<15}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_gpus() -> None:
    import torch

    from kvplane.dataplane.runner.backend import gpu_problem
    from kvplane.kernels.cuda.compiler import nvrtc_version
    from kvplane.kernels.interface import KernelError

    try:
        _say("NVRTC", nvrtc_version())
    except KernelError:
        _say("NVRTC", "not installed")
    if not torch.cuda.is_available():
        built = torch.version.cuda
        why = f"none that CUDA {built} can use" if built else "torch is built without CUDA"
        _say("GPU", gpu_problem() or why)
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        _say(f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}")


def _check(device_name: str) -> int:
    from kvplane.dataplane.models.config import read_config
    from kvplane.dataplane.models.quantisation.flag import with_quantisation
    from kvplane.dataplane.runner import backend
    from kvplane.kernels.interface import KernelError

    with tempfile.TemporaryDirectory(prefix="kvplane-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_SMALL_LLAMA))
        config = read_config(Path(folder))
    device = backend.choose_device(device_name, "auto")
    dtype = backend.choose_dtype("auto", config)
    unusable = f"FAILED. The {device.type} kernels cannot be used"
    try:
        kernels = backend.tuned_kernels(device, config, dtype, _BLOCK_SIZE)
    except KernelError as error:
        _say("back end", f"reference kernels (torch) on {device}, which are much slower")
        _say("self-check", f"{unusable}: {error}.")
        return 1
    _say("back end", f"{kernels.description} on {device}")
    _say("self-check", "passed, on a small random Llama in bfloat16")

    status = 0
    for what, quantised in (
        ("FP8 KV", config.with_fp8_kv()),
        ("int4 and int8", with_quantisation(config, "int4")),  # whose vocabulary has 8 bits
        ("FP8 weights", with_quantisation(config, "fp8")),
    ):
        try:
            used = backend.tuned_kernels(device, quantised, dtype, _BLOCK_SIZE).description
            _say(what, "passed" if used == kernels.description else f"passed, on {used}")
        except KernelError as error:
            _say(what, f"{unusable} for this: {error}.")
            status = 1
    return status
