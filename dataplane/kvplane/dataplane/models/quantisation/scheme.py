"""What the configs of all quantisation methods come down to: a scheme for each module."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import combinations

from kvplane.common.errors import UserError
from kvplane.dataplane.models.blocks.cuts import Cuts
from kvplane.dataplane.models.blocks.layer_inputs import TABLE
from kvplane.kernels.formats import SMALLEST_GROUP, Code, Format, Offset


class Packing(Enum):
    """How files arrange a matrix. `weights/packings.py` reads each."""

    BY_ROWS = "by rows"  # as fp8, ModelOpt and compressed-tensors have it
    AWQ = "AWQ"
    GPTQ = "GPTQ"  # with 1 taken from each zero point
    GPTQMODEL = "GPTQModel"  # The same, but a zero point of 0 borrows from the next in its word.
    GPTQ_V2 = "GPTQ v2"


@dataclass(frozen=True)
class Scheme:
    format: Format  # with the scales' usual dtype, since only the files know theirs
    packing: Packing = Packing.BY_ROWS
    block_rows: int = 1  # that share a scale in the files


@dataclass(frozen=True)
class Module:
    """A matrix of the model, without `.weight`."""

    names: tuple[str, ...]  # its name in a text model, then any other that a config may use
    delicate: bool = False

    @property
    def is_embedding(self) -> bool:
        return self.names[0].startswith("model.embed_tokens")

    @property
    def is_head(self) -> bool:
        return self.names[0] == "lm_head"

    @property
    def is_of_a_layer(self) -> bool:
        return not (self.is_embedding or self.is_head)

    @property
    def is_expert(self) -> bool:
        return ".experts." in self.names[0]

    def matches(self, regex: str) -> bool:
        return any(map(_compiled(regex).match, self.names))


_compiled = cache(re.compile)  # A config may have more regexes than `re` remembers.


class Patterns:
    """Each is some whole parts of a dotted name, or has wildcards. There may be thousands."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._parts = {pattern.strip(".") for pattern in patterns}
        wild = (pattern for pattern in self._parts if any(sign in pattern for sign in "*?["))
        regexes = [fnmatch.translate(pattern + below) for pattern in wild for below in ("", ".*")]
        self._wild = re.compile("|".join(regexes) or "(?!)")

    def __contains__(self, module: Module) -> bool:
        return any(map(self._has, module.names))

    def _has(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return not self._parts.isdisjoint(runs) or self._wild.match(name) is not None


Rule = Callable[[Module], Scheme | None]
"""None for a module that is left in 16 bits."""


def modules(tensors: Cuts, *, multimodal: bool = False) -> dict[str, Module]:
    """Each matrix of a config's distinct tensors, and the head, by its weight's name."""
    return {"lm_head.weight": Module(_names("lm_head", multimodal))} | {
        name: Module(_names(name.removesuffix(".weight"), multimodal), cut.delicate)
        for name, cut in tensors.items()
        if len(cut.shape) == 2
    }


def _names(name: str, multimodal: bool) -> tuple[str, ...]:
    names = [name]
    if name.startswith(f"{TABLE}."):
        names = [TABLE]
    holder, experts, matrix = name.partition(".experts.0.")
    if experts:  # Files may stack them.
        stack = "down_proj" if matrix == "down_proj" else "gate_up_proj"
        names += [f"{holder}.experts", f"{holder}.experts.{stack}"]
        if holder.endswith("block_sparse_moe"):
            names += [f"{holder}.{'output' if matrix == 'down_proj' else 'input'}_linear"]
    if multimodal:
        names += [
            nested
            for each in names
            for nested in (
                f"language_model.{each}",
                each.replace("model.", "model.language_model.", 1),
                each.replace("model.", "model.text_model.", 1),
            )
        ]
    return tuple(names)


def unsupported(what: str, supported: str) -> UserError:
    return UserError(f"{what} is not supported. Choose a checkpoint with {supported}.")


def group_of(method: str, size: int) -> int:
    """Configs give -1 for a whole row."""
    if size != -1 and (size <= 0 or size % SMALLEST_GROUP):
        raise unsupported(f"{method} in groups of {size}", f"a multiple of {SMALLEST_GROUP}")
    return max(size, 0)


def integers(method: str, bits: int, group_size: int, *, symmetric: bool) -> Format:
    if bits not in (4, 8):
        raise unsupported(f"{method} with weights of {bits} bits", "4 or 8")
    group = group_of(method, group_size)
    return Format(
        code=Code(f"int{bits}"),
        group=group,
        scale_dtype="float16" if group else "float32",
        offset=Offset.NONE if symmetric else Offset.ZERO_POINT,
    )


def fp8_blocks(method: str, rows: int, columns: int) -> Scheme:
    return Scheme(Format(Code.FP8, group_of(method, columns)), block_rows=rows)
