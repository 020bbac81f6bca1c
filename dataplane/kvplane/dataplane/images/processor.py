"""What the processors of all families share. transformers resizes a picture and cuts it up.

It is asked for bytes, and apart from that for the float that it would make of each byte. So a span
holds exactly its output, and no picture is ever held as floats.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvplane.dataplane.protocol.images import CHANNELS, Array, ImageSpan, Levels

if TYPE_CHECKING:
    from PIL.Image import Image

Json = dict[str, Any]
Outputs = Mapping[str, Any]  # of transformers' image processor, or of a gateway's

IMAGE = "{image_token}"


class Processed(NamedTuple):
    markup: str  # what stands for the picture in a prompt, with IMAGE once for each span
    spans: list[ImageSpan]  # each starts at 0, until it has its place


class Processor(ABC):
    """Markup names special tokens in braces, since a tokenizer may have its own spellings."""

    class_name: ClassVar[str]  # in transformers
    tunable: ClassVar[frozenset[str]]  # what --mm-processor-kwargs may set
    usual_spellings: ClassVar[Mapping[str, str]]
    anchor: ClassVar[str] = IMAGE  # what a picture's markup replaces
    placeholder: ClassVar[str] = IMAGE  # all that the chat template writes for a picture

    def __init__(self, settings: Json, of_whole: Json, tuning: Json) -> None:
        """`settings` are the image processor's, and `of_whole` those of the processor around it."""
        self.settings = settings | tuning
        self._of_whole = of_whole

    @property
    @abstractmethod
    def most_span_tokens(self) -> int:
        """This alone needs neither transformers nor Pillow."""

    @property
    @abstractmethod
    def pixels_per_token(self) -> int: ...

    @abstractmethod
    def least_tokens(self, width: int, height: int) -> int:
        """Of the spans of such a picture. Raise ValueError if it cannot have any."""

    @abstractmethod
    def process(self, picture: "Image") -> Processed: ...

    @abstractmethod
    def spans_of(self, outputs: Outputs) -> Iterator[ImageSpan]:
        """Raise ValueError or LookupError if they are not shaped as this family's are."""

    @cached_property
    def _library(self) -> Any:
        import transformers

        return getattr(transformers, self.class_name).from_dict(self.settings)

    def _run(self, picture: "Image", **options: Any) -> Outputs:
        outputs: Outputs = self._library(picture, do_rescale=False, do_normalize=False, **options)
        return outputs

    @cached_property
    def _levels(self) -> bytes:
        library = self._library
        values = np.tile(np.arange(256, dtype=np.uint8), (CHANNELS, 1, 1))
        if library.do_rescale:
            values = library.rescale(values, library.rescale_factor)
        if library.do_normalize:
            values = library.normalize(values, library.image_mean, library.image_std)
        return values.astype(np.float32).tobytes()

    def _pixels(self, values: NDArray[Any], shape: tuple[int, ...], run: int) -> Array:
        """If there are too few bytes for the shape, each run of them stands for several."""
        if values.dtype != np.uint8:
            if not np.isfinite(values).all():
                raise ValueError("some pixel_values are not finite")
            return Array.of(values.astype(np.float32, copy=False).reshape(shape))
        levels = Levels(values=self._levels, run=run, copies=math.prod(shape) // values.size)
        return Array(dtype="float32", shape=shape, data=values.tobytes(), levels=levels)

    def _squares(self, squares: Iterable[NDArray[Any]], length: int) -> Iterator[ImageSpan]:
        """For a family whose encoder takes pictures of one size."""
        for square in squares:
            channels, height, width = square.shape
            if channels != CHANNELS:
                raise ValueError(f"pixel_values have {channels} channels")
            pixels = self._pixels(square, square.shape, run=height * width)
            yield span_of(length, {"pixel_values": pixels})


def span_of(length: int, inputs: dict[str, Array], grid: tuple[int, ...] = ()) -> ImageSpan:
    digest = hashlib.sha256()
    for name, array in inputs.items():
        digest.update(repr((name, array.dtype, array.shape, array.levels)).encode())
        digest.update(array.data)
    return ImageSpan(start=0, length=length, digest=digest.digest(), inputs=inputs, grid=grid)
