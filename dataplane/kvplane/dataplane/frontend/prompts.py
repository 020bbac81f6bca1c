"""From a prompt to its tokens, without holding up the streams that are running."""

import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec

from kvplane.common.errors import UserError
from kvplane.dataplane.frontend.errors import ApiError, Failure, invalid
from kvplane.dataplane.frontend.images.attachments import Attached
from kvplane.dataplane.frontend.preparing import Preparer, Ticket
from kvplane.dataplane.frontend.request import (
    Chat,
    Encoded,
    Json,
    Prompt,
    TokensAndImages,
    TokensAndTensors,
)
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.frontend.validation import MAX_BODY_BYTES, check_token_ids
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.text.history import TemplateRules, plain_tool
from kvplane.dataplane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from kvplane.dataplane.frontend.images.reader import ImageReader
    from kvplane.dataplane.images.processor import Processed

_Plain = str | list[int] | Chat  # without images

ALWAYS_COUNTED = 1_000_000  # characters or tokens: so many take about a second
_CHARS_FOR_A_CALL = 100  # what even an empty prompt costs
_IDS_FOR_A_CHARACTER = 8  # checking and packing so many takes as long as tokenising one


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        ready: Ready,
        settings: ApiSettings,
        preparer: Preparer,
        images: "ImageReader | None" = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._ready = ready
        self._settings = settings
        self._rules = TemplateRules(tokenizer, settings.template_kwargs)
        self._preparer = preparer
        self._images = images

    async def encode(
        self,
        ticket: Ticket,
        prompts: Sequence[Prompt],
        add_special_tokens: bool | None,
        keep: int | None = None,
    ) -> list[Encoded]:
        """With `keep`, only the last so many tokens of each. A prompt with images comes alone."""
        if not _has_images(prompts[0]):
            texts = cast(Sequence[_Plain], prompts)
            return [*map(Encoded, await self._plain(ticket, texts, add_special_tokens, keep))]
        [prompt] = prompts
        whole = await self._with_images(ticket, prompt, add_special_tokens, must_fit=not keep)
        return [whole.last(keep)]

    async def tokens(
        self, ticket: Ticket, prompt: Prompt, add_special_tokens: bool | None
    ) -> "array[int]":
        """To be counted, so they need not fit."""
        [encoded] = await self.encode(ticket, [prompt], add_special_tokens, keep=sys.maxsize)
        return encoded.tokens

    async def _plain(
        self,
        ticket: Ticket,
        prompts: Sequence[_Plain],
        add_special_tokens: bool | None,
        keep: int | None,
    ) -> "list[array[int]]":
        """Many short prompts count as a long one."""

        def encode(prompt: _Plain) -> "array[int]":
            tokens = (
                prompt if isinstance(prompt, list) else self._encode(prompt, add_special_tokens)
            )
            tokens = tokens[-keep:] if keep else tokens
            check_token_ids(_param(prompt), tokens, self._ready.vocab_size)
            return array("i", tokens)

        size = self._work(prompts, keep)
        return await self._preparer.run(ticket, "tokenizing", size, lambda: [*map(encode, prompts)])

    def _work(self, prompts: Sequence[_Plain], keep: int | None = None) -> int:
        """The room that a body has for images is not for more text."""
        characters = sum(self._size(prompt, keep) for prompt in prompts)
        if self._images and characters > MAX_BODY_BYTES:
            why = f"The text has about {characters} characters, and a request may have"
            why += f" {MAX_BODY_BYTES}. Shorten it."
            raise ApiError(Failure.TOO_LARGE, why, param=_param(prompts[0]))
        return characters + _CHARS_FOR_A_CALL * len(prompts)

    def _size(self, prompt: _Plain, keep: int | None = None) -> int:
        """The work, in characters of text. Raise ApiError if the prompt is far too long."""
        if not isinstance(prompt, list):
            characters = len(prompt if isinstance(prompt, str) else msgspec.json.encode(prompt))
            self._refuse_if_hopeless(_param(prompt), characters)
            return characters
        count = min(len(prompt), keep or len(prompt))
        if count > max(ALWAYS_COUNTED, self._ready.max_model_len):
            raise self._too_long("prompt", f"{count} tokens")
        return count // _IDS_FOR_A_CHARACTER

    def _refuse_if_hopeless(self, param: str, characters: int) -> None:
        """Counting the tokens of megabytes would take seconds, and hold up sound prompts."""
        if characters <= ALWAYS_COUNTED:
            return
        at_least = characters // self._tokenizer.longest_token
        if at_least > self._ready.max_model_len:
            size = f"about {characters} characters, which is at least {at_least} tokens"
            raise self._too_long(param, size)

    def _too_long(self, param: str, size: str, cure: str = "Shorten it.") -> ApiError:
        limit = f"This model's maximum context length is {self._ready.max_model_len} tokens"
        return invalid(param, f"{limit}, but the prompt has {size}. {cure}")

    def _encode(self, prompt: str | Chat, add_special_tokens: bool | None) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special_tokens is not False)
        return self._tokenizer.encode(self.render(prompt), bool(add_special_tokens))

    def render(self, chat: Chat) -> str:
        return self._template(chat, self._turns(chat))

    def _turns(self, chat: Chat) -> list[Json]:
        if not chat.messages:
            raise invalid("messages", "There are no messages. Send at least one.")
        return self._rules.fit(chat.messages, with_tools=bool(chat.tools))

    def _template(self, chat: Chat, turns: list[Json]) -> str:
        variables = self._settings.template_kwargs | chat.template_kwargs
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = self._rules.nearest_effort(
                variables["reasoning_effort"]
            )
        render = partial(
            self._tokenizer.render_chat,
            turns,
            variables,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        if chat.tools:
            with suppress(UserError):
                return render(tools=chat.tools)
        try:
            return render(tools=chat.tools and list(map(plain_tool, chat.tools)))
        except UserError as error:
            raise invalid("messages", str(error)) from None

    # With images

    async def _with_images(
        self, ticket: Ticket, prompt: Prompt, add_special_tokens: bool | None, must_fit: bool
    ) -> Encoded:
        if isinstance(prompt, Chat):
            return await self._chat(ticket, prompt, bool(add_special_tokens), must_fit)
        assert isinstance(prompt, TokensAndImages | TokensAndTensors)
        reader = self._reader(prompt)
        markup = reader.markup
        [tokens] = await self._plain(ticket, [prompt.tokens], None, None)
        if isinstance(prompt, TokensAndTensors):
            return markup.place(tokens, await reader.adopt(ticket, prompt.tensors))
        reader.check_count("prompt", len(prompt.images))
        markup.check_anchors(prompt.tokens, len(prompt.images))
        images = await self._read(ticket, prompt, prompt.images, len(tokens), must_fit)

        def expand() -> Encoded:
            return markup.widen(markup.expand_tokens(prompt.tokens, images), images)

        return await self._preparer.run(ticket, "tokenizing", self._size(prompt.tokens), expand)

    async def _chat(
        self, ticket: Ticket, chat: Chat, add_special_tokens: bool, must_fit: bool
    ) -> Encoded:
        """An image's markup can join the text beside it in one token, so that is encoded again."""
        assert chat.attachments is not None
        reader = self._reader(chat)
        markup = reader.markup
        reader.check_count("messages", len(chat.attachments.images))
        encode = partial(markup.encode, add_special_tokens=add_special_tokens)
        size = self._work([replace(chat, attachments=None)])

        def render() -> tuple[str, list[Attached], int]:
            text, attached = markup.render(chat, self._turns(chat), self._template)
            return text, attached, len(encode(text))

        text, attached, count = await self._preparer.run(ticket, "tokenizing", size, render)
        images = await self._read(ticket, chat, attached, count, must_fit)

        def expand() -> Encoded:
            tokens = encode(markup.expand_text(text, images))
            check_token_ids("messages", tokens, self._ready.vocab_size)
            return markup.widen(tokens, images)

        return await self._preparer.run(ticket, "tokenizing", size, expand)

    async def _read(
        self, ticket: Ticket, prompt: Prompt, images: list[Attached], tokens: int, must_fit: bool
    ) -> "list[Processed]":
        """The prompt has so many `tokens` with one for each image."""
        reader = self._reader(prompt)
        param = _param(prompt)
        opened = await reader.open(ticket, param, images)
        of_images = sum(image.least_tokens for image in opened)
        at_least = tokens - len(images) + of_images
        if must_fit and at_least >= self._ready.max_model_len:
            size = f"at least {at_least} tokens, of which its images take {of_images}"
            raise self._too_long(param, size, "Shorten it, or send fewer or smaller images.")
        return await reader.process(ticket, param, opened)

    def _reader(self, prompt: Prompt) -> "ImageReader":
        if self._images and self._ready.most_span_tokens:
            return self._images
        if not self._settings.images.wanted:
            why = "This server was started with --language-model-only, or a limit of 0 images."
        elif self._ready.most_span_tokens:
            why = "The router's copy of the model has no preprocessor_config.json."
        else:
            why = f"This model takes no images. {self._ready.why_no_images}".rstrip()
        raise invalid(_param(prompt), f"{why} Send text alone.")


def _has_images(prompt: Prompt) -> bool:
    return (
        bool(prompt.attachments) if isinstance(prompt, Chat) else not isinstance(prompt, str | list)
    )


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"
