"""A saved model's tensors as a tree of plain modules, which any quantiser takes.

Quantisers know only `Linear`, so each matrix of a stack becomes one, and is stacked again later.
"""

import re
from collections import defaultdict

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig

_OF_A_STACK = re.compile(r"(.+)\.expert_\d+\.(\w+)")


def linear_modules(folder):
    root = nn.Module()
    root.config = AutoConfig.from_pretrained(folder)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 3 and (".experts." in name or ".block_sparse_moe." in name):
            for index, matrix in enumerate(tensor):
                _add(root, f"{name.removesuffix('.weight')}.expert_{index}.weight", matrix)
        else:
            _add(root, name, tensor)
    return root


def _add(root, name, tensor):
    *path, last = name.split(".")
    module = root
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = getattr(module, part)
    module.register_parameter(last, nn.Parameter(tensor.clone(), requires_grad=False))
    if last == "weight" and tensor.ndim == 2:
        module.__class__ = nn.Embedding if "embed_tokens" in name else nn.Linear
        module.out_features, module.in_features = tensor.shape
        module.num_embeddings, module.embedding_dim = tensor.shape
        if not hasattr(module, "bias"):
            module.register_parameter("bias", None)


def stacked(tensors):
    """Granite's stacks are modules. Others are parameters, which transformers names so."""
    stacks = defaultdict(list)
    others = {}
    for name, tensor in tensors.items():
        if match := _OF_A_STACK.fullmatch(name):
            module, part = match.groups()
            is_module = module.endswith("_linear")
            end = f".{part}" if is_module else part.removeprefix("weight")
            stacks[module + end].append(tensor)
        else:
            others[name] = tensor
    return others | {name: torch.stack(each) for name, each in stacks.items()}
