"""Where a request would stand after some guessed tokens. Its own state is never touched.

This module needs no torch.
"""

from typing import NamedTuple

from kvplane.dataplane.runner.interface import SamplerState


class Prospect(NamedTuple):
    """What one draw depends on, besides its logits."""

    state: SamplerState
    position: int  # that the drawn token takes
    guessed: tuple[int, ...]  # the tokens just before that position, which the request lacks so far
    mask: bytes  # its grammar's; an empty one allows every token

    @property
    def known(self) -> int:
        """How many of the request's own tokens come before the guessed ones."""
        return self.position - len(self.guessed)


class Lookahead:
    def __init__(self, state: SamplerState, position: int) -> None:
        """The request has all its tokens before `position`."""
        self._grammar = state.grammar
        mask = self._grammar.allowed() if self._grammar else b""
        self.prospect = Prospect(state=state, position=position, guessed=(), mask=mask)

    def take(self, token: int) -> bool:
        """Go on past a guess. False if no draw can follow it, and then the lookahead is over."""
        state, position, guessed, mask = self.prospect
        if token in state.stop_token_ids or not allows(mask, token):
            return False
        if self._grammar:
            if not guessed:
                self._grammar = self._grammar.ahead()
            self._grammar.take(token)
            if self._grammar.complete:
                return False
            mask = self._grammar.allowed()
            if self._grammar.fault:  # If it is the request's own, the next step will meet it.
                return False
        self.prospect = Prospect(
            state=state, position=position + 1, guessed=(*guessed, token), mask=mask
        )
        return True


def along(state: SamplerState, position: int, draft: list[int]) -> list[Prospect]:
    """For the draw at `position` and those after the draft's tokens, as far as draws can go."""
    lookahead = Lookahead(state, position)
    prospects = [lookahead.prospect]
    for token in draft:
        if not lookahead.take(token):
            break
        prospects.append(lookahead.prospect)
    return prospects


def allows(mask: bytes, token: int) -> bool:
    return not mask or bool(mask[token // 8] >> token % 8 & 1)
