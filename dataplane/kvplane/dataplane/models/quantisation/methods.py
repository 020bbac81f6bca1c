"""The configs of the quantisation methods, but for that of compressed-tensors."""

from itertools import chain
from typing import Annotated

import msgspec

from kvplane.dataplane.models.families.fields import Fields, without_nulls
from kvplane.dataplane.models.gguf.table import formats_of
from kvplane.dataplane.models.quantisation.scheme import (
    Module,
    Packing,
    Patterns,
    Rule,
    Scheme,
    fp8_blocks,
    integers,
    unsupported,
)
from kvplane.kernels.formats import MXFP4, NVFP4, Code, Format

_Size = Annotated[int, msgspec.Meta(gt=0)]
_FP8_BY_ROW = Scheme(Format(Code.FP8))  # which also holds one scale for the whole tensor


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []


def fp8(fields: Fields) -> Rule:
    config = msgspec.convert(fields, _Fp8)
    if "e4m3" not in config.fmt or "fnuz" in config.fmt:
        raise unsupported(f"fp8 in the format {config.fmt}", "e4m3")
    block = config.weight_block_size
    scheme = fp8_blocks("fp8", *block) if block else _FP8_BY_ROW
    ignored = Patterns(config.ignored_layers + config.modules_to_not_convert)
    return lambda module: scheme if module.is_of_a_layer and module not in ignored else None


class _Mxfp4(msgspec.Struct):
    modules_to_not_convert: list[str] = []


def mxfp4(fields: Fields) -> Rule:
    """gpt-oss's, which is for experts alone."""
    ignored = Patterns(msgspec.convert(fields, _Mxfp4).modules_to_not_convert)
    return lambda module: Scheme(MXFP4) if module.is_expert and module not in ignored else None


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    lm_head: bool = False
    modules_to_not_convert: list[str] = []


def awq(fields: Fields) -> Rule:
    renamed = {
        "bits": fields.get("w_bit"),
        "group_size": fields.get("q_group_size"),
        "version": fields.get("format"),
    }
    config = msgspec.convert(without_nulls(renamed) | fields, _Awq)
    if config.version.lower() != "gemm":
        raise unsupported(f"awq in the version {config.version}", "gemm")
    if config.bits != 4:
        raise unsupported(f"awq with weights of {config.bits} bits", "4")
    format = integers("awq", config.bits, config.group_size, symmetric=not config.zero_point)
    ignored = Patterns(config.modules_to_not_convert)

    def rule(module: Module) -> Scheme | None:
        wanted = config.lm_head if module.is_head else module.is_of_a_layer
        return Scheme(format, Packing.AWQ) if wanted and module not in ignored else None

    return rule


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    sym: bool = False  # Unless it is said, the zero points in the files count.
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str] | str] = []
    modules_to_not_convert: list[str] = []
    dynamic: dict[str, Fields | bool | None] = {}  # other settings for some modules, by regex
    meta: Fields = {}


def gptq(fields: Fields) -> Rule:
    fields = {"checkpoint_format": fields.get("format", "gptq")} | fields
    config = msgspec.convert(fields, _Gptq)
    parts = (
        [part] if isinstance(part, str) else part for part in config.modules_in_block_to_quantize
    )
    names = [name for part in parts for name in part]
    listed = Patterns(names or ["*"])
    ignored = Patterns(config.modules_to_not_convert)

    def rule(module: Module) -> Scheme | None:
        of_a_layer = module.is_of_a_layer and module in listed and module not in ignored
        if not (config.lm_head if module.is_head else of_a_layer):
            return None
        for regex, changes in config.dynamic.items():
            if regex.startswith("-:"):
                if module.matches(regex.removeprefix("-:")):
                    return None
            elif module.matches(regex.removeprefix("+:")) and isinstance(changes, dict):
                return _gptq_scheme(msgspec.convert(fields | changes, _Gptq))
        return _gptq_scheme(config)

    return rule


def _gptq_scheme(config: _Gptq) -> Scheme:
    by_gptqmodel = "gptqmodel" in str(config.meta.get("quantizer"))
    first = Packing.GPTQMODEL if by_gptqmodel else Packing.GPTQ
    packings = {"gptq": first, "gptq_v2": Packing.GPTQ_V2}
    layout = "marlin" if config.is_marlin_format else config.checkpoint_format.lower()
    if layout not in packings:
        raise unsupported(f"gptq in the format {layout}", " or ".join(packings))
    if config.pack_dtype != "int32":
        raise unsupported(f"gptq packed into {config.pack_dtype}", "int32")
    # Groups that were fixed before the inputs were ordered are still runs of neighbours.
    if config.desc_act and config.group_size != -1 and not config.static_groups:
        raise unsupported("gptq with groups in activation order (desc_act)", "desc_act false")
    format = integers("gptq", config.bits, config.group_size, symmetric=config.sym)
    return Scheme(format, packings[layout])


def gguf(fields: Fields) -> Rule:
    """Of the config that is made from a GGUF file's header."""
    schemes = {name: Scheme(format) for name, format in formats_of(fields).items()}
    return lambda module: schemes.get(f"{module.names[0]}.weight")


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None  # None if only the KV cache is quantised
    group_size: int | None = None


class _ModelOpt(_Algorithm):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, _Algorithm] = {}


_ALGORITHMS = {
    "FP8": _FP8_BY_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_ROW,
    "FP8_PB_WO": fp8_blocks("modelopt", 128, 128),
    "NVFP4": Scheme(NVFP4),
    "W4A16_NVFP4": Scheme(NVFP4),
}


def modelopt(fields: Fields) -> Rule:
    config = msgspec.convert(fields, _ModelOpt)
    lists = [names for names in (config.exclude_modules, config.ignore) if names is not None]
    excluded = Patterns(chain(*lists) if lists else ["lm_head"])  # Early versions wrote no list.

    def rule(module: Module) -> Scheme | None:
        if config.quant_algo == "MIXED_PRECISION":
            listed = (config.quantized_layers.get(name) for name in module.names)
            return _modelopt_scheme(next(filter(None, listed), _Algorithm()))
        plain = module.is_embedding or module in excluded
        return None if plain else _modelopt_scheme(config)

    return rule


def _modelopt_scheme(algorithm: _Algorithm) -> Scheme | None:
    if algorithm.quant_algo is None:
        return None
    scheme = _ALGORITHMS.get(algorithm.quant_algo.upper())
    if scheme is None:
        raise unsupported(f"modelopt's {algorithm.quant_algo}", f"one of {', '.join(_ALGORITHMS)}")
    if scheme.format == NVFP4 and algorithm.group_size not in (None, NVFP4.subgroup):
        raise unsupported(f"NVFP4 in groups of {algorithm.group_size}", "groups of 16")
    return scheme
