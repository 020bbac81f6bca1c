"""The start-up check of routing, with a model's number of experts but narrow ones.

Rounding can settle a near tie between two experts either way, and the outputs then differ by far
more than any tolerance. So the layers of `self_check.py` choose all of their few experts. Here the
router reads inputs that no back end has to round, and tokens near a tie are left out.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kvplane.dataplane.models.blocks.experts import Mixture
from kvplane.dataplane.models.config import LAYERS, ModelConfig
from kvplane.kernels.formats import Format
from kvplane.kernels.interface import KernelError, Kernels
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Buffer, Embed, ExpertMatrices, Experts, Project
from kvplane.kernels.random_weights import random_matrix
from kvplane.kernels.reference.backend import ReferenceKernels
from kvplane.kernels.reference.experts import route
from kvplane.kernels.weights import Weight

WIDTH = 64
STEPS = (120, 20, 19, 1, 1)
"""The tokens of each. Two of them replay a graph that was captured with other choices."""

CANDIDATES = 4 * sum(STEPS)
NUDGES = 4
NUDGE = 1e-3
"""Of a logit. Summing its products in another order moves it by about 1e-6."""

TOLERANCE = 0.08
"""Of a row's norm. Rounding errs by up to 0.04, and one wrong expert in ten by more than 0.2."""


def check_routing(kernels: Kernels, config: ModelConfig, dtype: torch.dtype, cure: str) -> None:
    """Raise KernelError if the back end chooses or weighs experts unlike the reference."""
    for mixture, format in _kinds_of(config).items():
        error = _error(kernels, mixture, format, dtype)
        if not error <= TOLERANCE:
            raise KernelError(
                f"their mixtures of {mixture.routing.chosen} of {mixture.experts} experts differ "
                f"from the reference's by {error:.2g}, where {TOLERANCE} is allowed; {cure}"
            )


def _kinds_of(config: ModelConfig) -> dict[Mixture, Format | None]:
    """Each with the format of one of its matrices."""
    kinds: dict[Mixture, Format | None] = {}
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mlp, Mixture) and layer.mlp not in kinds:
            name = f"{LAYERS}{index}.{layer.mlp.each[0].down}.weight"
            kinds[layer.mlp] = config.formats.get(name)
    return kinds


def _error(kernels: Kernels, mixture: Mixture, format: Format | None, dtype: torch.dtype) -> float:
    reference = ReferenceKernels(torch.device("cpu"))
    embed, router, experts = _operations(reference, mixture, format, dtype)
    cache = torch.empty(1, 2, 1, 1, CANDIDATES, WIDTH, dtype=dtype)  # which nothing uses
    logits = reference.prepare([embed, router])(_layout(list(range(CANDIDATES))), cache)
    tokens = _far_from_ties(experts, logits)[: sum(STEPS)]
    expected = reference.prepare([embed, router, experts])(_layout(tokens), cache)

    program = kernels.prepare(_operations(kernels, mixture, format, dtype))
    cache = cache.to(kernels.device)
    steps = (tokens[start:end] for start, end in pairwise(accumulate(STEPS, initial=0)))
    actual = torch.cat([program(_layout(step), cache).to("cpu", copy=True) for step in steps])
    norms = expected.norm(dim=1)
    # In so narrow a row the terms may happen to cancel, which would magnify their rounding.
    return float(((actual - expected).norm(dim=1) / norms.maximum(norms.median())).max())


def _layout(tokens: list[int]) -> Layout:
    return Layout.of(tokens, [0], [len(tokens)], [[0]], (), block_size=CANDIDATES)


def _far_from_ties(experts: Experts, logits: Tensor) -> list[int]:
    """The tokens whose experts stay the same when the logits are nudged, one way or the other."""

    def chosen(logits: Tensor) -> Tensor:
        return route(experts, logits)[0].sort().values

    generator = torch.Generator().manual_seed(0)
    nudges = NUDGE * torch.randn(NUDGES, *logits.shape, generator=generator)
    nudged = torch.stack([chosen(logits + nudge) for nudge in (*nudges, *-nudges)])
    steady = (nudged == chosen(logits)).all(dim=2).all(dim=0)
    tokens: list[int] = steady.nonzero().flatten().tolist()
    return tokens


def _operations(
    kernels: Kernels, mixture: Mixture, format: Format | None, dtype: torch.dtype
) -> tuple[Embed, Project, Experts]:
    """The same numbers for every back end. The reference gets them in float32."""
    generator = torch.Generator().manual_seed(0)
    count = mixture.experts
    widen = isinstance(kernels, ReferenceKernels)

    def matrix(outputs: int, format: Format | None = None) -> Weight:
        weight = random_matrix((outputs, WIDTH), format, dtype, generator)
        if not widen:
            return weight
        return weight.float() if isinstance(weight, Tensor) else weight.dequantised()

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype).float()

    def matrices(rows: int, gated: bool) -> ExpertMatrices:
        weights = matrix(count * rows, format)
        biases = noise(count, rows) / 4 if mixture.expert.bias else [None] * count
        each = ((weights[i * rows : (i + 1) * rows], biases[i]) for i in range(count))
        return kernels.pack_experts(each, count, gated=gated)

    x = Buffer(WIDTH)
    logits = Buffer(count)
    table = noise(CANDIDATES, WIDTH).to(torch.float32 if widen else dtype)
    router = kernels.pack(matrix(count), noise(count) / 4 if mixture.router_bias else None)
    mean_score = 0.5 if mixture.routing.sigmoid else 1 / count
    choice_bias = (noise(count) * mean_score / 4).to(kernels.device)
    experts = Experts(
        x=x,
        logits=logits,
        routing=mixture.routing,
        gate_up=matrices(2 * WIDTH, gated=True),
        down=matrices(WIDTH, gated=False),
        out=Buffer(WIDTH),
        activation=mixture.expert.activation,
        choice_bias=choice_bias if mixture.choice_bias else None,
        scales=(noise(count) / 4).exp().to(kernels.device),
    )
    return Embed(kernels.pack(table), x), Project(x, router, logits), experts
