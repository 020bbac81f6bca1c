"""Describes transformers' model in our terms, for the pool and for `fit`. It reads no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.cuts import Axis, Cut
from kvplane.dataplane.models.blocks.layer import Layer
from kvplane.dataplane.models.blocks.mlp import Mlp
from kvplane.dataplane.models.config import eos_token_ids
from kvplane.dataplane.models.families.decoder import Traits
from kvplane.dataplane.models.implementation import (
    ThroughTransformers,
    TransformersConfig,
    UnfitError,
)
from kvplane.dataplane.models.transformers_backend.architecture import Architecture
from kvplane.dataplane.models.transformers_backend.hook import blaming_model
from kvplane.dataplane.models.transformers_backend.survey import (
    Asked,
    context_of,
    require_only_attention,
    survey,
)
from kvplane.kernels.operations import Activation

_OVERFLOWING_FLOAT16 = ("gemma2", "gemma3")


def describe(choice: ThroughTransformers) -> TransformersConfig:
    architecture = Architecture.of(choice.given)
    with blaming_model("to be described"):
        config = architecture.config
        require_only_attention(config)
        with _blaming_own_attention(architecture):
            context = context_of(config)
            model = architecture.build(torch.bfloat16, torch.device("meta"))
            found = survey(model, context.tokens)
        text = config.get_text_config()
        mlp = Mlp(inner=Axis.of(_inner_width(text)), activation=Activation.SILU)
        own_eos = choice.given.get("eos_token_id"), getattr(text, "eos_token_id", None)
        dtype = choice.given.get("dtype") or choice.given.get("torch_dtype") or text.dtype
        return TransformersConfig(
            vocabulary=Axis.of(found.vocab_size),
            hidden_size=text.hidden_size,
            layers=tuple(Layer(mixer=_attention(asked), mlp=mlp) for asked in found.calls),
            max_position_embeddings=context.tokens,
            eos_token_ids=eos_token_ids(*own_eos, choice.generation.get("eos_token_id")),
            traits=Traits(overflows_float16=text.model_type.startswith(_OVERFLOWING_FLOAT16)),
            dtype=str(dtype).removeprefix("torch."),
            choice=choice,
            parameters={name: Cut.of(*each.shape) for name, each in model.named_parameters()},
            why_shorter=context.why_shorter,
        )


@contextmanager
def _blaming_own_attention(architecture: Architecture) -> Iterator[None]:
    """transformers' test only explains a failure: a vision tower's attention fails it too."""
    try:
        yield
    except UnfitError as error:
        if architecture.model_class._can_set_attn_implementation():
            raise
        raise UnfitError("it does not use transformers' interface for attention") from error


def _attention(asked: Asked) -> Attention:
    return Attention(
        query_heads=Axis.of(asked.heads.query),
        kv_heads=Axis.of(asked.heads.kv),
        head_size=asked.heads.size,
        rope=None,
        window=asked.window,
    )


def _inner_width(text: Any) -> int:
    """An estimate, for a token's activations. Each of its experts takes a copy of the token."""
    sizes = {name: size for name, size in text.to_dict().items() if isinstance(size, int)}
    dense: int = sizes.get("intermediate_size", 4 * text.hidden_size)
    expert: int = sizes.get("moe_intermediate_size", dense) + text.hidden_size
    return max(dense, sizes.get("num_experts_per_tok", 0) * expert)
