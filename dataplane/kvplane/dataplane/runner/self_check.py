"""Checks a back end against the reference at start-up, on layers of the model's own shape."""

import dataclasses
import os
import random
import sys
import zlib
from array import array
from collections.abc import Callable, Sequence
from itertools import product
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvplane.common.child import Child
from kvplane.dataplane.models.blocks.attention import Attention
from kvplane.dataplane.models.blocks.layer import Layer
from kvplane.dataplane.models.config import ModelConfig
from kvplane.dataplane.models.layers import cache_dtype, forward_pass
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.routing_check import check_routing
from kvplane.kernels.cpu.backend import CpuKernels
from kvplane.kernels.cuda.backend import CudaKernels, variant_for
from kvplane.kernels.cuda.device import Device
from kvplane.kernels.images import Span
from kvplane.kernels.interface import KernelError, Kernels
from kvplane.kernels.layout import Layout
from kvplane.kernels.operations import Recur
from kvplane.kernels.random_weights import random_matrix
from kvplane.kernels.reference.backend import ReferenceKernels
from kvplane.kernels.reference.recurrence import StateView
from kvplane.kernels.sampling import Penalty
from kvplane.kernels.weights import Weight

Steps = Sequence[Sequence[int]]
"""Each row's chunk in each step."""

CPU_STEPS = ((70, 5, 1), (1, 19, 1), (1,))
"""Ragged prefills, a mixed batch, and a lone decode."""

CUDA_STEPS = ((520, 5, 1), (1, 19, 1), (17, 1, 1), (1, 1, 1), (1, 1, 1), (1,))
"""Also a chunk and a decode whose contexts are split, and padded graphs of both kinds, each of
which is replayed on other inputs."""

QUANTISED_CUDA_STEPS = (*CUDA_STEPS, (40,))
"""Quantised weights have a kernel of their own for so many tokens."""

IMAGE = Span(start=3, length=42, grid=(6, 7))
"""In the first row's prompt, if the model takes images. It is longer than a miniature's window."""

VOCABULARY = 1000
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-3, torch.float16: 1e-3}
"""Of a row's norm. Keys and values that differ in their last bit may round apart in 16 bits."""

ROUNDING_ALLOWANCE = 3
"""A back end with 16-bit activations may err this many times as much as the reference with them."""

FIXED_POINT_TOLERANCE = 2e-3
"""The C back end may attend to a cache of under 32 bits in fixed point, and err by about 7e-4
in each layer."""

INT8_TOLERANCE = 0.08
FP8_TOLERANCE = 0.25
"""Of a row's norm, where what multiplies quantised weights may be rounded to that type. Each
product then errs by up to 1% or 3%. Misplaced codes or scales err by about the norm itself.
The first is for one layer: the errors of several add up as independent ones do."""

INT8_ALLOWANCE = 5
"""Narrow layers magnify rounding, so int8 may also err this many times as much as the reference
does in bfloat16. It mostly errs twice as much."""

E4M3 = torch.finfo(torch.float8_e4m3fn)
KV_SCALES = (0.37, 0.004)
"""Of FP8 keys and values. Neither is a power of two, and the largest values saturate."""

LOG_DECAY = -3.0
"""Of a random recurrent layer, for a token. So its memory spans chunks, as a real one's does."""

LEAST_EPSILON = 1e-3
"""Of norms. A recurrent head may recall next to nothing, and a norm would magnify its rounding."""

SWAPPED = [2, 0, 3, 1]
"""Where each block of a small pool goes in swap space."""

DRAWS = (
    SamplingParams(temperature=0),
    SamplingParams(),
    SamplingParams(temperature=0.9, top_p=0.5),
    SamplingParams(temperature=1.5, top_k=20, top_p=0.8),
    SamplingParams(temperature=1.5, min_p=0.2),
)
SEEDS = 4
NEAR_TIES = 1
"""So many of the draws may differ, since rounding settles a near tie."""

CHILD_TIMEOUT_S = 300
REPORT = "report this with `kvplane doctor`"

Outcome = dict[str, Tensor]
CACHED = "keys and values"


def check_cpu(
    kernels: CpuKernels, config: ModelConfig, dtype: torch.dtype, block_size: int
) -> None:
    """Raise KernelError if the two give different logits, or leave different KV or state."""
    trial = _Trial(config, dtype, block_size, CPU_STEPS)
    actual = trial.run(kernels)
    expected = trial.reference(actual, torch.float32)
    cure = "name another compiler in CC, and report this"
    allowed = TOLERANCE[dtype]
    if config.formats:
        allowed = trial.int8_allowance(actual, expected)
    elif kernels.pairs and dtype == torch.bfloat16:
        allowed = trial.allowance(actual, expected)
    elif cache_dtype(config, dtype) != torch.float32:
        allowed = max(allowed, FIXED_POINT_TOLERANCE) * trial.layers**0.5
    _compare(actual, expected, "the reference's", allowed, cure)
    check_routing(kernels, config, dtype, cure)


def check_cuda(
    device: Device,
    config: ModelConfig,
    dtype: torch.dtype,
    block_size: int,
    graphs: bool,
    fp8_products: bool = False,
) -> None:
    """The same, and also if a swap or a draw is wrong, or graphs differ from eager execution."""
    variant = variant_for(dtype)
    kernels = CudaKernels(device, variant, graphs=False, fp8_products=fp8_products)
    shape = (2, *config.cache_map.shape(len(SWAPPED), block_size)[1:])
    _check_swap(kernels, shape, cache_dtype(config, dtype))
    _check_draws(kernels, config.vocab_size)
    trial = _Trial(
        config, dtype, block_size, QUANTISED_CUDA_STEPS if config.formats else CUDA_STEPS
    )
    eager = trial.run(kernels)
    expected = trial.reference(eager, torch.float32)
    allowed = FP8_TOLERANCE if fp8_products else trial.allowance(eager, expected)
    _compare(eager, expected, "the reference's", allowed, REPORT)
    check_routing(kernels, config, dtype, REPORT)
    if graphs:  # Not to the bit, since a padded batch may get another product kernel.
        kernels = CudaKernels(device, variant, fp8_products=fp8_products)
        replayed = trial.run(kernels)
        if config.fp8_kv:  # The two may have rounded apart, by a whole step.
            eager = trial.reference(replayed, torch.float32)
        cure = "turn graphs off with --enforce-eager, and report this"
        _compare(replayed, eager, "eager execution's when graphs are replayed", allowed, cure)
        check_routing(kernels, config, dtype, cure)


def check_cuda_in_child(
    open_device: Callable[[], Device],
    config: ModelConfig,
    dtype: torch.dtype,
    block_size: int,
    graphs: bool,
    fp8_products: bool = False,
) -> None:
    """A bad access would spoil this process's CUDA context for the reference too."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    checked = config, dtype, block_size, graphs, fp8_products
    child = Child(f"{__name__}:report_check", open_device, *checked, env=env)
    try:
        if not child.connection.poll(CHILD_TIMEOUT_S):
            raise KernelError(f"their check did not end in {CHILD_TIMEOUT_S} s")
        failure = child.connection.recv()
    except (EOFError, ConnectionError):
        failure = f"their check crashed with status {child.stop()}"
    finally:
        child.kill()
    if failure:
        raise KernelError(failure)


def _check_swap(kernels: Kernels, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    blocks = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    pool = blocks.to(kernels.device, copy=True)
    try:
        swap_space = kernels.swap_space(shape, dtype)
    except RuntimeError:  # A host that pins nothing can still serve with --swap-space 0.
        swap_space = torch.empty_like(pool)
    kernels.copy_blocks(pool, swap_space.zero_(), list(enumerate(SWAPPED)))
    kernels.copy_blocks(swap_space, pool.zero_(), [(block, block) for block in SWAPPED])
    if not pool.cpu().float()[:, :, SWAPPED].equal(blocks.float()):
        raise KernelError(f"their blocks come back changed from swap space; {REPORT}")


def _check_draws(kernels: Kernels, vocab_size: int) -> None:
    """Each row's best token is penalised first."""
    settings = [replace(how, seed=seed) for seed, how in enumerate(DRAWS * SEEDS)]
    logits = 2 * torch.randn(len(settings), vocab_size, generator=torch.Generator().manual_seed(0))
    penalties = [
        Penalty(
            row=row,
            counts_row=row,
            new_tokens=array("i", [0, best]),
            prompt_tokens=1,
            repetition=1.2,
            presence=0.5,
            frequency=0.5,
        )
        for row, best in enumerate(logits.argmax(dim=1).tolist())
    ]

    def draw(back_end: Kernels) -> Tensor:
        changed = logits.to(back_end.device, copy=True)
        back_end.penalise(changed, torch.ones_like(changed, dtype=torch.int32), penalties)
        tokens = back_end.download(back_end.draw(changed, settings, range(len(settings))))
        wait = back_end.fence()
        wait()
        return tokens

    wrong = int((draw(kernels) != draw(ReferenceKernels(torch.device("cpu")))).sum())
    if wrong > NEAR_TIES:
        raise KernelError(
            f"their draws differ from the reference's in {wrong} of {len(settings)} rows; {REPORT}"
        )


class _Trial:
    """Some steps of a model with random weights, on shuffled blocks, with every token sampled.

    With recurrent layers, every chunk leaves a checkpoint at its middle.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, block_size: int, steps: Steps
    ) -> None:
        miniature = _softened(config.miniature(VOCABULARY))
        self.layers = len(miniature.layers)
        self._config = replace(miniature, kv_scales=(KV_SCALES,) * self.layers)
        self._dtype = dtype
        chance = random.Random(0)
        groups = self._config.cache_map.groups
        rows = len(steps[0])
        count = rows * (sum(map(max, steps)) // block_size + 1) * len(groups.windows)
        self._kv_blocks = count
        state_blocks = self._config.footprint(block_size, dtype.itemsize).state_blocks
        spare = range(count, count + 2 * rows * state_blocks)
        state_tables = np.reshape(chance.sample(spare, len(spare)), (2, rows, state_blocks))
        states, checkpoints = state_tables.tolist()
        self._cache_shape = self._config.cache_map.shape(count + len(spare), block_size)
        blocks = chance.sample(range(count), count)
        tables = [blocks[row::rows] for row in range(rows)]
        starts = [0] * rows
        spans = {}
        if config.vision:
            generator = torch.Generator().manual_seed(0)
            embeddings = torch.randn(IMAGE.length, config.hidden_size, generator=generator)
            spans[0] = [IMAGE._replace(embeddings=embeddings)]
        self._layouts = []
        for lengths in steps:
            starts = starts[: len(lengths)]
            tables = tables[: len(lengths)]
            tokens = chance.choices(range(self._config.vocab_size), k=sum(lengths))
            middles = np.cumsum(lengths) - 1 - np.array(lengths) // 2
            layout = Layout.of(
                token_ids=tokens,
                starts=starts,
                lengths=lengths,
                block_tables=tables,
                sampled=range(len(tokens)),
                block_size=block_size,
                windows=groups.windows,
                states=states[: len(lengths)] if state_blocks else (),
                checkpoints=dict(zip(middles.tolist(), checkpoints, strict=False)),
                spans=spans,
            )
            self._layouts.append(layout)
            starts = [start + length for start, length in zip(starts, lengths, strict=True)]

    def allowance(self, actual: Outcome, expected: Outcome) -> float:
        """For a back end whose activations have 16 bits."""
        rounding = max(_errors(self.reference(actual), expected).values())
        return max(TOLERANCE[self._dtype], ROUNDING_ALLOWANCE * rounding)

    def int8_allowance(self, actual: Outcome, expected: Outcome) -> float:
        """For one that rounds what multiplies quantised weights to int8."""
        usual: float = INT8_TOLERANCE * self.layers**0.5
        if max(_errors(actual, expected).values()) <= usual:
            return usual  # Many CPUs would be slow to run the reference in bfloat16.
        rounding = max(_errors(self.reference(actual, torch.bfloat16), expected).values())
        return max(usual, INT8_ALLOWANCE * rounding)

    def reference(self, actual: Outcome, weight_dtype: torch.dtype | None = None) -> Outcome:
        """What a back end should have given, where it gave `actual`.

        In FP8 the last bit can move a key or value by an eighth, and a tolerance for that would
        hide faults. So the reference attends to the back end's cache, and leaves its own unrounded.
        """
        cached = actual[CACHED]
        if not self._config.fp8_kv:
            return self.run(ReferenceKernels(cached.device), weight_dtype)
        kernels = ReferenceKernels(cached.device, attended=cached)
        outcome = self.run(kernels, weight_dtype, kv_dtype=torch.float32)
        return outcome | {CACHED: _rounded_towards(cached, outcome[CACHED])}

    def run(
        self,
        kernels: Kernels,
        weight_dtype: torch.dtype | None = None,
        kv_dtype: torch.dtype | None = None,
    ) -> Outcome:
        def read(name: str, shape: tuple[int, ...]) -> Weight:
            generator = torch.Generator(kernels.device).manual_seed(zlib.crc32(name.encode()))
            if format := self._config.format_of(name):
                return random_matrix(shape, format, weight_dtype or self._dtype, generator)
            spread = (3 / shape[1]) ** 0.5 if len(shape) == 2 else 1.5
            weights = torch.empty(shape, device=kernels.device)
            weights.uniform_(-spread, spread, generator=generator)
            if name.endswith("A_log"):
                weights += LOG_DECAY
            return weights.to(self._dtype).to(weight_dtype or self._dtype)

        operations = forward_pass(self._config, read, kernels)
        program = kernels.prepare(operations)
        kv_dtype = kv_dtype or cache_dtype(self._config, self._dtype)
        cache = torch.full(self._cache_shape, torch.nan, dtype=kv_dtype, device=kernels.device)
        recurs = [operation for operation in operations if isinstance(operation, Recur)]
        logits = []
        memories = []
        recents = []
        for layout in self._layouts:
            logits.append(program(layout, cache).clone())
            for operation, table in product(recurs, layout.state_tables):
                memory, recent = StateView(operation, cache, table).read()
                memories.append(memory.flatten())
                recents.append(recent.flatten())
        outcome = {
            "logits": torch.cat(logits),
            CACHED: cache[:, :, : self._kv_blocks].float().nan_to_num(nan=1.0),
        }
        if recurs:
            outcome["recurrent memories"] = torch.stack(memories)
        if recurs and recurs[0].shape.taps > 1:
            outcome["convolution states"] = torch.stack(recents)
        return outcome


def _softened(config: ModelConfig) -> ModelConfig:
    """Sharp attention over random weights would magnify rounding, until it hid any fault."""

    def soften(layer: Layer) -> Layer:
        mixer = layer.mixer
        if isinstance(mixer, Attention) and (mixer.scale or 0) > mixer.head_size**-0.5:
            return dataclasses.replace(layer, mixer=dataclasses.replace(mixer, scale=None))
        return layer

    traits = replace(config.traits, norm_offset=0.0) if config.formats else config.traits
    return replace(
        config,
        layers=tuple(map(soften, config.layers)),
        traits=traits,
        rms_norm_eps=max(config.rms_norm_eps, LEAST_EPSILON),
    )


def _rounded_towards(rounded: Tensor, exact: Tensor) -> Tensor:
    """`exact`, moved towards `rounded` as far as rounding to FP8 could have moved it."""
    exact = exact.clamp(E4M3.min, E4M3.max)
    half_step = exact.abs().clamp(min=E4M3.smallest_normal).log2().floor().exp2() * E4M3.eps / 2
    return rounded.clamp(exact - half_step, exact + half_step)


def _errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    return {
        what: float(((actual[what] - right).norm(dim=-1) / right.norm(dim=-1)).max())
        for what, right in expected.items()
    }


def _compare(actual: Outcome, expected: Outcome, whose: str, allowed: float, cure: str) -> None:
    for what, error in _errors(actual, expected).items():
        if not error <= allowed:
            raise KernelError(
                f"their {what} differ from {whose} by {error:.2g}, where {allowed:.2g} is "
                f"allowed; {cure}"
            )


def report_check(parent: Connection, open_device: Callable[[], Device], *checked: Any) -> None:
    """In the child: send what failed, or None."""
    failure = None
    try:
        check_cuda(open_device(), *checked)
    except KernelError as error:
        failure = " ".join(str(error).split())
    except Exception as error:  # whatever torch, CuPy or the driver raises
        failure = f"their check failed with {type(error).__name__}: {error}".splitlines()[0]
    parent.send(failure)
