"""A model as a list of operations, from token ids to logits."""

from dataclasses import replace

import torch

from kvplane.dataplane.models.builder import Builder, SumOverWorkers
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.weights.checkpoint import ReadTensor
from kvplane.kernels.interface import Kernels
from kvplane.kernels.operations import Operation, Project, Scale


def cache_dtype(config: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if config.fp8_kv else dtype


def forward_pass(
    config: ModelConfig,
    read: ReadTensor,
    kernels: Kernels,
    all_reduce: SumOverWorkers | None = None,
) -> list[Operation]:
    """Load the weights into the back end. With `all_reduce`, `config` is that of a shard."""
    traits = config.traits
    model = Builder(config, read, kernels, all_reduce)
    # Early, so that its copies on the way in use memory that the layers have yet to take.
    head = model.table if config.tie_word_embeddings else model.matrix("lm_head")
    model.embed_prompt("hidden", scale=1 / traits.branch_scale)
    for index, layer in enumerate(config.layers):
        model.enter(index)
        layer.build(model)
    model.leave_layers()
    norm = model.hidden_norm("model.norm")
    logits = model.buffer("logits", head.outputs)
    model.emit(
        Project(model.hidden, head, logits, replace(norm, weight=norm.weight * traits.logit_scale))
    )
    if traits.logit_cap:
        model.emit(Scale(logits, cap=traits.logit_cap))
    return model.operations
