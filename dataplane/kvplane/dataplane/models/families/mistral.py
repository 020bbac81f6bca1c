"""Mistral: Llama's layers, all with a sliding window if the config has one."""

from kvplane.dataplane.models.blocks.attention import Size
from kvplane.dataplane.models.families.decoder import Count, Decoder
from kvplane.dataplane.models.families.fields import FULL, SLIDING


class Mistral(Decoder, kw_only=True):
    ignores = ("attention_bias",)

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Count | None = 4096

    def usual_kind(self, index: int) -> str:
        return FULL if self.sliding_window is None else SLIDING
