"""Whether a model takes images, and how they are processed. The names are those of the flags."""

from dataclasses import dataclass
from typing import Any

DEFAULT_IMAGES_PER_PROMPT = 100


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    language_model_only: bool = False
    limit_mm_per_prompt: int = DEFAULT_IMAGES_PER_PROMPT
    mm_processor_kwargs: dict[str, Any] | None = None

    @property
    def wanted(self) -> bool:
        """If not, a model that could see is loaded without its encoder."""
        return not self.language_model_only and self.limit_mm_per_prompt > 0

    @property
    def tuning(self) -> dict[str, Any]:
        """transformers takes an image processor's settings at the top, or under a key."""
        given = dict(self.mm_processor_kwargs or {})
        nested = given.pop("images_kwargs", None)
        return given | nested if isinstance(nested, dict) else given
