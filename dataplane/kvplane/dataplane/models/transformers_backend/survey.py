"""What a model asks of attention, found by running it once. That needs no weights.

Whatever would show only in a long context must be found here, or at the trial's far positions.
So a mask is read at the context's end, and an argument that is not known refuses the model.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache
from transformers.masking_utils import sdpa_mask

from kvplane.contract.footprint import FULL_ATTENTION
from kvplane.dataplane.models.implementation import UnfitError
from kvplane.dataplane.models.transformers_backend import hook
from kvplane.dataplane.models.transformers_backend.hook import Call, Mask
from kvplane.kernels.layout import first_seen
from kvplane.kernels.operations import Heads

_TOKENS = 3
_LAYER_TYPES = ("full_attention", "sliding_attention", "attention", "mlp", "moe", "dummy")
_CONTEXT_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len")

_APPLIED = ("scaling", "softcap", "s_aux")
_IGNORED = (
    "sliding_window",  # The mask decides, as it does in eager attention.
    "is_causal",
    "dropout",
    "position_ids",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
)


@dataclass(frozen=True, kw_only=True)
class Asked:
    """By one call of attention."""

    module: nn.Module
    heads: Heads  # as wide as the wider of keys and values, since the other is padded
    scale: float
    window: int
    score_cap: float
    sinks: Tensor | None


@dataclass(frozen=True)
class Survey:
    calls: tuple[Asked, ...]
    vocab_size: int


@dataclass(frozen=True)
class Context:
    tokens: int
    why_shorter: str = ""  # than the config's


def context_of(config: Any) -> Context:
    """The longest in which a token's results do not depend on the tokens after it."""
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in _CONTEXT_FIELDS)
    longest = next(filter(None, lengths), 0)
    if not isinstance(longest, int) or longest < 1:
        raise UnfitError("its config has no max_position_embeddings, which --hf-overrides can give")
    given = getattr(text, "rope_parameters", None) or {}
    ropes = [each for each in (given, *given.values()) if isinstance(each, dict)]
    for rope in ropes:
        original = rope.get("original_max_position_embeddings", longest)
        if rope.get("rope_type") == "yarn":
            longest = max(longest, int(original * (rope.get("factor") or 1)))
        elif rope.get("rope_type") == "longrope" and original < longest:
            return Context(original, "beyond which its longrope would change the cached keys")
    return Context(longest)


def require_only_attention(config: Any) -> None:
    """The trial would show most of these too, but only after the download."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(kinds) - set(_LAYER_TYPES)):
        raise UnfitError(
            f"it has layers of the type {' and '.join(others)}, and only full and sliding "
            "attention run this way"
        )


def survey(model: Any, context: int) -> Survey:
    calls: list[Call] = []

    def note(call: Call) -> Tensor:
        calls.append(call)
        return call.query.new_zeros(*call.query.shape[:2], call.value.shape[-1])

    zeros = torch.zeros(_TOKENS, dtype=torch.int64, device=model.device)
    with (
        hook.blaming_model("with kvplane's attention"),
        _WithoutValues() if zeros.is_meta else nullcontext(),  # type: ignore[no-untyped-call]
    ):
        logits = hook.forward(model, zeros, zeros, note)
    if not calls:
        raise UnfitError("it never calls attention")
    if logits.shape[:-1] != (_TOKENS,) or model.get_output_embeddings() is None:
        raise UnfitError("it does not give one row of logits for each token")

    @cache
    def window_of(mask: Mask) -> int:
        if not _is_causal(mask, window := mask.local_size or FULL_ATTENTION, context):
            raise UnfitError("its mask is neither causal nor causal within a sliding window")
        return window

    asked = tuple(_asked(call, window_of) for call in calls)
    masked = {each.window for each in asked}
    for layer in DynamicCache(config=model.config).layers:
        if (kept := getattr(layer, "sliding_window", context)) < context and kept not in masked:
            raise UnfitError(f"its cache has a window of {kept}, which none of its masks has")
    return Survey(
        calls=asked,
        vocab_size=min(logits.shape[-1], model.config.get_text_config().vocab_size),
    )


def _asked(call: Call, window_of: Callable[[Mask], int]) -> Asked:
    arguments = {name: value for name, value in call.arguments.items() if value is not None}
    if unknown := sorted(arguments.keys() - {*_APPLIED, *_IGNORED}):
        raise UnfitError(f"its attention takes {' and '.join(unknown)}, which kvplane's does not")
    if not isinstance(call.mask, Mask):
        raise UnfitError("its attention has a mask of its own making, or none")
    tokens, query, _, size = call.query.shape
    kv = call.key.shape[1]
    shapes = {call.key.shape[:3], call.value.shape[:3], (tokens, kv, call.query.shape[2])}
    if shapes != {(_TOKENS, kv, 1)} or query % kv:
        raise UnfitError("its attention does not have one query, key and value for each token")
    sinks = arguments.get("s_aux")
    if sinks is not None and sinks.shape != (query,):
        raise UnfitError("its attention does not have one sink for each head")
    return Asked(
        module=call.module,
        heads=Heads(query=query, kv=kv, size=max(size, call.value.shape[-1])),
        scale=float(arguments.get("scaling", size**-0.5)),
        window=window_of(call.mask),
        score_cap=arguments.get("softcap", 0.0),
        sinks=sinks,
    )


def _is_causal(mask: Mask, window: int, context: int) -> bool:
    """Its rows are read at both ends of the context, and where the window first bites."""
    positions = {0, 1, window - 1, window, window + 1, context // 2, context - 2, context - 1}
    for position in filter(range(context).__contains__, positions):
        expected = torch.zeros(context, dtype=torch.bool)
        expected[first_seen(position, window) : position + 1] = True
        try:
            seen = sdpa_mask(
                batch_size=1,
                q_length=1,
                q_offset=position,
                kv_length=context,
                mask_function=mask.function,
                use_vmap=mask.use_vmap,
                allow_is_causal_skip=False,
            )
            if seen is None or not seen.flatten().equal(expected):
                return False
        except (IndexError, RuntimeError):  # It reads the pass's own tensors, not positions alone.
            return False
    return True


class _WithoutValues(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """On the meta device, an operation that needs values, as routing does, gets zeros."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            result = func(*tree_map_only(Tensor, _zeros, args), **kwargs)
            return result if "device" in kwargs else tree_map_only(Tensor, _meta, result)


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, device="cpu") if like.is_meta else like


def _meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta")
