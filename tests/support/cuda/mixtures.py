"""Programs of experts, and of operations on rows, made without a checkpoint or a config."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.elementwise import Elementwise
from kvplane.kernels.cuda.experts import Router
from kvplane.kernels.cuda.stacks import ExpertTiling
from kvplane.kernels.formats import Format
from kvplane.kernels.operations import (
    Activation,
    Buffer,
    Embed,
    Experts,
    Heads,
    Norm,
    Project,
    Routing,
)
from kvplane.kernels.random_weights import random_matrix
from kvplane.kernels.reference.backend import ReferenceKernels
from kvplane.kernels.weights import Quantised
from support.cuda.steps import Pool
from support.formats import FORMATS

VOCABULARY = 256
TWO_CHOSEN = Routing(chosen=2)

EMULATED_FORMATS = {
    torch.float16: (None, "AWQ", "FP8 by row"),
    torch.bfloat16: (None, "MXFP4", "FP8 by block", "Q6_K"),
}
"""Each way of laying out tiles. They are dequantised by the code that test_quantised.py covers."""

BUILT_TOGETHER = [
    (Router(dtype), Elementwise(dtype), *(ExpertTiling(dtype, FORMATS.get(n)) for n in names))
    for dtype, names in EMULATED_FORMATS.items()
]


class Parts:
    """Random weights that are the same for every back end. The reference's are in float32."""

    def __init__(self, kernels, dtype):
        self.kernels = kernels
        self._dtype = dtype
        self._kept = torch.float32 if isinstance(kernels, ReferenceKernels) else dtype
        self._generator = torch.Generator(kernels.device).manual_seed(3)

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.kernels.device)

    def norm(self, width):
        return Norm(1 + 0.2 * self.noise(width), 1e-5)

    def rounded(self, tensor):
        return tensor.to(self.kernels.device, self._dtype).to(self._kept)

    def weight(self, outputs, inputs, format=None, bias=False):
        weight = random_matrix((outputs, inputs), format, self._dtype, self._generator)
        if isinstance(weight, Quantised):
            weight = replace(weight, dtype=self._kept)
        else:
            weight = self.rounded(weight)
        return weight, self.rounded(0.3 * self.noise(outputs)) if bias else None

    def project(self, x, width, format=None, bias=False, **how):
        matrix = self.kernels.pack(*self.weight(width, x.width, format, bias))
        return Project(x, matrix, Buffer(width, x.sampled_only), **how)

    def embed(self, table):
        return Embed(self.kernels.pack(self.rounded(table)), Buffer(table.shape[1]))


@dataclass(frozen=True)
class Mixture:
    """By default no size is a multiple of a tile or a band."""

    experts: int = 6
    routing: Routing = TWO_CHOSEN
    hidden: int = 136
    inner: int = 40
    format: Format | None = None
    biases: bool = False
    activation: Activation = Activation.SILU
    choice_bias: bool = False
    scales: bool = False
    spread: float = 1.0  # of the inputs

    def __call__(self, parts):
        """The router reads exact numbers, so that the reference makes the same choices."""
        embed = parts.embed(self.spread * parts.noise(VOCABULARY, self.hidden))
        router = parts.project(embed.out, self.experts, bias=self.biases)
        return [embed, router, self.operation(parts, embed.out, router.out)]

    def operation(self, parts, x, logits):
        def stack(outputs, inputs, gated):
            weights = (
                parts.weight(outputs, inputs, self.format, self.biases) for _ in range(self.experts)
            )
            return parts.kernels.pack_experts(weights, self.experts, gated=gated)

        return Experts(
            x=x,
            logits=logits,
            routing=self.routing,
            gate_up=stack(2 * self.inner, self.hidden, gated=True),
            down=stack(self.hidden, self.inner, gated=False),
            out=Buffer(self.hidden, x.sampled_only),
            activation=self.activation,
            choice_bias=0.2 * parts.noise(self.experts) if self.choice_bias else None,
            scales=1 + parts.noise(self.experts).abs() if self.scales else None,
        )


class Runner:
    """Runs the operations that `model` makes of some Parts, on one request."""

    def __init__(self, kernels, model, dtype):
        self.program = kernels.prepare(model(Parts(kernels, dtype)))
        self._pool = Pool([4096], block_size=1024)
        shape = Heads(1, 1, 1).cache_shape(1, self._pool.blocks, self._pool.block_size)
        self._cache = torch.zeros(shape, dtype=dtype, device=kernels.device)

    def __call__(self, token_ids, sampled=None):
        layout = self._pool.layout([(0, len(token_ids))], list(token_ids))
        if sampled is not None:
            layout = replace(layout, sampled=np.array(sampled, layout.sampled.dtype))
        return self.program(layout, self._cache).clone()


def on_cuda(device, model, dtype=torch.float16, graphs=True):
    return Runner(CudaKernels(device, variant_for(dtype), graphs), model, dtype)


def on_reference(device, model, dtype=torch.float16):
    return Runner(ReferenceKernels(device.where), model, dtype)
