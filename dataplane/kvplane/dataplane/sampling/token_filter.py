"""`allowed_token_ids` and `bad_words`, as a mask on the next token."""

from collections.abc import Sequence

from kvplane.dataplane.protocol.sampling import SamplingParams


class TokenFilter:
    """A set of tokens is an integer with a bit for each."""

    def __init__(self, sampling: SamplingParams, vocab_size: int) -> None:
        self._mask_bytes = -(-vocab_size // 8)
        self._every = (1 << vocab_size) - 1
        self._allowed = _bits(sampling.allowed_token_ids) or self._every
        self._endings: dict[tuple[int, ...], list[int]] = {}  # of the bad words, by their start
        for *start, last in sampling.bad_words:
            self._endings.setdefault(tuple(start), []).append(last)
        self._always_banned = _bits(self._endings.pop((), []))
        self._lengths = {len(start) for start in self._endings}
        self.memory = max(self._lengths, default=0)  # how many of the latest tokens matter

    def mask(self, latest: Sequence[int], grammar_mask: bytes) -> bytes:
        """`latest` is the output's end. A rule that would leave no token is passed over."""
        banned = self._always_banned
        for length in self._lengths:
            if length <= len(latest):
                banned |= _bits(self._endings.get(tuple(latest[-length:]), ()))
        left = int.from_bytes(grammar_mask, "little") & self._every or self._every
        for kept in (self._allowed, ~banned):
            left = left & kept or left
        return left.to_bytes(self._mask_bytes, "little")


def _bits(tokens: Sequence[int]) -> int:
    return sum(1 << token for token in set(tokens))
