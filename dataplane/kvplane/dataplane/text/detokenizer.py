"""Tokens to text as they come, without splitting a character or showing part of a stop string.

The engine runs this to see when a stop string ends a request, and the front end runs it again
for the text. Both see the same tokens, so they agree.
"""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"  # what a decoder gives for bytes that are not yet a character
_PROMPT_CONTEXT = 4


class Detokenizer:
    def __init__(self, decode: Decode, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._decode, self._stop = decode, stop
        # A token's text can depend on the one before: a leading space, for one.
        self._tokens = list(prompt[-_PROMPT_CONTEXT:])
        context = decode(self._tokens)
        if context.endswith(_UNFINISHED):
            self._tokens, context = [], ""
        self._context_tokens = len(self._tokens)
        self._taken = len(context)  # characters of decode(_tokens) that are dealt with
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, token: int) -> str:
        """Return the text that this token makes certain."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        whole = text.rstrip(_UNFINISHED)
        new = whole[self._taken :]
        self._taken += len(new)
        if new and len(whole) == len(text):
            self._tokens = self._tokens[self._context_tokens :]
            self._context_tokens = len(self._tokens)
            self._taken = len(self._decode(self._tokens))
        return self._release(new)

    def finish(self) -> str:
        """Return what was held back, now that no token will follow."""
        if self.stopped:
            return ""
        return self._held + self._decode(self._tokens)[self._taken :]

    def _release(self, new: str) -> str:
        if not self._stop:
            return new
        text = self._held + new
        if matches := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        certain = next(
            at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._stop)
        )
        self._held = text[certain:]
        return text[:certain]


def stop_string_spotter(
    decode: Decode, prompt: Sequence[int], stop: Sequence[str]
) -> Callable[[int], bool]:
    detokenizer = Detokenizer(decode, prompt, stop)

    def hits_stop_string(token: int) -> bool:
        detokenizer.push(token)
        return detokenizer.stopped

    return hits_stop_string
