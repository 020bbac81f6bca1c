"""From flags and the model's folder to what the API does by default."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvplane.app.settings.api import ApiOptions
from kvplane.common.errors import UserError
from kvplane.common.reading import read_json, read_text
from kvplane.dataplane.frontend.settings import ApiSettings, SamplingDefaults
from kvplane.dataplane.frontend.validation import RANGES
from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.images.processors import has_processor, load_processor

log = logging.getLogger(__name__)

_NEUTRAL = vars(SamplingDefaults())
_USUAL_IMAGES = ImageOptions()


def api_settings_for(
    options: ApiOptions, folder: Path, images: ImageOptions = _USUAL_IMAGES
) -> ApiSettings:
    source = options.generation_config
    chosen = {} if source in ("auto", "vllm") else _read(Path(source).expanduser())
    chosen |= _overrides(options.override_generation_config or {})
    defaults = _defaults((_of_model(folder) if source == "auto" else {}) | chosen)
    changed = {name: value for name, value in vars(defaults).items() if value != _NEUTRAL[name]}
    if changed:
        log.info("Requests default to %s", changed)
    sees = images.wanted and has_processor(folder)
    return replace(
        _with_paired_parsers(options.base),
        other_model_names=options.served_model_name[1:],
        defaults=defaults,
        most_new_tokens=defaults.max_new_tokens if "max_new_tokens" in chosen else None,
        images=images,
        image_processor=load_processor(folder, images) if sees else None,
    )


def _with_paired_parsers(settings: ApiSettings) -> ApiSettings:
    """In gpt-oss's format, thoughts and calls are messages of one kind, and are read together."""
    harmony = {"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"}
    given = {name: value for name in harmony if (value := getattr(settings, name))}
    if given.items().isdisjoint(harmony.items()):
        return settings
    if not given.items() <= harmony.items():
        raise UserError(
            "--reasoning-parser openai_gptoss and --tool-call-parser openai go only with each "
            "other. Give both, or either alone."
        )
    return replace(settings, reasoning_parser="openai_gptoss", tool_call_parser="openai")


def _of_model(folder: Path) -> dict[str, Any]:
    return _read(folder) if (folder / "generation_config.json").exists() else {}


def _read(place: Path) -> dict[str, Any]:
    path = place if place.is_file() else place / "generation_config.json"
    fields = read_json(path)
    if not isinstance(fields, dict):
        raise UserError(f"{path} is not a JSON object. Restore it.")
    return {name: fields[name] for name in _NEUTRAL if fields.get(name) is not None}


def _overrides(fields: dict[str, Any]) -> dict[str, Any]:
    if unknown := fields.keys() - _NEUTRAL:
        raise UserError(
            f"--override-generation-config cannot set {min(unknown)}. "
            f"Choose from {', '.join(_NEUTRAL)}."
        )
    return fields


def _defaults(fields: dict[str, Any]) -> SamplingDefaults:
    cure = "Correct it with --override-generation-config, or use --generation-config vllm."
    try:
        defaults = msgspec.convert(fields, SamplingDefaults, strict=False)  # takes 20.0 for 20
    except msgspec.ValidationError as error:
        raise UserError(f"The generation config is not valid: {error}. {cure}") from None
    for name, value in vars(defaults).items():
        least, most = RANGES["max_tokens" if name == "max_new_tokens" else name]
        if value is not None and (not least <= value <= most or (name, value) == ("top_p", 0)):
            raise UserError(
                f"The generation config's {name} is {value}, which no request may have. {cure}"
            )
    return defaults


def chat_template(options: ApiOptions) -> str | None:
    given = options.chat_template
    if given is None or "{{" in given or "{%" in given:
        return given
    path = Path(given).expanduser()
    text = read_text(path)
    if "{{" not in text:
        raise UserError(f"{path} is not a chat template: it prints nothing. Name a Jinja file.")
    return text
