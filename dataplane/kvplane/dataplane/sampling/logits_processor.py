"""Changes logits before the draw: bias, then penalties, then the tokens that may not come.

Each kind of change is one operation for the whole batch. The host's work for a row does not grow
with the request's length, since the counts behind its penalties stay on the device.
"""

import math
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvplane.dataplane.runner.interface import SamplerState
from kvplane.dataplane.sampling.lookahead import Prospect
from kvplane.dataplane.sampling.token_filter import TokenFilter
from kvplane.kernels.interface import Kernels
from kvplane.kernels.sampling import OUTPUT_COUNT, Penalty


class _Addition(NamedTuple):
    tokens: NDArray[np.int64]  # none twice
    amounts: NDArray[np.float32]


@dataclass(slots=True)
class _Counted:
    row: int  # of the table
    tokens: int = 0  # how many of the request's it has counted


class TokenCounts:
    """A table on the device, with a row for each request that was penalised lately.

    It is only a cache. Evicted requests live on, so there may be more requests than rows. One that
    has lost its row is counted again from its tokens.
    """

    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._kernels = kernels
        self.table = torch.empty(0, vocab_size, dtype=torch.int32, device=kernels.device)
        self._by_last_use: OrderedDict[weakref.ref[SamplerState], _Counted] = OrderedDict()

    def reserve(self, rows: int) -> None:
        if rows > len(self.table):
            self.table = self.table.new_empty(rows, self.table.shape[1])
            self._by_last_use.clear()

    def penalise(self, logits: Tensor, prospects: Mapping[int, Prospect]) -> None:
        """`prospects` go by row of the logits. Those of one request follow one line of guesses."""
        by_state: dict[SamplerState, list[int]] = {}
        for row, prospect in prospects.items():
            by_state.setdefault(prospect.state, []).append(row)
        self.reserve(len(by_state))
        keys = [weakref.ref(state) for state in by_state]
        for key in keys:  # first, or a newcomer could take the row of one that is in this step
            if key in self._by_last_use:
                self._by_last_use.move_to_end(key)
        # A request's counts serve one row of the logits at a time.
        rounds: dict[int, list[Penalty]] = {}
        guesses: list[int] = []  # as places in the table
        for key, rows in zip(keys, by_state.values(), strict=True):
            counted = self._by_last_use.get(key) or self._take_row(key)
            for turn, row in enumerate(rows):
                rounds.setdefault(turn, []).append(_count_up_to(prospects[row], row, counted))
            last = prospects[rows[-1]]
            guesses += (counted.row * self.table.shape[1] + token for token in last.guessed)
            counted.tokens -= len(last.guessed)
        for penalties in rounds.values():
            self._kernels.penalise(logits, self.table, penalties)
        if guesses:
            places = self._kernels.upload(guesses, np.int64)
            undone = self.table.new_full(places.shape, -OUTPUT_COUNT)
            self.table.view(-1).index_add_(0, places, undone)

    def _take_row(self, key: weakref.ref[SamplerState]) -> _Counted:
        row = len(self._by_last_use)
        if row == len(self.table):
            row = self._by_last_use.popitem(last=False)[1].row
        self._by_last_use[key] = _Counted(row=row)
        return self._by_last_use[key]


def _count_up_to(prospect: Prospect, row: int, counted: _Counted) -> Penalty:
    state = prospect.state
    new_tokens = state.tokens[counted.tokens : prospect.known]
    if prospect.guessed:
        new_tokens += array("i", prospect.guessed[max(0, counted.tokens - prospect.known) :])
    prompt_tokens = 0 if counted.tokens else min(state.prompt_tokens, len(new_tokens))
    counted.tokens += len(new_tokens)
    return Penalty(
        row=row,
        counts_row=counted.row,
        new_tokens=new_tokens,
        prompt_tokens=prompt_tokens,
        repetition=state.sampling.repetition_penalty,
        presence=state.sampling.presence_penalty,
        frequency=state.sampling.frequency_penalty,
    )


class LogitsProcessor:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._biases = weakref.WeakKeyDictionary[SamplerState, _Addition]()
        self._filters = weakref.WeakKeyDictionary[SamplerState, TokenFilter]()
        self.counts = TokenCounts(kernels, vocab_size)

    def apply(self, logits: Tensor, prospects: Mapping[int, Prospect]) -> None:
        """`prospects` go by row of the logits."""
        biases: dict[int, _Addition] = {}
        penalised: dict[int, Prospect] = {}
        masks: dict[int, bytes] = {}
        bans: dict[int, _Addition] = {}
        for row, prospect in prospects.items():
            state = prospect.state
            how = state.sampling
            if how.logit_bias:
                biases[row] = self._bias(state)
            if how.repetition_penalty != 1 or how.presence_penalty or how.frequency_penalty:
                penalised[row] = prospect
            if mask := self._mask(prospect):
                masks[row] = mask
            too_short = prospect.position - state.prompt_tokens < how.min_tokens
            if too_short and _can_go_on(state, masks.get(row)):
                bans[row] = self._ban_on_stopping(state)
        self._add(logits, biases)
        self.counts.penalise(logits, penalised)
        self._add(logits, bans)
        self._keep_only(logits, masks)

    def _mask(self, prospect: Prospect) -> bytes:
        """An empty one allows every token."""
        state = prospect.state
        how = state.sampling
        if not (how.allowed_token_ids or how.bad_words):
            return prospect.mask
        if state not in self._filters:
            self._filters[state] = TokenFilter(how, self._vocab_size)
        words = self._filters[state]
        first = max(state.prompt_tokens, prospect.known - words.memory)
        latest = [*state.tokens[first : prospect.known], *prospect.guessed]
        return words.mask(latest, prospect.mask)

    def _bias(self, state: SamplerState) -> _Addition:
        if state not in self._biases:
            by_token = dict(state.sampling.logit_bias)
            self._biases[state] = _Addition(
                tokens=np.fromiter(by_token, np.int64),
                amounts=np.fromiter(by_token.values(), np.float32),
            )
        return self._biases[state]

    def _ban_on_stopping(self, state: SamplerState) -> _Addition:
        stops = np.fromiter(state.stop_token_ids, np.int64)
        stops = stops[stops < self._vocab_size]
        return _Addition(tokens=stops, amounts=np.full(len(stops), -math.inf, np.float32))

    def _add(self, logits: Tensor, additions: Mapping[int, _Addition]) -> None:
        if not additions:
            return
        tokens, amounts = zip(*additions.values(), strict=True)
        rows = np.repeat(list(additions), list(map(len, tokens)))
        places = self._kernels.upload([rows, np.concatenate(tokens)], np.int64).unbind()
        logits[places] += self._kernels.upload(np.concatenate(amounts), np.float32)

    def _keep_only(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        if not masks:
            return
        upload = self._kernels.upload
        rows = upload(list(masks), np.int64)
        size = -(-self._vocab_size // 8)  # a mask may have spare bytes at its end
        cropped = b"".join(mask[:size] for mask in masks.values())
        packed = np.frombuffer(cropped, np.uint8).reshape(len(masks), -1, 1)
        bits = upload(packed, np.uint8) & upload(1 << np.arange(8), np.uint8)
        banned = bits.flatten(1)[:, : self._vocab_size] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))


def _can_go_on(state: SamplerState, mask: bytes | None) -> bool:
    """A grammar that allows nothing but stopping wins over `min_tokens`."""
    if mask is None:
        return True
    stops = sum(mask[t // 8] >> t % 8 & 1 for t in state.stop_token_ids if t // 8 < len(mask))
    return int.from_bytes(mask).bit_count() > stops
