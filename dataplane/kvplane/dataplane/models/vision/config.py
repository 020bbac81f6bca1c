"""What a model needs for images: its tower's size and inputs, and how its text model treats them.

A tower is transformers' vision model with its projector. A family here is the fields of
`vision_config`, with transformers' names and defaults, and a few from the rest of config.json.
"""

import math
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.models.blocks.attention import Size
from kvplane.dataplane.protocol.images import CHANNELS, Array, ImageSpan

PIXELS = "pixel_values"
POSITIONS = "image_position_ids"
PATCH_GRID = "image_grid_thw"

Count = Annotated[int, msgspec.Meta(ge=0)]
Fields = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


class Transformer(NamedTuple):
    """A tower's layers."""

    layers: int
    hidden: int
    inner: int
    mlp_matrices: int = 2

    @property
    def parameters(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + self.mlp_matrices * self.inner)

    @property
    def floats_per_patch(self) -> int:
        """At the peak of a layer. Attention makes no matrix of scores."""
        return 12 * self.hidden + (self.mlp_matrices + 1) * self.inner


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    outer: ClassVar[tuple[str, ...]] = ()  # its fields that stand outside `vision_config`

    given: Fields  # config.json, for transformers
    text_size: int  # the hidden size of the text model
    most_tokens: int = 0  # of one span, which the processor settles

    @classmethod
    def read(cls, given: Fields, text_size: int) -> Self:
        fields = (given.get("vision_config") or {}) | {name: given.get(name) for name in cls.outer}
        fields |= cls.of_text(given) | {"given": given, "text_size": text_size}
        return msgspec.convert({name: it for name, it in fields.items() if it is not None}, cls)

    @classmethod
    def of_text(cls, given: Fields) -> Fields:
        """Its fields that `text_config` has."""
        return {}

    # The text model

    @property
    def stand_in_token(self) -> int:
        """What a table of per-layer embeddings looks up for an image's token."""
        return 0

    @property
    def whole_spans(self) -> bool:
        """Whether a chunk that reaches into a span must run to its end."""
        return self.is_bidirectional(window=1)

    def is_bidirectional(self, window: int) -> bool:
        """Whether a layer with such a window lets a span's tokens see all of that span."""
        return False

    def rotary_axes(self, frequencies: int) -> tuple[int, ...]:
        """Which of time, row and column turns each frequency, if positions follow the grid."""
        return ()

    # The tower

    @property
    def parameters(self) -> int:
        """Without biases and norms, which are under 1% of them."""
        raise NotImplementedError

    @property
    def floats_per_token(self) -> int:
        """An upper estimate of a call's activations."""
        raise NotImplementedError

    def shapes(self, tokens: int) -> Shapes:
        """Of the inputs of a span of so many tokens."""
        raise NotImplementedError

    def blank(self, tokens: int) -> ImageSpan:
        """A span to measure a call with."""
        pixels = Array.of(np.zeros(self.shapes(tokens)[PIXELS], np.float32))
        return ImageSpan(start=0, length=tokens, digest=b"", inputs={PIXELS: pixels})

    def fault(self, span: ImageSpan) -> str:
        """Why the tower cannot take the span, or nothing. A gateway may have made it."""
        if span.length < 1:
            return "An image has no tokens."
        for name, shape in self.shapes(span.length).items():
            given = span.inputs.get(name)
            if given is None:
                return f"An image lacks {name}, which this model needs."
            if given.shape != shape:
                return (
                    f"An image of {span.length} tokens has {name} of shape {list(given.shape)}, "
                    f"but this model needs {list(shape)}."
                )
        return self.layout_fault(span)

    def layout_fault(self, span: ImageSpan) -> str:
        """The same, for a span whose inputs have the right shapes."""
        return "An image has a grid, which this model does not use." if span.grid else ""


class _Squares(Vision, frozen=True, kw_only=True):
    """A span is a square of pixels, of a fixed size."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    image_size: Size = 224
    patch_size: Size = 16

    @property
    def span_tokens(self) -> int:
        raise NotImplementedError

    @property
    def projector_inputs(self) -> int:
        raise NotImplementedError

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def transformer(self) -> Transformer:
        return Transformer(self.num_hidden_layers, self.hidden_size, self.intermediate_size)

    @property
    def parameters(self) -> int:
        embeddings = (CHANNELS * self.patch_size**2 + self.patches) * self.hidden_size
        return embeddings + self.transformer.parameters + self.projector_inputs * self.text_size

    @property
    def floats_per_token(self) -> int:
        per_patch = self.transformer.floats_per_patch + CHANNELS * self.patch_size**2
        return math.ceil(self.patches / self.span_tokens) * per_patch

    def shapes(self, tokens: int) -> Shapes:
        return {PIXELS: (CHANNELS, self.image_size, self.image_size)}

    def layout_fault(self, span: ImageSpan) -> str:
        if span.length != self.span_tokens:
            return f"An image has {span.length} tokens, but this model makes {self.span_tokens}."
        return super().layout_fault(span)


class Gemma3Vision(_Squares, frozen=True, kw_only=True):
    outer = ("mm_tokens_per_image",)

    mm_tokens_per_image: Size = 256

    def is_bidirectional(self, window: int) -> bool:
        return True

    @property
    def span_tokens(self) -> int:
        return self.mm_tokens_per_image

    @property
    def projector_inputs(self) -> int:
        return self.hidden_size


class SmolVlmVision(_Squares, frozen=True, kw_only=True):
    outer = ("scale_factor",)

    hidden_size: Size = 1152
    patch_size: Size = 32
    scale_factor: Size = 2

    @property
    def span_tokens(self) -> int:
        return self.patches // self.scale_factor**2

    @property
    def projector_inputs(self) -> int:
        return self.hidden_size * self.scale_factor**2


class _Gemma4Patches(Vision, frozen=True, kw_only=True):
    """A span is a picture's patches, row by row, each with its column and row."""

    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    pad_token_id: Count = 0
    bidirectional: bool = False

    @property
    def stand_in_token(self) -> int:
        return self.pad_token_id

    def is_bidirectional(self, window: int) -> bool:
        """As in Google's code and vLLM. For the 12B, transformers' `forward` has an older mask."""
        return self.bidirectional and window != FULL_ATTENTION

    @property
    def longest_side(self) -> int:
        """In patches."""
        raise NotImplementedError

    def shapes(self, tokens: int) -> Shapes:
        patches = tokens * self.pooling_kernel_size**2
        return {PIXELS: (patches, CHANNELS * self.patch_size**2), POSITIONS: (patches, 2)}

    def blank(self, tokens: int) -> ImageSpan:
        span = super().blank(tokens)
        rows, columns = (side * self.pooling_kernel_size for side in _squarest(tokens))
        return replace(span, inputs=span.inputs | {POSITIONS: Array.of(_places(rows, columns))})

    def layout_fault(self, span: ImageSpan) -> str:
        """On a GPU, a position outside the tower's table would end the process."""
        positions = span.inputs[POSITIONS].numpy()
        columns = int(np.count_nonzero(positions[:, 1] == 0)) or 1
        rows = len(positions) // columns
        in_order = np.array_equal(positions, _places(rows, columns))
        kernel = self.pooling_kernel_size
        if not in_order or rows % kernel or columns % kernel:
            return f"An image's {POSITIONS} are not a grid of {kernel} by {kernel} patches."
        if max(rows, columns) > self.longest_side:
            return f"An image has a side of more than {self.longest_side} patches."
        return super().layout_fault(span)


class Gemma4Vision(_Gemma4Patches, frozen=True, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    position_embedding_size: Size = 10_240

    @classmethod
    def of_text(cls, given: Fields) -> Fields:
        return _of_gemma4_text(given, bidirectional_by_default=None)

    @property
    def longest_side(self) -> int:
        return self.position_embedding_size

    @property
    def transformer(self) -> Transformer:
        return Transformer(
            self.num_hidden_layers, self.hidden_size, self.intermediate_size, mlp_matrices=3
        )

    @property
    def parameters(self) -> int:
        rows = CHANNELS * self.patch_size**2 + 2 * self.position_embedding_size + self.text_size
        return rows * self.hidden_size + self.transformer.parameters

    @property
    def floats_per_token(self) -> int:
        pooling = 4 * self.most_tokens  # a weight for each pair of patch and token
        per_patch = self.transformer.floats_per_patch + CHANNELS * self.patch_size**2 + pooling
        return self.pooling_kernel_size**2 * per_patch


class Gemma4UnifiedVision(_Gemma4Patches, frozen=True, kw_only=True):
    """It has no layers: a token is a projection of its pixels."""

    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120

    @classmethod
    def of_text(cls, given: Fields) -> Fields:
        return _of_gemma4_text(given, bidirectional_by_default="vision")

    @property
    def longest_side(self) -> int:
        return self.mm_posemb_size * self.pooling_kernel_size

    @property
    def values_per_token(self) -> int:
        return CHANNELS * (self.patch_size * self.pooling_kernel_size) ** 2

    @property
    def parameters(self) -> int:
        rows = self.values_per_token + 2 * self.mm_posemb_size + self.text_size
        return rows * self.mm_embed_dim

    @property
    def floats_per_token(self) -> int:
        return 4 * self.values_per_token + 8 * self.mm_embed_dim


def _of_gemma4_text(given: Fields, bidirectional_by_default: str | None) -> Fields:
    text = given.get("text_config") or {}
    attention = text.get("use_bidirectional_attention", bidirectional_by_default)
    return {"pad_token_id": text.get("pad_token_id"), "bidirectional": attention == "vision"}


class Qwen35Vision(Vision, frozen=True, kw_only=True):
    """A span is a picture's patches, and its tokens' positions follow their rows and columns."""

    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    patch_size: Size = 16
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    num_position_embeddings: Size = 2304
    mrope_section: tuple[Count, Count, Count] = (11, 11, 10)

    @classmethod
    def of_text(cls, given: Fields) -> Fields:
        text = given.get("text_config") or {}
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        return {"mrope_section": rope.get("mrope_section")}

    def rotary_axes(self, frequencies: int) -> tuple[int, ...]:
        """The axes take turns, until the row's or the column's section is used up."""
        turns = (divmod(index, len(self.mrope_section)) for index in range(frequencies))
        return tuple(axis if turn < self.mrope_section[axis] else 0 for turn, axis in turns)

    @property
    def transformer(self) -> Transformer:
        return Transformer(self.depth, self.hidden_size, self.intermediate_size)

    @property
    def values_per_patch(self) -> int:
        return CHANNELS * self.temporal_patch_size * self.patch_size**2

    @property
    def parameters(self) -> int:
        embeddings = (self.values_per_patch + self.num_position_embeddings) * self.hidden_size
        merged = self.hidden_size * self.spatial_merge_size**2
        return embeddings + self.transformer.parameters + merged * (merged + self.text_size)

    @property
    def floats_per_token(self) -> int:
        per_patch = self.transformer.floats_per_patch + self.values_per_patch
        return self.spatial_merge_size**2 * per_patch

    def shapes(self, tokens: int) -> Shapes:
        patches = tokens * self.spatial_merge_size**2
        return {PIXELS: (patches, self.values_per_patch), PATCH_GRID: (3,)}

    def blank(self, tokens: int) -> ImageSpan:
        span = super().blank(tokens)
        grid = _squarest(tokens)
        patch_grid = Array.of(np.array(self._patch_grid(grid)))
        return replace(span, grid=grid, inputs=span.inputs | {PATCH_GRID: patch_grid})

    def layout_fault(self, span: ImageSpan) -> str:
        if len(span.grid) != 2 or min(span.grid) < 1 or math.prod(span.grid) != span.length:
            return f"An image of {span.length} tokens has the grid {list(span.grid)}."
        needed = self._patch_grid(span.grid)
        if (given := span.inputs[PATCH_GRID].numpy().tolist()) != needed:
            return f"An image has the {PATCH_GRID} {given}, but its tokens call for {needed}."
        return ""

    def _patch_grid(self, grid: tuple[int, ...]) -> list[int]:
        return [1, *(side * self.spatial_merge_size for side in grid)]


def _places(rows: int, columns: int) -> NDArray[np.int64]:
    """The column and the row of each patch."""
    return np.indices((rows, columns), np.int64)[::-1].reshape(2, -1).T


def _squarest(tokens: int) -> tuple[int, int]:
    rows = next(side for side in range(math.isqrt(tokens), 0, -1) if tokens % side == 0)
    return rows, tokens // rows
