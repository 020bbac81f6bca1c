"""What sets each family apart. `decoder.py` has what they share."""

from typing import NamedTuple

import msgspec

from kvplane.dataplane.models.families.decoder import Decoder
from kvplane.dataplane.models.families.fields import Fields, without_nulls
from kvplane.dataplane.models.families.gemma import Gemma3, Gemma4, Gemma4Unified
from kvplane.dataplane.models.families.glm import Glm4Moe
from kvplane.dataplane.models.families.gpt_oss import GptOss
from kvplane.dataplane.models.families.granite import Granite, GraniteHybrid, GraniteMoe
from kvplane.dataplane.models.families.llama import Llama, SmolLM3, SmolVlm
from kvplane.dataplane.models.families.mistral import Mistral
from kvplane.dataplane.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from kvplane.dataplane.models.families.qwen3_5 import Qwen35, Qwen35Moe
from kvplane.dataplane.models.vision.config import (
    Gemma3Vision,
    Gemma4UnifiedVision,
    Gemma4Vision,
    Qwen35Vision,
    SmolVlmVision,
    Vision,
)

_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads", "head_dim")
"""These override a default: `"sliding_window": null` means that there is no window."""

_OF_THE_WHOLE = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
"""What a multimodal config settles for its text model."""


class Family(NamedTuple):
    architecture: str
    decoder: type[Decoder]
    vision: type[Vision] | None = None  # With one, the decoder is the `text_config`.

    def read(self, given: Fields) -> Decoder:
        if self.vision:
            outer = without_nulls({name: given.get(name) for name in _OF_THE_WHOLE})
            given = (given.get("text_config") or {}) | outer
        fields = without_nulls(given) | {
            name: given[name] for name in _MEANINGFUL_NULLS if name in given
        }
        for name in self.decoder.ignores:
            fields.pop(name, None)
        return msgspec.convert(fields, self.decoder)


FAMILIES = {
    "llama": Family("LlamaForCausalLM", Llama),
    "smollm3": Family("SmolLM3ForCausalLM", SmolLM3),
    "idefics3": Family("Idefics3ForConditionalGeneration", SmolVlm, SmolVlmVision),
    "smolvlm": Family("SmolVLMForConditionalGeneration", SmolVlm, SmolVlmVision),
    "mistral": Family("MistralForCausalLM", Mistral),
    "qwen2": Family("Qwen2ForCausalLM", Qwen2),
    "qwen3": Family("Qwen3ForCausalLM", Qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", Qwen3Moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", Qwen35),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", Qwen35, Qwen35Vision),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", Qwen35Moe),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", Qwen35Moe, Qwen35Vision),
    "gemma3_text": Family("Gemma3ForCausalLM", Gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration", Gemma3, Gemma3Vision),
    "gemma4_text": Family("Gemma4ForCausalLM", Gemma4),
    "gemma4": Family("Gemma4ForConditionalGeneration", Gemma4, Gemma4Vision),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", Gemma4Unified),
    "gemma4_unified": Family(
        "Gemma4UnifiedForConditionalGeneration", Gemma4Unified, Gemma4UnifiedVision
    ),
    "granite": Family("GraniteForCausalLM", Granite),
    "granitemoe": Family("GraniteMoeForCausalLM", GraniteMoe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", GraniteHybrid),
    "gpt_oss": Family("GptOssForCausalLM", GptOss),
    "glm4_moe": Family("Glm4MoeForCausalLM", Glm4Moe),
}
"""By `model_type`."""
