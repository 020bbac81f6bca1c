"""`--quantization`, which rounds a 16-bit checkpoint, or names the method of a quantised one."""

from typing import TYPE_CHECKING, NamedTuple

from kvplane.common.errors import SettingsError
from kvplane.dataplane.models.quantisation.scheme import modules
from kvplane.kernels.formats import Q4_0, Q8_0, Code, Format

if TYPE_CHECKING:
    from kvplane.dataplane.models.config import ModelConfig


class Rounding(NamedTuple):
    layers: Format
    vocabulary: Format  # the embeddings and the head, whose errors reach the logits undamped


ROUNDINGS = {
    "int8": Rounding(layers=Q8_0, vocabulary=Q8_0),
    "int4": Rounding(layers=Q4_0, vocabulary=Q8_0),
    "fp8": Rounding(layers=Format(Code.FP8), vocabulary=Q8_0),
}

_NAMES_OF_METHODS = {
    "awq": ("awq", "awq_marlin", "auto_awq", "marlin", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "fp8": ("fp8",),
    "gguf": ("gguf",),
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "marlin", "moe_wna16"),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mixed"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
}
"""vLLM's, which there also choose a kernel."""

QUANTISATIONS = tuple(dict.fromkeys([*ROUNDINGS, *sum(_NAMES_OF_METHODS.values(), ())]))


def rounds(config: "ModelConfig", asked: str | None) -> bool:
    """Whether the flag changes the checkpoint's weights."""
    return asked in ROUNDINGS and not config.formats


def with_quantisation(config: "ModelConfig", asked: str | None) -> "ModelConfig":
    if asked is None:
        return config
    matrices = modules(config.distinct_tensors())
    if rounds(config, asked):
        rounding = ROUNDINGS[asked]
        formats = {
            name: rounding.layers if module.is_of_a_layer else rounding.vocabulary
            for name, module in matrices.items()
            if not module.delicate
        }
        return config.with_formats(formats)
    of_layers = (name for name, module in matrices.items() if module.is_of_a_layer)
    codes = {config.formats[name].code.value for name in of_layers if name in config.formats}
    if codes == {asked} or asked in _NAMES_OF_METHODS.get(config.quant_method or "", ()):
        return config
    if not config.formats:
        raise SettingsError(
            f"--quantization is {asked}, but the checkpoint is not quantised. Name one that is, "
            f"or choose from {', '.join(ROUNDINGS)} to quantise this one as it loads."
        )
    raise SettingsError(
        f"--quantization is {asked}, but the checkpoint is already quantised, by "
        f"{config.quant_method} to {' and '.join(sorted(codes)) or '16 bits in its layers'}. "
        "Leave the flag out, or name the model's 16-bit checkpoint."
    )
