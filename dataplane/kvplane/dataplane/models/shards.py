"""Which safetensors files hold a model's weights, and whether they are whole."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from kvplane.contract.errors import UserError
from kvplane.dataplane.models.config import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there."""
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).is_file() or not index.is_file():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(
            f"{index} does not map tensors to files in its own folder. Download or copy it again."
        )
    return sorted(set(names))


def locate_tensors(folder: Path) -> dict[str, Path]:
    """The file of every tensor. Only headers are read, which is enough to show a truncation."""
    files: dict[str, Path] = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.is_file():
            raise UserError(_missing(folder, name))
        try:
            with safe_open(path, framework="numpy") as shard:
                files.update(dict.fromkeys(shard.keys(), path))
        except SafetensorError as error:
            raise UserError(
                f"{path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). "
                f"Delete {path.resolve()} and download it again. In a git clone, run git lfs pull."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Check its permissions.") from error
    return files


def count_parameters(folder: Path) -> int:
    count = 0
    for path in set(locate_tensors(folder).values()):
        with safe_open(path, framework="numpy") as shard:
            names = shard.keys()
            count += sum(math.prod(shard.get_slice(name).get_shape()) for name in names)
    return count


def _missing(folder: Path, name: str) -> str:
    if name == SINGLE_FILE:
        return (
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights "
            "are read: finish the download, or convert the model with save_pretrained."
        )
    return f"The shard {name}, which {INDEX_FILE} lists, is missing from {folder}. Download it."
