"""Finds a model's processor. That imports neither transformers nor Pillow, but using it does."""

from pathlib import Path

from kvplane.common.errors import UserError
from kvplane.dataplane.images.families import Gemma3, Gemma4, Qwen, SmolVlm
from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.images.processor import Json, Processor
from kvplane.dataplane.models.json_files import read_json

_OF_IMAGES = "preprocessor_config.json"
_OF_WHOLE = "processor_config.json"  # since transformers 5, it holds the other too
PROCESSOR_FILES = [_OF_IMAGES, _OF_WHOLE]

_FAMILIES: dict[str, type[Processor]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "idefics3": SmolVlm,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": SmolVlm,
}


def family_of(folder: Path) -> type[Processor] | None:
    return _FAMILIES.get(str(_read(folder / "config.json").get("model_type")))


def has_processor(folder: Path) -> bool:
    return bool(family_of(folder) and _settings(folder))


def load_processor(folder: Path, options: ImageOptions) -> Processor:
    family = family_of(folder)
    if not (family and (settings := _settings(folder))):
        raise UserError(
            f"{folder} has no image processor. Add the model's {_OF_IMAGES}, or give "
            "--language-model-only."
        )
    tuning = {name: value for name, value in options.tuning.items() if name in family.tunable}
    try:
        processor = family(settings, _read(folder / _OF_WHOLE), tuning)
        if processor.most_span_tokens < 1:
            raise ValueError("an image would have no tokens")
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise unusable(error) from None
    return processor


def unusable(cause: object) -> UserError:
    return UserError(
        f"The model's image processor cannot be used: {str(cause).rstrip('.')}. Correct "
        f"--mm-processor-kwargs or {_OF_IMAGES}, or give --language-model-only."
    )


def _settings(folder: Path) -> Json:
    return _read(folder / _OF_WHOLE).get("image_processor") or _read(folder / _OF_IMAGES)


def _read(path: Path) -> Json:
    return read_json(path) if path.is_file() else {}
