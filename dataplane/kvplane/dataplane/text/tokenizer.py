"""A model's tokenizer and chat template. transformers reads them; nothing in the folder is run."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from kvplane.common.errors import UserError
from kvplane.dataplane.text.tokenizer_files import load_tokenizer, read_configs

_SAMPLE = "sample0"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + at: byte for at, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_ALPHABET = frozenset(map(chr, [*_VISIBLE, *_BYTE_OF]))


class _Spellings(dict[int, bytes]):
    """The bytes of each token of a byte-level vocabulary, worked out when first needed."""

    def __init__(self, fast: tokenizers.Tokenizer, skipped: frozenset[int]) -> None:
        super().__init__(dict.fromkeys(skipped, b""))
        self._fast = fast

    def __missing__(self, token_id: int) -> bytes:
        piece: str = self._fast.id_to_token(token_id) or ""
        in_bytes = _ALPHABET.issuperset(piece)  # an added token may not be
        self[token_id] = piece.translate(_BYTE_OF).encode("latin-1") if in_bytes else piece.encode()
        return self[token_id]


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.folder = folder
        self._loaded = load_tokenizer(folder)
        self.configs = read_configs(folder)  # now, since a cleaner may remove a temporary folder
        self._fast: tokenizers.Tokenizer = self._loaded.backend_tokenizer
        # A tokenizer.json may carry these from training, and they would alter prompts silently.
        self._fast.no_truncation()
        self._fast.no_padding()
        if chat_template:
            self._loaded.chat_template = chat_template
            self._check_template()

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset({self._loaded.eos_token_id} - {None})

    @property
    def chat_template(self) -> str | None:
        template: str | dict[str, str] | None = self._loaded.chat_template
        return template.get("default") if isinstance(template, dict) else template

    @property
    def serialized(self) -> str:
        text: str = self._fast.to_str()
        return text

    @property
    def vocabulary(self) -> dict[str, int]:
        ids: dict[str, int] = self._fast.get_vocab()
        return ids

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.vocabulary))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not stall other streams.
        [encoding] = self._fast.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any] = {}, **options: Any
    ) -> str:
        """`variables` come from the caller and go to the template; `options` go to transformers."""
        if not self._loaded.chat_template:
            raise UserError(
                "This model has no chat template. Send a plain prompt, or start the node with "
                "--chat-template."
            )
        if reserved := self._reserved_names.intersection(variables):
            raise UserError(f"chat_template_kwargs may not set {min(reserved)}. Leave it out.")
        if self._wants_parts:
            messages = [one | {"content": _as_parts(one["content"])} for one in messages]
        try:
            text: str = self._loaded.apply_chat_template(
                messages, tokenize=False, **options, **variables
            )
        except Exception as error:  # a template is a program, and fails as it likes on odd input
            cause = f"{error!s:.300}"
            raise UserError(f"The model's chat template refuses these messages: {cause}") from None
        return text

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        if self._spellings:  # several times quicker, and a stream decodes twice for each token
            spell = self._spellings[skip_special_tokens].__getitem__
            return b"".join(map(spell, token_ids)).decode(errors="replace")
        text: str = self._fast.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def decode_long(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        """As `decode`, but other threads run meanwhile."""
        texts: list[str] = self._fast.decode_batch([token_ids], skip_special_tokens)
        return texts[0]

    def piece(self, token_id: int) -> str:
        """The vocabulary's spelling. A model may have more ids than its tokenizer."""
        return self._fast.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece = self.piece(token_id)
        if self._byte_level:
            if piece in self.added_tokens:
                return piece.encode()
            return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        added = self._fast.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items()}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """Those that `decode` can skip."""
        added = self._fast.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)

    def named_token(self, name: str) -> str | None:
        """The spelling of such as `image_token`, if tokenizer_config.json gives one."""
        token = self._loaded.special_tokens_map.get(name)
        return str(token) if token else None

    def special_ids_in(self, text: str) -> frozenset[int]:
        return self.special_ids.intersection(self.encode(text, add_special_tokens=False))

    @cached_property
    def _spellings(self) -> list[_Spellings]:
        """With special tokens and without. There are none unless the decoder only joins bytes."""
        if not isinstance(self._fast.decoder, tokenizers.decoders.ByteLevel):
            return []
        return [_Spellings(self._fast, skipped) for skipped in (frozenset(), self.special_ids)]

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self._fast.decoder)

    @cached_property
    def _wants_parts(self) -> bool:
        """The templates of some models that see images show nothing of a plain string."""

        def shows(content: object) -> bool:
            with suppress(Exception):
                messages = [{"role": "user", "content": content}]
                return _SAMPLE in self._loaded.apply_chat_template(messages, tokenize=False)
            return False

        return not shows(_SAMPLE) and shows(_as_parts(_SAMPLE))

    def _check_template(self) -> None:
        try:
            self._loaded.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"--chat-template, line {error.lineno}: {error.message} Correct the Jinja."
            ) from None
        except Exception:
            return  # it may well take other messages

    @cached_property
    def _reserved_names(self) -> set[str]:
        """transformers would take these for itself: with one, a caller could run its own Jinja."""
        return set(inspect.signature(self._loaded.apply_chat_template).parameters) - {"documents"}


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
