"""Whether a model takes images, as far as its small files and the flags tell.

A model that cannot is still served for text, with the reason for whoever sends it an image.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from kvplane.common.errors import UserError
from kvplane.dataplane.images.processors import PROCESSOR_FILES, has_processor, load_processor
from kvplane.dataplane.models.config import ModelConfig, read_fields
from kvplane.dataplane.models.families import FAMILIES
from kvplane.dataplane.models.gguf.table import is_gguf
from kvplane.dataplane.runner.options import ModelOptions

THROUGH_TRANSFORMERS = (
    "It runs through transformers, which is for text only. For images, choose Gemma 3 or 4, "
    "Qwen3.5 or SmolVLM, without --model-impl transformers."
)


def with_vision(config: ModelConfig, folder: Path, options: ModelOptions) -> ModelConfig:
    given, _ = read_fields(folder, options.hf_overrides)
    kind = FAMILIES[given["model_type"]].vision
    if is_gguf(folder):
        return config.text_only(
            "It is a GGUF file, which is read for text only. For images, choose safetensors."
        )
    if kind is None or given.get("vision_config") is None:
        return config
    if not options.images.wanted:
        return config.text_only(
            "Images are turned off, by --language-model-only or --limit-mm-per-prompt."
        )
    if not has_processor(folder):
        return config.text_only(
            f"It has neither {' nor '.join(PROCESSOR_FILES)}. Add the model's own to its folder."
        )
    try:
        vision = kind.read(given, text_size=config.hidden_size)
        most_tokens = load_processor(folder, options.images).most_span_tokens
    except (msgspec.ValidationError, TypeError) as error:
        return config.text_only(f"Its vision_config is not valid: {error}. Restore config.json.")
    except UserError as error:
        if options.images.mm_processor_kwargs:
            raise
        return config.text_only(str(error))
    return replace(config, vision=replace(vision, most_tokens=most_tokens))
