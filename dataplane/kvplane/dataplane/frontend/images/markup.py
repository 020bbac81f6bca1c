"""Where images stand in a prompt: before its template, in its text, and among its tokens.

Only an image makes an image's token. Where a chat's own text spells one, a secret seam is put into
it, and the text on either side is tokenised apart. So it stays text.
"""

import secrets
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from kvplane.dataplane.frontend.errors import ApiError, invalid
from kvplane.dataplane.frontend.images.attachments import Attached, Attachments
from kvplane.dataplane.frontend.request import Chat, Encoded, Json
from kvplane.dataplane.images.processor import IMAGE, Processed, Processor
from kvplane.dataplane.images.processors import unusable
from kvplane.dataplane.protocol.images import ImageSpan
from kvplane.dataplane.text.tokenizer import Tokenizer

# The roles whose images the template is asked to write. Many take them from a user alone.
_ATTEMPTS = {"system", "user", "tool"}, {"user"}, set[str]()

Given = TypeVar("Given")


class Markup:
    def __init__(self, processor: Processor, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings = {
            name: tokenizer.named_token(name) or usual
            for name, usual in processor.usual_spellings.items()
        }
        self._placeholder = self._spelled(processor.placeholder)
        self._anchor = self._spelled(processor.anchor)
        self._image = self._spelled(IMAGE)
        for token in (self._anchor, self._image):
            if token not in tokenizer.added_tokens:
                raise unusable(f"the tokenizer has no special token {token}")
        self._anchor_id = tokenizer.added_tokens[self._anchor]
        self._image_id = tokenizer.added_tokens[self._image]
        self._seam = secrets.token_hex(16)

    def render(
        self, chat: Chat, turns: list[Json], template: Callable[[Chat, list[Json]], str]
    ) -> tuple[str, list[Attached]]:
        """The text, with an anchor for each image, and the images in that order."""
        attachments = chat.attachments
        assert attachments is not None
        turns = self._with_seams(turns)
        chat = replace(
            chat,
            tools=self._with_seams(chat.tools),
            template_kwargs=self._with_seams(chat.template_kwargs),
        )
        images = [
            part
            for turn in turns
            for part in attachments.parts(turn["content"])
            if isinstance(part, Attached)
        ]

        def attempt(roles: set[str]) -> str:
            return template(chat, [self._shown(turn, attachments, roles) for turn in turns])

        for roles in _ATTEMPTS[:-1]:
            with suppress(ApiError):
                if (text := attempt(roles)).count(self._anchor) == len(images):
                    return text, images
        text = attempt(_ATTEMPTS[-1])
        if (count := text.count(self._anchor)) != len(images):
            raise _miscount("messages", count, self._anchor, len(images))
        return text, images

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Of what `render` or `expand_text` gives."""
        first, *others = text.split(self._seam)
        tokens = self._tokenizer.encode(first, add_special_tokens)
        for piece in others:
            tokens += self._tokenizer.encode(piece, add_special_tokens=False)
        return tokens

    def expand_text(self, text: str, images: Sequence[Processed]) -> str:
        first, *others = text.split(self._anchor)
        pairs = zip(images, others, strict=True)
        return first + "".join(self._spelled(image.markup) + after for image, after in pairs)

    def check_anchors(self, tokens: list[int], images: int) -> None:
        if (count := tokens.count(self._anchor_id)) != images:
            raise _miscount("prompt", count, self._anchor, images)

    def expand_tokens(self, tokens: list[int], images: Sequence[Processed]) -> list[int]:
        markups = (self._spelled(image.markup) for image in images)
        expanded: list[int] = []
        for token in tokens:
            if token == self._anchor_id:
                expanded += self._tokenizer.encode(next(markups), add_special_tokens=False)
            else:
                expanded.append(token)
        return expanded

    def widen(self, tokens: list[int], images: Sequence[Processed]) -> Encoded:
        """`tokens` has the image's token once for each span."""
        spans = [span for image in images for span in image.spans]
        narrow = np.array(tokens, np.int32)
        places = np.flatnonzero(narrow == self._image_id)
        if len(places) != len(spans):
            raise _miscount("prompt", len(places), self._image, len(spans))
        copies = np.ones_like(narrow)
        copies[places] = [span.length for span in spans]
        return self.place(array("i", narrow.repeat(copies).tobytes()), spans)

    def place(self, tokens: "array[int]", spans: Sequence[ImageSpan]) -> Encoded:
        """`tokens` has the image's token for all of each span, and nowhere else."""
        places = np.flatnonzero(np.frombuffer(tokens, np.int32) == self._image_id)
        if len(places) != (needed := sum(span.length for span in spans)):
            raise _miscount("prompt", len(places), self._image, needed)
        placed = []
        for span in spans:
            start = int(places[0])
            if places[span.length - 1] != start + span.length - 1:
                raise invalid("prompt", "Other tokens interrupt an image's. Check the gateway.")
            placed.append(msgspec.structs.replace(span, start=start))
            places = places[span.length :]
        return Encoded(tokens, tuple(placed))

    def _spelled(self, markup: str) -> str:
        return markup.format_map(self._spellings)

    def _with_seams(self, given: Given) -> Given:
        text = msgspec.json.encode(given).decode()
        parted = text
        for token in (self._anchor, self._image):
            parted = parted.replace(token, token[0] + self._seam + token[1:])
        return given if parted == text else msgspec.json.decode(parted)

    def _shown(self, turn: Json, attachments: Attachments, roles: set[str]) -> Json:
        parts = [*attachments.parts(turn["content"])]
        if all(isinstance(part, str) for part in parts):
            return turn
        if turn["role"] not in roles:
            return turn | {"content": "".join(self._as_text(parts))}
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        return turn | {"content": content}

    def _as_text(self, parts: list[str | Attached]) -> Iterator[str]:
        for at, part in enumerate(parts):
            if isinstance(part, Attached):
                yield self._placeholder
            else:
                yield f"\n{part}" if at and isinstance(parts[at - 1], str) else part


def _miscount(param: str, count: int, token: str, needed: int) -> ApiError:
    why = f"The prompt has {token} {count} times, but its images need it {needed} times"
    return invalid(param, f"{why}. Keep it out of the text, and check the chat template.")
