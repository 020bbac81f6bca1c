"""Which safetensors files hold a model's weights, and whether they are whole."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from kvplane.common.errors import UserError
from kvplane.dataplane.models.json_files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_TEXT_PREFIXES = {
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "language_model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    # A base model is saved without a head, and so without the prefix.
    "embed_tokens": "model.embed_tokens",
    "per_layer_": "model.per_layer_",
    "layers.": "model.layers.",
    "norm.": "model.norm.",
}


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A model with many experts has hundreds of thousands, so they are kept light."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    start: int  # in the file
    nbytes: int
    transposed: bool = False  # whether the file has a matrix by columns


class _Described(msgspec.Struct):
    """A tensor in a file's header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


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


def locate_tensors(folder: Path) -> dict[str, Stored]:
    """Every tensor, by its name in a text model. Reading the headers shows any truncation."""
    tensors: dict[str, Stored] = {}
    for name in shard_names(folder):
        path = folder / name
        if not path.is_file():
            raise UserError(_missing(folder, name))
        try:
            tensors |= {_text_name(tensor.key): tensor for tensor in _tensors_in(path)}
        except SafetensorError as error:
            raise UserError(
                f"{path} is truncated or damaged ({path.stat().st_size:,} bytes; {error}). "
                f"Delete {path.resolve()} and download it again. In a git clone, run git lfs pull."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Check its permissions.") from error
    return tensors


def _tensors_in(path: Path) -> Iterator[Stored]:
    """The library checks the header, but does not tell where a tensor lies.

    To ask it for each tensor would parse the header each time, and experts make headers long.
    """
    with safe_open(path, framework="numpy"), path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    data = 8 + len(header)
    decoder = msgspec.json.Decoder(_Described)
    for key, text in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
        if key != "__metadata__":
            tensor = decoder.decode(text)
            start, end = tensor.data_offsets
            yield Stored(
                path=path,
                key=key,
                shape=tensor.shape,
                dtype=tensor.dtype,
                start=data + start,
                nbytes=end - start,
            )


def _text_name(key: str) -> str:
    """Versions of transformers nest a multimodal model's text part in different ways."""
    for prefix, plain in _TEXT_PREFIXES.items():
        if key.startswith(prefix):
            return plain + key.removeprefix(prefix)
    return key


def _missing(folder: Path, name: str) -> str:
    if name == SINGLE_FILE:
        return (
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights "
            "are read: finish the download, or convert the model with save_pretrained."
        )
    return f"The shard {name}, which {INDEX_FILE} lists, is missing from {folder}. Download it."
