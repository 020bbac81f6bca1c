"""What the operator and the model's files settle for every request."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.protocol.limits import QueueBounds

if TYPE_CHECKING:
    from kvplane.dataplane.images.processor import Processor


@dataclass(frozen=True)
class SamplingDefaults:
    """For what a request leaves out, under the names that generation_config.json has."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class ApiSettings:
    other_model_names: tuple[str, ...] = ()
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    most_new_tokens: int | None = None  # lowers any max_tokens above it
    max_logprobs: int = 20
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None  # by default, the one that suits the chat template
    reasoning_parser: str | None = None  # with one, thoughts are kept out of the content
    share_prefix_cache: bool = False  # among tenants
    queue: QueueBounds = field(default_factory=QueueBounds)
    images: ImageOptions = field(default_factory=ImageOptions)
    image_processor: "Processor | None" = None  # without one, no image is taken
    allowed_media_domains: tuple[str, ...] = ()
    image_memory: int = 2 << 30  # bytes, for a tenant in a class
