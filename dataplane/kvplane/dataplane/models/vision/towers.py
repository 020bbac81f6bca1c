"""transformers' vision models and projectors, put together without the language model.

A tower's attributes have the names that checkpoints give them.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from kvplane.dataplane.models.vision.config import PATCH_GRID, PIXELS, POSITIONS
from kvplane.dataplane.protocol.images import CHANNELS, ImageSpan

Inputs = dict[str, Tensor]
"""Of one span."""


class Tower(nn.Module):
    """`config` is transformers' own, of the whole model."""

    def __init__(self, config: Any) -> None:
        super().__init__()

    def batch_key(self, span: ImageSpan) -> Hashable:
        """Spans with the same key can share a call."""
        return span.length

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        """The embeddings of the spans' tokens, end to end."""
        raise NotImplementedError


class Gemma3Tower(Tower):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__(config)
        config.vision_config.vision_use_head = False  # Nothing reads its output.
        self.vision_tower = _model_of(config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        patches = self.vision_tower(pixel_values=_stacked(spans, PIXELS)).last_hidden_state
        tokens: Tensor = self.multi_modal_projector(patches)
        return tokens.flatten(0, 1)


class SmolVlmTower(Tower):
    """SmolVLM2's classes are Idefics3's under other names."""

    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__(config)
        self.vision_model = _model_of(config.vision_config)
        self.connector = Idefics3Connector(config)  # type: ignore[no-untyped-call]

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        patches = self.vision_model(pixel_values=_stacked(spans, PIXELS)).last_hidden_state
        tokens: Tensor = self.connector(patches)
        return tokens.flatten(0, 1)


class Gemma4Tower(Tower):
    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__(config)
        self.vision_tower = _model_of(config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        pooled = self.vision_tower(
            pixel_values=_stacked(spans, PIXELS), pixel_position_ids=_stacked(spans, POSITIONS)
        )
        tokens: Tensor = self.embed_vision(pooled.last_hidden_state)
        return tokens


class Gemma4UnifiedTower(Tower):
    """It takes Gemma 4's patches, since its own processor, which joins them, needs torchvision."""

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import (
            Gemma4UnifiedVisionEmbedder,
        )

        super().__init__(config)
        self.embed_vision = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        self._patch = config.vision_config.patch_size
        self._kernel = config.vision_config.pooling_kernel_size

    def batch_key(self, span: ImageSpan) -> Hashable:
        return None

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        joined = [self._by_token(span) for span in spans]
        output = self.embed_vision(
            _joined(joined, PIXELS)[None], _joined(joined, POSITIONS)[None], return_dict=True
        )
        tokens: Tensor = output.pooler_output[0]
        return tokens

    def _by_token(self, span: Inputs) -> Inputs:
        """A token is one square of pixels, made of `kernel` by `kernel` patches."""
        kernel = self._kernel
        columns = (int(span[POSITIONS][-1, 0]) + 1) // kernel
        pixels = span[PIXELS].view(-1, kernel, columns, kernel, self._patch, self._patch * CHANNELS)
        corners = span[POSITIONS].view(-1, kernel, columns, kernel, 2)[:, 0, :, 0]
        return {
            PIXELS: pixels.permute(0, 2, 1, 4, 3, 5).flatten(2).flatten(0, 1),
            POSITIONS: corners.flatten(0, 1) // kernel,
        }


class Qwen35Tower(Tower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.visual = _model_of(config.vision_config)

    def batch_key(self, span: ImageSpan) -> Hashable:
        return None

    def forward(self, spans: Sequence[Inputs]) -> Tensor:
        output = self.visual(_joined(spans, PIXELS), grid_thw=_stacked(spans, PATCH_GRID))
        tokens: Tensor = output.pooler_output
        return tokens


TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4_unified": Gemma4UnifiedTower,
    "idefics3": SmolVlmTower,
    "smolvlm": SmolVlmTower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
}
"""By `model_type`."""


def _model_of(config: Any) -> nn.Module:
    model: nn.Module = AutoModel.from_config(  # type: ignore[no-untyped-call]
        config, dtype=torch.float32, attn_implementation="sdpa"
    )
    return model


def _stacked(spans: Sequence[Inputs], name: str) -> Tensor:
    return torch.stack([span[name] for span in spans])


def _joined(spans: Sequence[Inputs], name: str) -> Tensor:
    return torch.cat([span[name] for span in spans])
