"""Makes a tower, and fills it from the checkpoint."""

import copy
import re
import zlib
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from kvplane.common.errors import UserError
from kvplane.dataplane.models.vision.config import Vision
from kvplane.dataplane.models.vision.towers import TOWERS, Tower
from kvplane.dataplane.models.weights.files import Stored, locate_tensors
from kvplane.dataplane.models.weights.packings import FLOATS, mapped

_RENAMED = {
    r"^model\.": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^vision_embedder\.": "embed_vision.",
    r"^embed_vision\.multimodal_embedder\.": "embed_vision.",
}
"""Versions of transformers nest a tower's tensors in different ways."""


class NoTowerError(UserError):
    """The model can still read text."""


def load_tower(
    vision: Vision, folder: Path | None, dtype: torch.dtype, device: torch.device
) -> Tower:
    """Without a folder, the weights are random."""
    tower = _empty_tower(vision)
    empty = tower.state_dict()
    if folder is None:
        weights = {name: _random(name, tensor) for name, tensor in empty.items()}
    else:
        stored = {_plain(name): tensor for name, tensor in locate_tensors(folder).items()}
        weights = {name: _read(name, tensor, stored) for name, tensor in empty.items()}
    # Copies, or the file's pages would count as free memory while the tower needs them.
    copies = {name: weights.pop(name).to(device, dtype, copy=True) for name in empty}
    tower.load_state_dict(copies, assign=True)
    return tower.to(device).eval().requires_grad_(False)


def _empty_tower(vision: Vision) -> Tower:
    """Its weights take no memory until they are written."""
    fields = copy.deepcopy(vision.given)
    model_type = fields.pop("model_type")
    try:
        with no_init_weights():
            return TOWERS[model_type](AutoConfig.for_model(model_type, **fields))
    except Exception as error:  # transformers has no one type for a config that it refuses
        cause = " ".join(str(error).split())
        raise NoTowerError(
            f"transformers cannot build its vision tower ({cause}). Restore its own config.json."
        ) from error


def _plain(name: str) -> str:
    for pattern, plain in _RENAMED.items():
        name = re.sub(pattern, plain, name)
    return name


def _read(name: str, empty: Tensor, stored: dict[str, Stored]) -> Tensor:
    plain = _plain(name)
    found = stored.get(plain)
    module = plain.removesuffix("weight")
    packed = f"{module}qweight" in stored or f"{module}weight_packed" in stored
    if packed or (found and found.dtype not in FLOATS):
        raise NoTowerError(
            f"Its vision tower is quantised ({name}), which is not supported. "
            "Choose a checkpoint that quantises only the language model."
        )
    if found is None:
        raise NoTowerError(
            f"Its weights lack {name}, of the vision tower. Choose a checkpoint that has the tower."
        )
    if found.shape != empty.shape:
        raise NoTowerError(
            f"{found.key} has shape {found.shape}, but config.json calls for {tuple(empty.shape)}. "
            "Take the config and the weights from the same model."
        )
    return mapped(found)


def _random(name: str, empty: Tensor) -> Tensor:
    if empty.ndim == 0:
        return empty  # a bound of Gemma 4's clipping, which starts as none
    if empty.ndim == 1:
        return empty.fill_(not name.endswith("bias"))
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bound = empty[0].numel() ** -0.5
    return empty.uniform_(-bound, bound, generator=generator)
