"""How to run a model. The names are those of the flags."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kvplane.common.errors import SettingsError
from kvplane.contract.settings import DRAFTED_IN_A_STEP
from kvplane.dataplane.drafting.options import SpeculativeConfig
from kvplane.dataplane.images.options import ImageOptions

if TYPE_CHECKING:
    from kvplane.dataplane.models.config import ModelConfig

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
FP8_NAMES = ("fp8", "fp8_e4m3")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model_impl: str = "auto"
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    distributed_timeout_seconds: float = 60.0
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    nodes_on_host: int = 1  # they share its memory
    hf_overrides: dict[str, Any] | None = None
    max_num_encoder_input_tokens: int | None = None
    encoder_cache_size: int | None = None
    images: ImageOptions = field(default_factory=ImageOptions)
    speculative_config: SpeculativeConfig | None = None

    def most_draws(self, tokens: int, rows: int) -> int:
        """The rows of logits in a step of so many tokens and requests."""
        drafted = self.speculative_config.num_speculative_tokens if self.speculative_config else 0
        return min(tokens, rows + min(rows * drafted, DRAFTED_IN_A_STEP))


def of_draft_model(target: ModelOptions) -> ModelOptions:
    """It runs whole on the first worker. What describes the target's files is not for it."""
    assert target.speculative_config is not None
    return replace(
        target,
        model_impl="auto",
        load_format="dummy" if target.load_format == "dummy" else "auto",
        quantization=target.speculative_config.quantization,
        kv_cache_dtype="fp8" if target.kv_cache_dtype in FP8_NAMES else "auto",
        tensor_parallel_size=1,
        kv_cache_memory_bytes=None,
        hf_overrides=None,
        images=ImageOptions(language_model_only=True),
    )


def check_speculation(config: "ModelConfig", options: ModelOptions) -> None:
    if options.speculative_config and config.cache_map.state_lines:
        raise SettingsError(
            "--speculative-config is not supported with a model that has recurrent state, which "
            "cannot be taken back over a rejected draft. Leave the flag out, or choose a model "
            "with attention alone."
        )


def settle_dtype(asked: str, config: "ModelConfig") -> str:
    """The key of DTYPE_BYTES that `--dtype` means for this model."""
    overflows = config.traits.overflows_float16
    if asked == "auto":
        stored = config.dtype if config.dtype in DTYPE_BYTES else "float32"
        return "bfloat16" if stored == "float16" and overflows else stored
    dtype = DTYPE_ALIASES.get(asked, asked)
    if dtype not in DTYPE_BYTES:
        raise SettingsError(f"--dtype {asked} is not known. Choose auto, {', '.join(DTYPE_BYTES)}.")
    if dtype == "float16" and overflows:
        raise SettingsError(
            f"--dtype is {asked}, but this model's activations overflow float16. "
            "Choose --dtype bfloat16 or float32."
        )
    return dtype


def with_kv_cache(config: "ModelConfig", options: ModelOptions) -> "ModelConfig":
    """Apply `--kv-cache-dtype`. As in vLLM, `auto` is FP8 if the checkpoint was made for that."""
    asked = options.kv_cache_dtype
    if asked == "auto":
        return config
    dtype = settle_dtype(options.dtype, config)
    if asked not in (*FP8_NAMES, dtype):
        raise SettingsError(
            f"--kv-cache-dtype is {asked}, but the model runs in {dtype}, and its KV cache has "
            f"that type or fp8. Choose --kv-cache-dtype {dtype} or fp8, or change --dtype."
        )
    return config.with_fp8_kv(asked in FP8_NAMES)
