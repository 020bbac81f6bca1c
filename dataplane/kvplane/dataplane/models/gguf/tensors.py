"""The tensors of a model's GGUF files, under the names that transformers gives them."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from gguf import TensorNameMap, get_tensor_name_map

from kvplane.common.errors import UserError
from kvplane.common.words import counted
from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.gguf.architectures import Architecture
from kvplane.dataplane.models.gguf.header import Header
from kvplane.dataplane.models.gguf.table import FLOATS, FORMATS, Entry

_EMBEDDINGS = "token_embd.weight"
_ROPE_FACTORS = "rope_freqs.weight"
_CURE = "Choose another file, or convert the model again with llama.cpp."
_EXPERT = re.compile(
    r"model\.layers\.(?P<layer>\d+)\..*experts\.(?P<index>\d+)\.(?P<matrix>\w+)_proj\.(?P<end>\w+)"
)
_STACK = r"blk.\g<layer>.ffn_\g<matrix>_exps.\g<end>"


class Tensors:
    def __init__(self, headers: Sequence[Header]) -> None:
        self._model = headers[0].name
        self._holders = {name: header for header in headers for name in header.tensors}
        self._infos = {name: header.tensors[name] for name, header in self._holders.items()}

    @property
    def names(self) -> list[str]:
        return list(self._infos)

    @property
    def vocab_size(self) -> int:
        if _EMBEDDINGS not in self._infos:
            raise UserError(f"{self._model} lacks the tensor {_EMBEDDINGS}. {_CURE}")
        return self._infos[_EMBEDDINGS].shape[0]

    @property
    def dtype(self) -> str:
        """Of KV and activations. Beside quantised weights, it is float16, as in llama.cpp."""
        types: Counter[str] = Counter()
        for info in self._infos.values():
            types[info.type] += math.prod(info.shape)
        commonest = max(types, key=types.__getitem__, default="")
        return FLOATS.get(commonest, "float16")

    def require_known_types(self) -> None:
        types = Counter(info.type for info in self._infos.values())
        unknown = [kind for kind, _ in types.most_common() if kind not in FORMATS | FLOATS]
        if not unknown:
            return
        found = " and ".join(f"{counted(types[kind], 'tensor')} of {kind}" for kind in unknown)
        # llama-quantize falls back on other types for such rows, whatever the file is called.
        ragged = any(len(info.shape) > 1 and info.shape[-1] % 256 for info in self._infos.values())
        choices = (
            "Q8_0, Q4_0 or F16 file. Its rows are not all multiples of 256, so its Q4_K and Q5_K "
            "files hold other types too"
            if ragged
            else "Q4_K_M, Q5_K_M, Q6_K or Q8_0 file"
        )
        raise UserError(
            f"{self._model} has {found}, and only {', '.join(FORMATS | FLOATS)} are supported. "
            f"Choose the model's {choices}."
        )

    def rope_factors(self) -> list[float]:
        """Llama 3's scaling. It changes no size, so a file yet to be downloaded does without."""
        header = self._holders.get(_ROPE_FACTORS)
        if header is None or header.path is None:
            return []
        info = self._infos[_ROPE_FACTORS]
        factors = np.fromfile(header.path, "<f4", info.shape[0], offset=info.offset)
        if info.type != "F32" or not (factors > 0).all():
            raise UserError(f"{_ROPE_FACTORS} of {self._model} is not positive F32. {_CURE}")
        return list(factors.tolist())

    def table(self, config: ModelConfig, architecture: Architecture) -> dict[str, Entry]:
        """Raise UserError unless the files have exactly the tensors that the config calls for."""
        table = {}
        unused = self._infos.keys() - {_ROPE_FACTORS} - self._of_drafting_layers(config)
        head_size = config.attentions[0].head_size
        if _ROPE_FACTORS in self._infos:
            self._require_shape(_ROPE_FACTORS, (head_size // 2,))
        names = get_tensor_name_map(architecture.in_library, len(config.layers))
        for name, cut in config.tensors().items():
            expert = _EXPERT.fullmatch(name)
            key = expert.expand(_STACK) if expert else _key_of(name, names)
            if key not in self._infos:
                if name.endswith(".bias"):
                    continue
                raise UserError(f"{self._model} lacks the tensor {key}. {_CURE}")
            unused.discard(key)
            entry = self._entry(key, head_size, architecture)
            if expert:
                mixture = config.layers[int(expert["layer"])].mlp
                assert isinstance(mixture, Mixture)
                self._require_shape(key, (mixture.experts, *cut.shape))
                entry = entry.of_expert(int(expert["index"]))
            else:
                self._require_shape(key, cut.shape)
            if len(cut.shape) == 1 and entry.type in FORMATS:
                raise UserError(
                    f"{key} of {self._model} is in {entry.type}, but only a matrix may be. {_CURE}"
                )
            table[name] = entry
        if unused:  # To leave them out would be to run another model.
            raise UserError(
                f"{self._model} has {counted(len(unused), 'tensor')} that kvplane cannot use in "
                f"this architecture, such as {min(unused)}. {_CURE}"
            )
        return table

    def _of_drafting_layers(self, config: ModelConfig) -> set[str]:
        """Multi-token prediction has layers after the model's own."""
        drafting = {key.partition("nextn.")[0] for key in self._infos if ".nextn." in key}
        drafting -= {f"blk.{layer}." for layer in range(len(config.layers))}
        return {key for key in self._infos if key.startswith(tuple(drafting))}

    def _require_shape(self, key: str, shape: tuple[int, ...]) -> None:
        info = self._infos[key]
        if info.shape != shape:
            raise UserError(
                f"{key} of {self._model} has shape {info.shape}, but the file's metadata calls "
                f"for {shape}. {_CURE}"
            )

    def _entry(self, key: str, head_size: int, architecture: Architecture) -> Entry:
        info = self._infos[key]
        rotated = ".attn_q." in key or ".attn_k." in key
        return Entry(
            path=str(self._holders[key].path or ""),
            name=key,
            offset=info.offset,
            nbytes=info.nbytes,
            shape=info.shape,
            type=info.type,
            interleaved_head=head_size if rotated and architecture.interleaves else 0,
            added=architecture.added_to_norms if key.endswith("norm.weight") else 0.0,
        )


def _key_of(name: str, names: TensorNameMap) -> str:
    """In GGUF every name ends in weight or bias, even that of a bare parameter."""
    name = name.replace(".sinks", ".sinks.weight").replace("correction_bias", "correction.bias")
    key = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert key is not None, name
    return key
