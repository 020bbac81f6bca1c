"""A request's images, from their sources to their spans. Whatever can refuse one early does.

Their count is checked first, then each file's size and header, then the prompt's length and the
memory that they would take. Only then is any of them decoded.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from PIL import Image

from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.images.attachments import Attached, file_of, is_inline
from kvplane.dataplane.frontend.images.downloads import SEND_INLINE, Downloads
from kvplane.dataplane.frontend.images.markup import Markup
from kvplane.dataplane.frontend.images.memory import Holder, ImageMemory
from kvplane.dataplane.frontend.preparing import Preparer, Ticket
from kvplane.dataplane.frontend.request import Tensors
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.images import decoding
from kvplane.dataplane.images.limits import MAX_INPUT_BYTES, MAX_PIXELS_IN_ALL, ImageError
from kvplane.dataplane.images.processor import Processed, Processor
from kvplane.dataplane.images.processors import unusable
from kvplane.dataplane.protocol.images import CHANNELS, ImageSpan
from kvplane.dataplane.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PIXELS_FOR_A_CHARACTER = 32  # decoding or making so many takes as long as tokenising one
_REQUESTS_FETCHING = 16  # at once, in each class
_SEND_LESS = "Send fewer images, or smaller ones."


class Opened(NamedTuple):
    """An image whose header has been read."""

    number: int
    picture: decoding.Picture
    least_tokens: int


class ImageReader:
    def __init__(
        self, processor: Processor, tokenizer: Tokenizer, settings: ApiSettings, preparer: Preparer
    ) -> None:
        """Raise UserError if the processor does not work."""
        self.markup = Markup(processor, tokenizer)
        self._processor = processor
        self._settings = settings
        self._preparer = preparer
        self._memory = ImageMemory(settings.image_memory)
        self._turns_to_fetch = defaultdict[str, asyncio.Semaphore](
            partial(asyncio.Semaphore, _REQUESTS_FETCHING)
        )
        if ignored := settings.images.tuning.keys() - processor.tunable:
            log.warning(
                "--mm-processor-kwargs: %s has no effect. This model's images take %s",
                ", ".join(sorted(ignored)),
                ", ".join(sorted(processor.tunable)),
            )
        try:
            processor.least_tokens(width=8, height=64)
            processor.process(Image.new("RGB", (8, 64)))
        except Exception as error:  # transformers raises many kinds
            raise unusable(error) from None

    def check_count(self, param: str, count: int) -> None:
        if count > (most := self._settings.images.limit_mm_per_prompt):
            why = f"The request has {count} images, but --limit-mm-per-prompt is {most}"
            raise invalid(param, f"{why}. Send fewer.")

    async def open(self, ticket: Ticket, param: str, images: Sequence[Attached]) -> list[Opened]:
        if not all(is_inline(image.source) for image in images):
            images = await self._fetch(ticket, param, images)

        def read_headers() -> list[Opened]:
            return [self._open(param, image) for image in images]

        size = sum(len(image.source) for image in images)
        as_intake = Ticket(ticket.submission, ticket.limit)  # which is where all parsing counts
        opened = await self._preparer.run(as_intake, "parsing", size, read_headers)
        if (pixels := sum(image.picture.pixels for image in opened)) > MAX_PIXELS_IN_ALL:
            why = f"The images have {pixels} pixels, and a request may have {MAX_PIXELS_IN_ALL}"
            raise invalid(param, f"{why}. {_SEND_LESS}")
        return opened

    async def process(
        self, ticket: Ticket, param: str, images: Sequence[Opened]
    ) -> list[Processed]:
        made_pixels = sum(image.least_tokens for image in images) * self._processor.pixels_per_token
        _check_input_bytes(param, made_pixels * CHANNELS)
        holder = self._holder(ticket)
        given_up = threading.Event()

        def work() -> list[Processed]:
            self._memory.require_room(holder)
            done: list[Processed] = []
            for image in images:
                if given_up.is_set():
                    break
                with _naming(param, image.number), _as_image_error():
                    done.append(self._processor.process(decoding.decode(image.picture)))
                self._memory.note(holder, done[-1].spans, len(image.picture.data))
                _check_input_bytes(param, sum(s.input_bytes for one in done for s in one.spans))
            return done

        pixels = made_pixels + sum(image.picture.pixels for image in images)
        file_bytes = sum(len(image.picture.data) for image in images)
        size = max(file_bytes, pixels // _PIXELS_FOR_A_CHARACTER)
        try:
            return await self._preparer.run(ticket, "images", size, work)
        finally:
            given_up.set()

    async def adopt(self, ticket: Ticket, tensors: Tensors) -> list[ImageSpan]:
        """The spans of what a gateway has processed. Their digests are ours."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        holder = self._holder(ticket)

        def work() -> list[ImageSpan]:
            self._memory.require_room(holder)
            try:
                return [*self._processor.spans_of(tensors)]
            except (ValueError, LookupError, TypeError) as error:
                why = f"These are not the inputs of this model's encoder ({error!r:.200})"
                raise invalid("mm_inputs", f"{why}. Check the gateway's model.") from None

        spans = await self._preparer.run(ticket, "images", size, work)
        self.check_count("mm_inputs", len(spans))
        _check_input_bytes("mm_inputs", sum(span.input_bytes for span in spans))
        self._memory.note(holder, spans, size)
        return spans

    def _holder(self, ticket: Ticket) -> Holder:
        service_class = self._preparer.class_of(ticket.submission)
        return Holder(service_class=service_class.name, tenant=ticket.submission.tenant)

    def _open(self, param: str, image: Attached) -> Opened:
        with _naming(param, image.number), _as_image_error():
            picture = decoding.read_header(file_of(image.source))
            tokens = self._processor.least_tokens(width=picture.width, height=picture.height)
        return Opened(number=image.number, picture=picture, least_tokens=tokens)

    async def _fetch(
        self, ticket: Ticket, param: str, images: Sequence[Attached]
    ) -> list[Attached]:
        hosts = self._settings.allowed_media_domains
        urls = {one.number: str(one.source).strip() for one in images if not is_inline(one.source)}
        for number, url in urls.items():
            with _naming(param, number):
                if not url[:8].lower().startswith(("http://", "https://")):
                    raise ImageError(f"has no data:, http or https URL. {SEND_INLINE}.")
                if not hosts:
                    cure = f"{SEND_INLINE}, or list its host in --allowed-media-domains"
                    raise ImageError(f"is at a URL, and this server fetches none. {cure}.")

        async def fetch_all() -> dict[int, bytes]:
            files = {}
            async with turn, Downloads(hosts) as downloads:
                for number, url in urls.items():
                    with _naming(param, number):
                        files[number] = await downloads.get(url)
            return files

        turn = self._turns_to_fetch[self._holder(ticket).service_class]
        files = await self._preparer.wait(ticket, "fetching", fetch_all)
        return [image._replace(source=files.get(image.number, image.source)) for image in images]


@contextmanager
def _naming(param: str, number: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise invalid(param, f"Image {number} {error}") from None


@contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        why = f"has a shape that this model's processor refuses: {str(error).rstrip('.'):.200}"
        raise ImageError(f"{why}. Crop it, or pad it.") from None


def _check_input_bytes(param: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        why = f"The images make {size} bytes of inputs, and a request may have {MAX_INPUT_BYTES}"
        raise invalid(param, f"{why}. {_SEND_LESS}")
