"""What the configs of all quantisation methods come down to: a scheme for each module."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase

from kvplane.common.errors import UserError
from kvplane.dataplane.models.blocks.cuts import Cuts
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

    names: tuple[str, ...]  # its name in a text model, and any that a multimodal model gives it

    @property
    def is_embedding(self) -> bool:
        return self.names[0] == "model.embed_tokens"

    @property
    def is_head(self) -> bool:
        return self.names[0] == "lm_head"

    @property
    def is_of_a_layer(self) -> bool:
        return not (self.is_embedding or self.is_head)

    def matches(self, regex: str) -> bool:
        return any(re.match(regex, name) for name in self.names)

    def is_among(self, patterns: Iterable[str] | None) -> bool:
        """A pattern is some whole parts of a dotted name, or has wildcards."""
        return any(
            f".{pattern.strip('.')}." in f".{name}." or fnmatchcase(name, pattern)
            for pattern in patterns or ()
            for name in self.names
        )


Rule = Callable[[Module], Scheme | None]
"""None for a module that is left in 16 bits."""


def modules(tensors: Cuts, *, multimodal: bool = False) -> dict[str, Module]:
    """Every matrix, by its weight's name."""
    names = [name.removesuffix(".weight") for name, cut in tensors.items() if len(cut.shape) == 2]
    found = {}
    for name in (*names, "lm_head"):
        nested = f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
        found[f"{name}.weight"] = Module((name, *nested) if multimodal else (name,))
    return found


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
