"""Reads a checkpoint one tensor at a time, so that no second copy of the weights builds up.

Where config.json and the tensors disagree, the model is the one that transformers would load.
But a weight that transformers would make up, other than a bias of zeros, is an error.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from tqdm import tqdm

from kvplane.common.errors import UserError
from kvplane.common.words import counted
from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.cuts import Cut, of_first_expert
from kvplane.dataplane.models.config import LAYERS, ModelConfig
from kvplane.dataplane.models.gguf.table import is_gguf
from kvplane.dataplane.models.gguf.weights import gguf_weights
from kvplane.dataplane.models.weights.rounding import Rounded
from kvplane.dataplane.models.weights.safetensors_weights import safetensors_weights
from kvplane.dataplane.models.weights.shard import EMBEDDINGS, HEAD, Shard
from kvplane.dataplane.models.weights.stored import Checkpoint, StoredWeight
from kvplane.kernels.host import release_freed_memory
from kvplane.kernels.weights import Weight, as_tensor, joined, row_slices

log = logging.getLogger(__name__)

ReadTensor = Callable[[str, tuple[int, ...]], Weight]
"""Gives a worker's part of the tensor of a name, which must have the given shape.

Matrices and biases have the model's dtype. Any other tensor may be float32, which loses nothing.
"""

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_HOST = torch.device("cpu")
_BYTES_BETWEEN_RELEASES = 2**22


def stored_weights(folder: Path, config: ModelConfig) -> Checkpoint:
    """Only the files' headers are read."""
    return gguf_weights(folder) if is_gguf(folder) else safetensors_weights(folder, config)


def as_stored(config: ModelConfig, folder: Path, *, quiet: bool = False) -> ModelConfig:
    """The config, with what only the tensors can tell."""
    stored = _with_embeddings(stored_weights(folder, config), config)
    # Fine-tuning often trains a head apart, and leaves `tie_word_embeddings` as it was.
    both = config.tie_word_embeddings and {EMBEDDINGS, HEAD} <= stored.keys()
    untied = both and not _equal(stored[EMBEDDINGS], stored[HEAD])
    names = (name for name in (HEAD, *config.distinct_tensors()) if name in stored)
    formats = {name: format for name in names if (format := stored[name].format)}
    if not quiet:
        if untied:
            log.warning(
                "config.json ties %s to the embeddings, but it differs, so both are used", HEAD
            )
        plain = [name for name in config.formats if name in stored and name not in formats]
        _warn(plain, "config.json quantises %s that the weights have in floats, such as %s")
    return msgspec.structs.replace(
        config,
        tie_word_embeddings=config.tie_word_embeddings and not untied,
        formats=formats,
        kv_scales=_kv_scales(stored, len(config.layers)),
    )


@contextmanager
def open_checkpoint(
    folder: Path, shard: Shard, dtype: torch.dtype, device: torch.device = _HOST
) -> Iterator[ReadTensor]:
    """The device rounds any weight that is stored in floats, though the config gives a format."""
    stored = _with_embeddings(stored_weights(folder, shard.whole), shard.whole)
    cuts = shard.cuts
    zeros = [name for name in cuts if name.endswith(".bias") and name not in stored]
    for name, cut in cuts.items():
        if name not in zeros:
            _check(folder, name, stored.get(name), cut)
    for name in cuts:
        if (format := shard.whole.format_of(name)) and stored[name].format is None:
            stored[name] = Rounded(stored[name], format, device)
    if shard.worker == 0:
        _warn(zeros, "config.json calls for %s that the weights lack, such as %s. Each is zero")
        _warn(
            _unused(stored, shard),
            "The weights have %s that config.json has no use for, such as %s",
        )
        unlike = list(shard.dequantised)
        _warn(unlike, "Gate and up differ in format, so %s will be dequantised, such as %s")

    sizes = shard.sizes(dtype.itemsize)
    unreleased = 0

    def read(name: str, shape: tuple[int, ...]) -> Weight:
        nonlocal unreleased
        size = sizes[of_first_expert(name)]
        if unreleased + size >= _BYTES_BETWEEN_RELEASES:
            release_freed_memory()  # or the copies made on the way to the back end build up
            unreleased = 0
        unreleased += size
        weight: Weight
        if name in zeros:
            weight = torch.zeros(shape, dtype=dtype)
        else:
            of_a_product = len(shape) == 2 or name.endswith(".bias")
            read_as = dtype if of_a_product else torch.float32
            weight = joined([stored[name].read(piece, read_as) for piece in cuts[name].pieces])
        assert weight.shape == shape
        progress.update(size)
        return weight

    total = shard.weight_bytes(dtype.itemsize)
    quiet = True if shard.worker else None  # None draws on a terminal only, and so spoils no log
    with tqdm(
        total=total, desc="Loading weights", unit="B", unit_scale=True, disable=quiet
    ) as progress:
        yield read


def _with_embeddings(stored: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Of tied weights, either name may be the one that was saved."""
    tied = config.tie_word_embeddings and HEAD in stored
    return {EMBEDDINGS: stored[HEAD]} | stored if tied else stored


def _kv_scales(stored: Checkpoint, layers: int) -> tuple[tuple[float, float], ...]:
    """Of scales by head, the largest suits all. One that was never calibrated counts as 1."""

    def scale(name: str) -> float:
        if name not in stored:
            return 1.0
        weight = stored[name]
        largest = (
            as_tensor(weight.read(tuple(map(range, weight.shape)), torch.float32)).max().item()
        )
        return largest if 0 < largest < math.inf else 1.0

    names = (f"model.layers.{layer}.self_attn" for layer in range(layers))
    return tuple((scale(f"{name}.k_scale"), scale(f"{name}.v_scale")) for name in names)


def _equal(one: StoredWeight, other: StoredWeight) -> bool:
    if one is other:
        return True
    if one.shape != other.shape or len(one.shape) != 2:
        return False
    rows, columns = map(range, one.shape)

    def equal_in(part: slice) -> bool:
        both = (as_tensor(w.read((rows[part], columns), torch.float32)) for w in (one, other))
        return torch.equal(*both)

    return all(map(equal_in, row_slices(*one.shape)))


def _unused(stored: Checkpoint, shard: Shard) -> list[str]:
    """Tensors of the layers that the model does not read, but for those that files often have."""
    layers = shard.whole.layers
    # Multi-token prediction adds layers, each with a norm of the next token's embedding.
    harmless = [name.removesuffix("enorm.weight") for name in stored if ".enorm." in name]
    for index, layer in enumerate(layers):
        if isinstance(layer.mixer, Attention) and layer.mixer.borrows:
            harmless += [f"{LAYERS}{index}.self_attn.{start}" for start in ("k_", "v_")]
    return [
        name
        for name in stored
        if name.startswith(LAYERS)
        and name not in shard.cuts
        and not name.startswith(tuple(harmless))
        and not name.endswith((".k_scale", ".v_scale"))
        and "rotary_emb" not in name  # RoPE's frequencies follow from the config.
    ]


def _warn(names: list[str], message: str) -> None:
    if names:
        log.warning(message, counted(len(names), "tensor"), min(names))


def _check(folder: Path, name: str, stored: StoredWeight | None, cut: Cut) -> None:
    cure = "Take the config and the weights from the same model."
    if stored is None:
        if name == HEAD:
            cure += """ If its head is its embeddings, set "tie_word_embeddings" to true."""
        raise UserError(f"The weights in {folder} lack {name}, which config.json calls for. {cure}")
    if stored.shape != cut.shape:
        raise UserError(
            f"{name} has shape {stored.shape}, but config.json calls for {cut.shape}. {cure}"
        )
