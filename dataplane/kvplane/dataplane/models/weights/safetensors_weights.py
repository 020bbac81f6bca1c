"""The weights in a folder of safetensors files, where a quantised one is several tensors."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvplane.common.errors import UserError
from kvplane.dataplane.models.blocks.cuts import even_parts, of_first_expert
from kvplane.dataplane.models.blocks.layer_inputs import TABLE
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.experts import FUSED, unfused, unstacked
from kvplane.dataplane.models.weights.files import Stored, locate_tensors
from kvplane.dataplane.models.weights.packings import (
    FLOATS,
    READERS,
    PackedWeight,
    Parts,
    as_slice,
    mapped,
)
from kvplane.dataplane.models.weights.shard import EMBEDDINGS, HEAD
from kvplane.dataplane.models.weights.stored import Checkpoint, Columns, StoredWeight
from kvplane.kernels.formats import Format
from kvplane.kernels.weights import Weight

_KV_SCALES = {"k_scale": ["k_scale"], "v_scale": ["v_scale"], "kv_scale": ["k_scale", "v_scale"]}
_CURE = "Take the config and the weights from the same model."
_NOT_NEEDED = re.compile(
    r"weight_shape|(\w+_proj_)?(input|output|activation)_\w+|(q|prob)_scale|[qkv]_(zero_point|bias)"
)
"""Mostly of activations, which each back end rounds as suits it."""


@dataclass(frozen=True)
class Plain:
    tensor: Stored
    format = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Tensor:
        part = mapped(self.tensor)[tuple(map(as_slice, taken))].to(dtype)
        return part.contiguous() if self.tensor.transposed or part.ndim == 1 else part


@dataclass(frozen=True)
class _LaterExpert:
    """A StoredWeight with the first expert's headers. Its values are checked once it is read."""

    first: PackedWeight
    module: str
    parts: Parts

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape

    @property
    def format(self) -> Format:
        return self.first.format

    def read(self, taken: tuple[range, ...], dtype: torch.dtype) -> Weight:
        return self.first.like_it(self.module, self.parts).read(taken, dtype)


def safetensors_weights(folder: Path, config: ModelConfig) -> Checkpoint:
    """A matrix that is stored in floats is read so, since not every config lists all of those."""
    interleaved = config.traits.interleaved_experts
    tensors = unstacked(_of_use(locate_tensors(folder)), transposed=interleaved)
    modules: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part != "bias":
            modules[module][part] = tensor
    packed = dict(_quantised(modules, config))
    if config.schemes and not packed:
        raise UserError(
            f"The config says that the weights in {folder} are quantised by {config.quant_method}, "
            f"but none is. {_CURE} To load them as they are, pass "
            """--hf-overrides '{"quantization_config": null}'."""
        )
    for module in packed:
        for part in modules[module]:
            del tensors[f"{module}.{part}"]
    weights: Checkpoint = {name: Plain(tensor) for name, tensor in tensors.items()}
    weights |= {f"{module}.weight": weight for module, weight in packed.items()}
    return unfused(weights, interleaved=interleaved) | _table_by_layer(weights, len(config.layers))


def _of_use(tensors: dict[str, Stored]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part in _KV_SCALES:  # ModelOpt keeps them with the projections.
            layer = module.partition(".self_attn")[0]
            found |= {f"{layer}.self_attn.{scale}": tensor for scale in _KV_SCALES[part]}
        elif not _NOT_NEEDED.fullmatch(part):
            found[name] = tensor
    return found


def _quantised(
    modules: dict[str, Parts], config: ModelConfig
) -> Iterator[tuple[str, StoredWeight]]:
    readers: dict[str, PackedWeight] = {}
    for module, name, shape in _matrices(modules, config):
        parts = modules[module]
        first = of_first_expert(module)
        if first != module and first in modules:
            _require_alike(module, parts, first, modules[first])
        if _is_plain(parts):
            continue
        if first in readers:
            yield module, _LaterExpert(readers[first], module, parts)
            continue
        scheme = config.schemes.get(of_first_expert(name))
        if scheme is None:
            claim = "leaves it in 16 bits" if config.quant_method else "has no quantization_config"
            raise UserError(
                f"{module} is quantised ({_in_words(parts)}), but config.json {claim}. {_CURE}"
            )
        readers[module] = reader = READERS[scheme.packing](module, shape, scheme, parts)
        for part in parts.keys() - reader.used:
            raise UserError(f"{module} has a {part}, which is not supported in {reader.format}.")
        yield module, reader


def _matrices(
    modules: Container[str], config: ModelConfig
) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each module of the files that is of use, the first weight that it holds, and its shape."""
    cuts = config.tensors()
    for name, cut in ({HEAD: cuts[EMBEDDINGS]} | cuts).items():
        module = name.removesuffix(".weight")
        fused = module.replace("gate_proj", FUSED)
        if module in modules:
            yield module, name, cut.shape
        elif ".experts." in module and fused in modules:
            yield fused, name, (2 * cut.shape[0], cut.shape[1])
        elif module == f"{TABLE}.0" and TABLE in modules:
            yield TABLE, name, (cut.shape[0], cut.shape[1] * len(config.layers))


def _table_by_layer(weights: Checkpoint, layers: int) -> Checkpoint:
    table = weights.get(f"{TABLE}.weight")
    if table is None or len(table.shape) != 2:
        return {}
    parts = even_parts(range(table.shape[1]), layers)
    if table.format and not all(table.format.can_cut_at(part.start) for part in parts):
        raise UserError(
            f"{TABLE} is in {table.format}, which cannot be cut into {len(parts[0])} columns for "
            "each layer. Choose a checkpoint that leaves it in 16 bits."
        )
    return {f"{TABLE}.{layer}.weight": Columns(table, part) for layer, part in enumerate(parts)}


def _is_plain(parts: Parts) -> bool:
    return "weight" in parts and parts["weight"].dtype in FLOATS


def _require_alike(module: str, parts: Parts, first: str, first_parts: Parts) -> None:
    def headers(of: Parts) -> object:
        return _is_plain(of) or {part: (each.dtype, each.shape) for part, each in of.items()}

    if headers(parts) != headers(first_parts):
        raise UserError(
            f"A layer's experts must share a format, but {module} has {_in_words(parts)}, "
            f"and {first} has {_in_words(first_parts)}. Choose another checkpoint."
        )


def _in_words(parts: Parts) -> str:
    return ", ".join(
        f"{name} stored as {part.dtype} {list(part.shape)}" for name, part in sorted(parts.items())
    )
