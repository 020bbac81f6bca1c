"""The config of compressed-tensors, whose own classes cannot be imported without torch."""

import re
from collections.abc import Iterable
from itertools import chain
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
_EXPERT_CLASS = re.compile(r"\w*(Experts|FusedMoE)\w*")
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
    targets = _Targets(groups)
    ignored = _Targets(config.ignore)

    def rule(module: Module) -> Scheme | None:
        target = None if ignored.best_for(module) else targets.best_for(module)
        if target is None or (weights := groups[target].weights) is None:
            return None
        return _scheme(weights, groups[target].format or config.format)

    return rule


class _Targets:
    """A module's own name counts first, then a regex, and last its class."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._all = set(targets)
        self._regexes = sorted(target for target in self._all if target.startswith("re:"))
        self._expert_classes = sorted(filter(_EXPERT_CLASS.fullmatch, self._all))

    def best_for(self, module: Module) -> str | None:
        matching = (regex for regex in self._regexes if module.matches(regex.removeprefix("re:")))
        classes = self._expert_classes if module.is_expert else []
        usual_class = "Embedding" if module.is_embedding else "Linear"
        candidates = chain(module.names, matching, classes, [usual_class])
        return next((target for target in candidates if target in self._all), None)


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
