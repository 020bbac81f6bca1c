"""The weights in a folder of safetensors files, where a quantised one is several tensors."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvplane.common.errors import UserError
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.experts import FUSED, unfused, unstacked
from kvplane.dataplane.models.weights.files import Stored, locate_tensors
from kvplane.dataplane.models.weights.packings import FLOATS, READERS, as_slice, mapped
from kvplane.dataplane.models.weights.shard import EMBEDDINGS, HEAD
from kvplane.dataplane.models.weights.stored import Checkpoint

_KV_SCALES = {"k_scale": ["k_scale"], "v_scale": ["v_scale"], "kv_scale": ["k_scale", "v_scale"]}
_CURE = "Take the config and the weights from the same model."
_NOT_NEEDED = re.compile(
    r"weight_shape|(input|output|activation)_\w+|(q|prob)_scale|[qkv]_(zero_point|bias)"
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


def safetensors_weights(folder: Path, config: ModelConfig) -> Checkpoint:
    """A matrix that is stored in floats is read so, since not every config lists all of those."""
    tensors: dict[str, Stored] = {}
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    located = locate_tensors(folder)
    of_gpt_oss = any(name.endswith(f"{FUSED}_bias") for name in located)
    for name, tensor in unstacked(located, transposed=of_gpt_oss).items():
        module, _, part = name.rpartition(".")
        if part in _KV_SCALES:  # ModelOpt keeps them with the projections.
            layer = module.partition(".self_attn")[0]
            tensors |= {f"{layer}.self_attn.{scale}": tensor for scale in _KV_SCALES[part]}
        elif not _NOT_NEEDED.fullmatch(part):
            tensors[name] = tensor
            if part != "bias":
                modules[module][part] = tensor
    weights: Checkpoint = {name: Plain(tensor) for name, tensor in tensors.items()}
    cuts = config.tensors()
    for name, cut in ({HEAD: cuts[EMBEDDINGS]} | cuts).items():
        module = name.removesuffix(".weight")
        shape = cut.shape
        fused = module.replace("gate_proj", FUSED)
        if ".experts." in module and fused != module and fused in modules:
            module = fused
            shape = 2 * shape[0], shape[1]
        parts = modules.get(module)
        if not parts or ("weight" in parts and parts["weight"].dtype in FLOATS):
            continue
        if name not in config.schemes:
            raise UserError(_undeclared(module, parts, config))
        scheme = config.schemes[name]
        packed = READERS[scheme.packing](module, shape, scheme, parts)
        for part in parts.keys() - packed.used:
            raise UserError(f"{module} has a {part}, which is not supported in {packed.format}.")
        for part in parts:
            del weights[f"{module}.{part}"]
        weights[f"{module}.weight"] = packed
    if config.schemes and not any(weight.format for weight in weights.values()):
        raise UserError(
            f"The config says that the weights in {folder} are quantised by {config.quant_method}, "
            f"but none is. {_CURE} To load them as they are, pass "
            """--hf-overrides '{"quantization_config": null}'."""
        )
    return unfused(weights, interleaved=of_gpt_oss)


def _undeclared(module: str, parts: dict[str, Stored], config: ModelConfig) -> str:
    stored = ", ".join(f"{part} stored as {parts[part].dtype}" for part in sorted(parts))
    claim = "leaves it in 16 bits" if config.quant_method else "has no quantization_config"
    return f"{module} is quantised ({stored}), but config.json {claim}. {_CURE}"
