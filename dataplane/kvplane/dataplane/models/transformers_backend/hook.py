"""The attention that kvplane registers in transformers, and how a model is run with it.

Each token of a step is given to the model as a sequence of its own, with its position and with no
cache. So only our attention can carry anything from one token to another: a model that has a
second way is wrong here, but never mixes two requests.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from kvplane.dataplane.models.implementation import UnfitError

NAME = "kvplane"


@contextmanager
def blaming_model(doing: str) -> Iterator[None]:
    try:
        yield
    except UnfitError:
        raise
    except Exception as error:  # transformers' models raise every kind
        said = " ".join(str(error).split())[:300].rstrip(".")
        raise UnfitError(f"it fails {doing} ({type(error).__name__}: {said})") from error


class _MaskReadError(UnfitError, AttributeError):
    def __str__(self) -> str:
        return "it reads or changes attention's mask, as sparse attention does"


@dataclass(frozen=True)
class Mask:
    """What the model asked transformers for. It stands in for the tensor, which is never made."""

    function: Callable[..., Tensor]
    use_vmap: bool
    local_size: int | None  # of a window, or of a chunk

    def __getitem__(self, index: object) -> NoReturn:
        raise _MaskReadError

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskReadError


@dataclass(frozen=True)
class Call:
    """Of attention, by the model. Tensors are [tokens, heads, 1, head size]."""

    index: int  # among the calls of one forward pass
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    arguments: dict[str, Any]


Attention = Callable[[Call], Tensor]
"""It returns [tokens, query heads, size of a value]."""


@dataclass
class _Pass:
    attention: Attention
    calls: int = 0


_current: ContextVar[_Pass] = ContextVar("forward pass")


@torch.no_grad()
def forward(model: nn.Module, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The logits, with a row for each token that reaches the model's head."""
    before = _current.set(_Pass(attention))
    try:
        output = model(
            input_ids=token_ids[:, None],
            position_ids=positions[:, None],
            attention_mask=torch.ones_like(token_ids)[:, None],
            use_cache=False,
            return_dict=True,
        )
    finally:
        _current.reset(before)
    logits: Tensor = output.logits
    return logits.squeeze(1)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    current = _current.get()
    call = Call(
        index=current.calls,
        module=module,
        query=query,
        key=key,
        value=value,
        mask=attention_mask,
        arguments=arguments,
    )
    current.calls += 1
    return current.attention(call)[:, None], None


def _mask(
    mask_function: Callable[..., Tensor],
    use_vmap: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Mask:
    return Mask(function=mask_function, use_vmap=use_vmap, local_size=local_size)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
