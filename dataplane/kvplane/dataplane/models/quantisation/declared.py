"""What a checkpoint's configs say of its quantisation. Only weights and KV count.

A scheme for activations is ignored, since each back end rounds those as suits it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from kvplane.dataplane.models.families.fields import Fields, without_nulls
from kvplane.dataplane.models.quantisation.compressed_tensors import compressed_tensors
from kvplane.dataplane.models.quantisation.methods import awq, fp8, gguf, gptq, modelopt, mxfp4
from kvplane.dataplane.models.quantisation.scheme import Module, Rule, Scheme, unsupported
from kvplane.kernels.formats import Format

METHODS: dict[str, Callable[[Fields], Rule]] = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gguf": gguf,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}

_KEYS = ("quantization_config", "compression_config", "quantization")


@dataclass(frozen=True)
class Declared:
    method: str | None = None
    schemes: dict[str, Scheme] = field(default_factory=dict)  # by the weight's name
    formats: dict[str, Format] = field(default_factory=dict)  # that the weights are taken to have
    fp8_kv: bool = False


def within(config: Fields) -> Fields | None:
    """The part of config.json that describes quantisation. It is empty if that is set to null."""
    parts = (config, config.get("text_config") or {})
    found = [part[key] for key in _KEYS for part in parts if key in part]
    return next(filter(None, found), {}) if found else None


def declared(given: Fields, modules: dict[str, Module]) -> Declared:
    if not given:
        return Declared()
    fields = without_nulls(msgspec.convert(given, Fields))
    for key in ("quantization", "quantization_config"):  # as ModelOpt and SparseML nest them
        fields |= without_nulls(fields.get(key, {}))
    method = _method(fields)
    if method not in METHODS:
        raise unsupported(
            f"The quantisation method {method}", f"16 bits, or one of {', '.join(METHODS)}"
        )
    try:
        rule = METHODS[method](fields)
    except msgspec.ValidationError as error:
        raise ValueError(f"in its settings for {method}: {error}") from error
    schemes = {name: scheme for name, module in modules.items() if (scheme := rule(module))}
    # Most tools pass over routers and their like, and many configs do not say so.
    formats = {name: schemes[name].format for name in schemes if not modules[name].delicate}
    return Declared(method=method, schemes=schemes, formats=formats, fp8_kv=_has_fp8_kv(fields))


def _method(fields: Fields) -> str:
    named = str(fields.get("quant_method", "")).lower()
    if named.startswith("modelopt") or (not named and "quant_algo" in fields):
        return "modelopt"
    if named:
        return "compressed-tensors" if named in ("compressed_tensors", "sparseml") else named
    if fields.keys() & {"config_groups", "sparsity_config"}:
        return "compressed-tensors"
    if fields.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    return "of MLX" if {"bits", "group_size"} <= fields.keys() else "that is not named"


def _has_fp8_kv(fields: Fields) -> bool:
    scheme = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
    return str(scheme).upper() == "FP8"
