"""The config of compressed-tensors, whose own classes cannot be imported without torch."""

from typing import Annotated

import msgspec

from kvplane.dataplane.models.families.fields import Fields
from kvplane.dataplane.models.quantisation.scheme import (
    Module,
    Rule,
    Scheme,
    fp8_blocks,
    integers,
    unsupported,
)
from kvplane.kernels.formats import MXFP4, NVFP4

_METHOD = "compressed-tensors"
_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_UNSTATED = "fakequant"  # the library's default, which leaves the format to each scheme
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = _UNSTATED
    ignore: list[str] = []
    sparsity_config: Fields = {}
    transform_config: Fields = {}


def compressed_tensors(fields: Fields) -> Rule:
    config = msgspec.convert(fields, _Config)
    if config.transform_config:
        raise unsupported(f"{_METHOD} with transforms, such as rotations,", "no transform_config")
    if (sparsity := config.sparsity_config.get("format", "dense")) != "dense":
        raise unsupported(f"{_METHOD} with sparsity ({sparsity})", "dense weights")
    groups = {target: group for group in config.config_groups.values() for target in group.targets}
    # A module's own name counts first, then a regex, and last its class.
    targets = sorted(groups, key=lambda it: (it in ("Linear", "Embedding"), "re:" in it, it))

    def rule(module: Module) -> Scheme | None:
        if any(_is_target(module, ignored) for ignored in config.ignore):
            return None
        group = next((groups[it] for it in targets if _is_target(module, it)), None)
        if group is None or group.weights is None:
            return None
        return _scheme(group.weights, group.format or config.format)

    return rule


def _is_target(module: Module, target: str) -> bool:
    if target.startswith("re:"):
        return module.matches(target.removeprefix("re:"))
    return target in (*module.names, "Embedding" if module.is_embedding else "Linear")


def _scheme(weights: _Weights, format: str) -> Scheme:
    if format not in (*_FORMATS, _UNSTATED):
        raise unsupported(f"{_METHOD} in the format {format}", f"one of {', '.join(_FORMATS)}")
    group = weights.group_size or -1
    if weights.actorder in (True, "group", "dynamic") and group != -1:
        raise unsupported(f"{_METHOD} with groups in activation order", 'actorder "weight" or none')
    rows, columns = weights.block_structure or (1, group)
    bits = weights.num_bits
    match weights.type.lower(), bits, weights.symmetric:
        case "float", 8, True:
            return fp8_blocks(_METHOD, rows, columns)
        case "float", 4, True if group in (NVFP4.subgroup, MXFP4.group):
            return Scheme(MXFP4 if group == MXFP4.group else NVFP4)
        case "int", _, symmetric if rows == 1 and weights.strategy != "tensor_group":
            if bits == 4 and format in ("int-quantized", "naive-quantized"):
                raise unsupported(f"{_METHOD} with 4 bits in {format}", "pack-quantized")
            return Scheme(integers(_METHOD, bits, columns, symmetric=symmetric))
    kind = f"{'' if weights.symmetric else 'asymmetric '}{weights.type}{bits}"
    raise unsupported(
        f"{_METHOD} with {kind} weights by {weights.strategy}",
        "int4 or int8 by tensor, channel or group, or FP8, MXFP4 or NVFP4",
    )
