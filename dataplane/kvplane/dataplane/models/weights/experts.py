"""Experts as files store them, seen as a gate, an up and a down matrix for each expert.

Files may stack a layer's experts in one tensor, and may fuse gate and up. Stacks are taken apart
tensor by tensor, so the readers of quantised matrices see ordinary modules. Gate and up are
parted after those readers, since they may share a scale. Nothing is read here.
"""

import math
import re
from collections import defaultdict

from msgspec.structs import replace

from kvplane.common.errors import UserError
from kvplane.dataplane.models.weights.files import Stored
from kvplane.dataplane.models.weights.stored import Checkpoint, Rows

FUSED = "gate_up_proj"

_RENAMED = {
    ".block_sparse_moe.input_linear.": ".block_sparse_moe.experts.gate_up_proj.",
    ".block_sparse_moe.output_linear.": ".block_sparse_moe.experts.down_proj.",
    ".block_sparse_moe.router.weight": ".block_sparse_moe.router.layer.weight",
}
"""Granite's files and transformers' own model differ in these, and either may have been saved."""

_STACK = re.compile(
    r"(?P<experts>.+\.experts)\.(?P<matrix>gate_up_proj|gate_proj|up_proj|down_proj)(?P<end>.*)"
)
_PARTS = {
    "": "weight",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}
"""What a module would call the tensor whose name has that ending."""


def unstacked(tensors: dict[str, Stored], *, transposed: bool) -> dict[str, Stored]:
    """With `transposed`, a stack of bare parameters is [experts, inputs, outputs], but in MXFP4."""
    found = {}
    stacks: dict[tuple[str, str], dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if match := _STACK.fullmatch(name):
            end = match["end"]
            part = _PARTS.get(end, end[1:])
            stacks[match["experts"], match["matrix"]][part] = _upright(tensor, end, transposed)
        else:
            found[name] = tensor
    for (experts, matrix), parts in stacks.items():
        largest = max(parts.values(), key=lambda tensor: tensor.nbytes)
        for part, stack in parts.items():
            for expert, tensor in enumerate(_of_each_expert(stack, largest)):
                found[f"{experts}.{expert}.{matrix}.{part}"] = tensor
    return found


def _upright(stack: Stored, end: str, transposed: bool) -> Stored:
    """With a row for each output."""
    shape = stack.shape
    if end == "_blocks":  # [experts, outputs, groups, the bytes of a group]
        return replace(stack, shape=(*shape[:2], math.prod(shape[2:])))
    if transposed and len(shape) == 3 and end != "_scales" and not end.startswith("."):
        return replace(stack, shape=(shape[0], shape[2], shape[1]), transposed=True)
    return stack


def _of_each_expert(stack: Stored, largest: Stored) -> list[Stored]:
    count = largest.shape[0] if largest.shape else 0
    if math.prod(stack.shape) == 1:  # a scale that all share
        return [stack] * count
    if stack.shape[0] != count:
        raise UserError(
            f"{largest.key} stacks {count} experts, but {stack.key} has shape {stack.shape}. "
            "Download the model again, or choose another checkpoint."
        )
    size = stack.nbytes // max(count, 1)
    one = replace(stack, shape=stack.shape[1:], nbytes=size)
    return [replace(one, start=stack.start + expert * size) for expert in range(count)]


def unfused(weights: Checkpoint, *, interleaved: bool) -> Checkpoint:
    """The gate has the first half of the rows, or if they are `interleaved` the even ones."""
    found: Checkpoint = {}
    for name, weight in weights.items():
        if f".{FUSED}." not in name or ".experts." not in name or not weight.shape:
            found[name] = weight
            continue
        rows = range(weight.shape[0])
        gate = rows[::2] if interleaved else rows[: len(rows) // 2]
        up = rows[1::2] if interleaved else rows[len(rows) // 2 :]
        found[name.replace(FUSED, "gate_proj")] = Rows(weight, gate)
        found[name.replace(FUSED, "up_proj")] = Rows(weight, up)
    return found
