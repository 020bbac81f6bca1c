"""How to run a model. The names are those of the flags."""

from dataclasses import dataclass
from typing import Any

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    load_format: str = "auto"
    dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    distributed_timeout_seconds: float = 60.0
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    hf_overrides: dict[str, Any] | None = None
