"""A mixture of experts, one expert at a time. On a GPU it waits for the routing."""

import torch
from torch import Tensor

from kvplane.kernels.operations import Experts
from kvplane.kernels.reference.arithmetic import multiply, normalise

LEAST_SUM = 1e-20
"""Added to the sum of the chosen scores, since sigmoids may all round to 0."""


def mix_experts(operation: Experts, x: Tensor, logits: Tensor) -> Tensor:
    chosen, weights = route(operation, logits)
    x = normalise(x, operation.norm)
    mixed = x.new_zeros(len(x), operation.out.width)
    for expert in chosen.flatten().bincount().nonzero().flatten().tolist():
        tokens, places = torch.where(chosen == expert)
        inner = multiply(x[tokens], operation.gate_up.each[expert], operation.activation)
        y = multiply(inner, operation.down.each[expert], operation.activation)
        mixed[tokens] += weights[tokens, places, None] * y
    return mixed


def route(operation: Experts, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    routing = operation.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=-1)
    merits = scores if operation.choice_bias is None else scores + operation.choice_bias
    if routing.groups > 1:
        grouped = torch.unflatten(merits, -1, (routing.groups, -1))
        worths = grouped.topk(2).values.sum(dim=-1)
        losers = _best_first(worths)[:, routing.chosen_groups :]
        lost = torch.zeros_like(worths, dtype=torch.bool).scatter(1, losers, True)
        merits = grouped.masked_fill(lost[..., None], -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.renormalise:
        weights /= weights.sum(dim=-1, keepdim=True) + LEAST_SUM
    return chosen, weights if operation.scales is None else weights * operation.scales[chosen]


def _best_first(x: Tensor) -> Tensor:
    return x.argsort(dim=-1, descending=True, stable=True)
