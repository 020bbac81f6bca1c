"""Changes logits before the draw: bias, then penalties, then the tokens that may not come."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvplane.dataplane.runner.interface import SamplerState
from kvplane.dataplane.sampling.upload import upload

_LARGEST = torch.finfo(torch.float32).max

_Edit = tuple[int, NDArray[np.int64], NDArray[np.float64] | float]
"""A row of the logits, some tokens, and a value for each or for all."""


def steer(logits: Tensor, rows: Mapping[int, SamplerState]) -> None:
    """Each kind of change is one operation for the whole batch."""
    biases, repetitions, penalties = list[_Edit](), list[_Edit](), list[_Edit]()
    masks = {row: steering.grammar.allowed() for row, steering in rows.items() if steering.grammar}
    for row, steering in rows.items():
        how, counts = steering.sampling, steering.counts
        if how.logit_bias:
            tokens, amounts = zip(*how.logit_bias, strict=True)
            biases.append((row, _ids(tokens), np.array(amounts)))
        if how.repetition_penalty != 1:
            repetitions.append((row, _seen(steering), how.repetition_penalty))
        if counts and (how.presence_penalty or how.frequency_penalty):
            times = np.fromiter(counts.values(), np.float64)
            amount = -how.presence_penalty - how.frequency_penalty * times
            penalties.append((row, _ids(counts), amount))
        if _too_early_to_stop(steering, masks.get(row)):
            stops = (token for token in steering.stop_token_ids if token < logits.shape[1])
            penalties.append((row, _ids(stops), -math.inf))
    _add(logits, biases)
    if repetitions:
        places, penalty = _uploaded(repetitions, logits.device)
        seen = logits[places]
        changed = torch.where(seen > 0, seen / penalty, seen * penalty)
        # An extreme penalty must not make a sound logit infinite.
        logits[places] = torch.where(seen.isfinite(), changed.clamp_(-_LARGEST, _LARGEST), seen)
    _add(logits, penalties)
    if masks:
        _keep_only(logits, masks)


def _too_early_to_stop(steering: SamplerState, mask: bytes | None) -> bool:
    """A grammar that allows nothing but stopping wins over `min_tokens`."""
    if len(steering.tokens) - steering.prompt_tokens >= steering.sampling.min_tokens:
        return False
    if mask is None:
        return True
    stops = sum(mask[t // 8] >> t % 8 & 1 for t in steering.stop_token_ids if t // 8 < len(mask))
    return int.from_bytes(mask).bit_count() > stops


def _ids(tokens: Iterable[int]) -> NDArray[np.int64]:
    return np.fromiter(tokens, np.int64)


def _seen(steering: SamplerState) -> NDArray[np.int64]:
    if steering.prompt_vocabulary is None:
        steering.prompt_vocabulary = _ids(set(steering.tokens[: steering.prompt_tokens]))
    return np.concatenate([steering.prompt_vocabulary, _ids(steering.counts)])


def _add(logits: Tensor, edits: list[_Edit]) -> None:
    if edits:
        logits.index_put_(*_uploaded(edits, logits.device), accumulate=True)


def _uploaded(edits: list[_Edit], device: torch.device) -> tuple[tuple[Tensor, Tensor], Tensor]:
    rows = np.repeat([row for row, _, _ in edits], [len(tokens) for _, tokens, _ in edits])
    columns = np.concatenate([tokens for _, tokens, _ in edits])
    values = np.concatenate([np.broadcast_to(value, len(tokens)) for _, tokens, value in edits])
    places = upload(np.stack([rows, columns]), np.int64, device)
    return (places[0], places[1]), upload(values, np.float32, device)


def _keep_only(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    device, rows = logits.device, upload(list(masks), np.int64, logits.device)
    packed = np.frombuffer(bytearray().join(masks.values()), np.uint8).reshape(len(masks), -1, 1)
    bits = upload(packed, np.uint8, device) & upload(1 << np.arange(8), np.uint8, device)
    banned = bits.flatten(1)[:, : logits.shape[1]] == 0
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -math.inf))
