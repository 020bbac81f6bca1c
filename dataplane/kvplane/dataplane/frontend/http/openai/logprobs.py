"""Logprobs in OpenAI's two shapes, and a prompt's in vLLM's.

Each token's are kept as JSON. As objects they would take five times the memory, and encoding a
long response all at once would hold up every stream.
"""

import codecs
from collections.abc import Iterable

import msgspec

from kvplane.dataplane.frontend.request import Json
from kvplane.dataplane.protocol.sampling import Logprobs
from kvplane.dataplane.text.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity


class LogprobWriter:
    """For one choice, whose tokens it is given in order."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool, skip_special_tokens: bool) -> None:
        self.offset = 0  # of the next token in the choice's text
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self._unseen = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, tokens: list[int], scores: list[Logprobs]) -> Json:
        content = [
            _encoded(
                self._entry(token, score.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in _alternatives(score)]}
            )
            for token, score in zip(tokens, scores, strict=False)
        ]
        return {"content": content}

    def for_completion(self, tokens: list[int], scores: Iterable[Logprobs | None]) -> Json:
        """A prompt's first token has no score."""
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score in zip(tokens, scores, strict=False):
            lists["tokens"].append(self._name(token))
            lists["token_logprobs"].append(score and max(_LEAST, score.logprob))
            lists["top_logprobs"].append(score and _encoded(self._top(token, score)))
            lists["text_offset"].append(self.offset)
            if token not in self._unseen:
                self.offset += len(self._characters.decode(self._tokenizer.token_bytes(token)))
        return lists

    def for_prompt(self, tokens: list[int], scores: list[Logprobs]) -> list[msgspec.Raw | None]:
        return [None, *map(_encoded, map(self._by_id, tokens[1:], scores))]

    def _by_id(self, token: int, score: Logprobs) -> Json:
        """The token itself comes first. Its rank is known only if it is an alternative too."""
        ranked: dict[int, tuple[int | None, float]] = {token: (None, score.logprob)}
        for rank, (other, logprob) in enumerate(_alternatives(score), 1):
            ranked[other] = rank, logprob
        return {
            str(one): {"logprob": max(_LEAST, value), "rank": at, "decoded_token": self._name(one)}
            for one, (at, value) in ranked.items()
        }

    def _top(self, token: int, score: Logprobs) -> dict[str, float]:
        """The alternatives and the token itself. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for other, logprob in (*_alternatives(score), (token, score.logprob)):
            top.setdefault(self._name(other), max(_LEAST, logprob))
        return top

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": max(_LEAST, logprob), "bytes": spelled}

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        spelled = self._tokenizer.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _encoded(entry: Json) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(entry))


def _alternatives(score: Logprobs) -> Iterable[tuple[int, float]]:
    return zip(score.top_ids, score.top_logprobs, strict=True)
