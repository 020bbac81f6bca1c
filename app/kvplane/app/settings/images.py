"""The flags for images."""

import json
from dataclasses import replace

from kvplane.app.settings.flags import flag, group
from kvplane.app.settings.kinds import HOST, JSON_OBJECT, SWITCH, Kind, whole_number
from kvplane.dataplane.images.options import DEFAULT_IMAGES_PER_PROMPT, ImageOptions

_MODALITIES = {"image", "video", "audio"}

MEDIA_HOST = replace(
    HOST,
    parse=lambda text: HOST.parse(text).lower().encode("idna").decode(),
    expected="a host's whole name, such as images.example.com, with no scheme, port or wildcard",
)


def _images_per_prompt(text: str) -> int:
    """vLLM takes {"image": 4}, {"image": {"count": 4}} and, formerly, image=4,video=0."""
    if text.isdecimal():
        return whole_number(0).read(text)
    if text.lstrip().startswith("{"):
        limits = json.loads(text)
    else:
        limits = dict(pair.strip().split("=") for pair in text.split(","))
    if not limits.keys() <= _MODALITIES:
        raise ValueError(text)
    count = limits.get("image", DEFAULT_IMAGES_PER_PROMPT)
    if isinstance(count, dict):
        count = count.get("count", DEFAULT_IMAGES_PER_PROMPT)
    return whole_number(0).read(str(count))


def image_options() -> ImageOptions:
    return group(
        ImageOptions,
        "images",
        language_model_only=flag(SWITCH, "take no images, and load no encoder for them"),
        limit_mm_per_prompt=flag(
            Kind(JSON_OBJECT.metavar, _images_per_prompt, """a limit such as '{"image": 4}'"""),
            'the most images in a request, as in {"image": 4}',
        ),
        mm_processor_kwargs=flag(
            JSON_OBJECT, 'settings of the image processor, such as {"max_pixels": 1048576}'
        ),
    )
