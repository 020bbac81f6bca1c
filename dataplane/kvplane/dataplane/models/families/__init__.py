"""What sets each family apart. `decoder.py` has what they share."""

from typing import NamedTuple

import msgspec

from kvplane.dataplane.models.families.decoder import Decoder
from kvplane.dataplane.models.families.fields import Fields, without_nulls
from kvplane.dataplane.models.families.gemma import Gemma3, Gemma4, Gemma4Unified
from kvplane.dataplane.models.families.glm import Glm4Moe
from kvplane.dataplane.models.families.gpt_oss import GptOss
from kvplane.dataplane.models.families.granite import Granite, GraniteHybrid, GraniteMoe
from kvplane.dataplane.models.families.llama import Llama, SmolLM3
from kvplane.dataplane.models.families.mistral import Mistral
from kvplane.dataplane.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from kvplane.dataplane.models.families.qwen3_5 import Qwen35, Qwen35Moe

_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads", "head_dim")
"""These override a default: `"sliding_window": null` means that there is no window."""

_OF_THE_WHOLE = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
"""What a multimodal config settles for its text model."""


class Family(NamedTuple):
    architecture: str
    decoder: type[Decoder]
    multimodal: bool = False  # Only the text model runs.

    def read(self, given: Fields) -> Decoder:
        if self.multimodal:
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
    "mistral": Family("MistralForCausalLM", Mistral),
    "qwen2": Family("Qwen2ForCausalLM", Qwen2),
    "qwen3": Family("Qwen3ForCausalLM", Qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", Qwen3Moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", Qwen35),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", Qwen35, multimodal=True),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", Qwen35Moe),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", Qwen35Moe, multimodal=True),
    "gemma3_text": Family("Gemma3ForCausalLM", Gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration", Gemma3, multimodal=True),
    "gemma4_text": Family("Gemma4ForCausalLM", Gemma4),
    "gemma4": Family("Gemma4ForConditionalGeneration", Gemma4, multimodal=True),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", Gemma4Unified),
    "gemma4_unified": Family(
        "Gemma4UnifiedForConditionalGeneration", Gemma4Unified, multimodal=True
    ),
    "granite": Family("GraniteForCausalLM", Granite),
    "granitemoe": Family("GraniteMoeForCausalLM", GraniteMoe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", GraniteHybrid),
    "gpt_oss": Family("GptOssForCausalLM", GptOss),
    "glm4_moe": Family("Glm4MoeForCausalLM", Glm4Moe),
}
"""By `model_type`."""
