"""Steps and random models for the kernels, made without a checkpoint or a config.

`make gpu-check` uses these on machines that have little more than torch.
"""

import mmap
import random
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, cycle

import torch

from kvplane.kernels.formats import Format
from kvplane.kernels.layout import Layout, first_seen
from kvplane.kernels.operations import (
    Activation,
    Add,
    Attend,
    Buffer,
    Embed,
    Heads,
    KeepSampled,
    Norm,
    Project,
    Recur,
    Recurrence,
    Rotations,
    Rule,
)
from kvplane.kernels.random_weights import random_matrix

MAP_NORESERVE = 0x4000


class Pool:
    """Shuffled blocks for requests of the given lengths. Block 0 is nobody's.

    With `state_blocks`, each request has a state, and `spare_states` more follow for checkpoints.
    """

    def __init__(
        self, lengths, block_size=16, windows=(0,), vocabulary=256, state_blocks=0, spare_states=0
    ):
        self.block_size, self.windows, self._vocabulary = block_size, windows, vocabulary
        self._chance = random.Random(0)
        counts = [-(-length // block_size) * len(windows) for length in lengths]
        counts += [state_blocks] * (len(lengths) + spare_states) if state_blocks else []
        self.blocks = 1 + sum(counts)
        free = iter(self._chance.sample(range(1, self.blocks), sum(counts)))
        tables = [[next(free) for _ in range(count)] for count in counts]
        self.tables = tables[: len(lengths)]
        self.states = tables[len(lengths) :]

    def layout(self, chunks, token_ids=None, every_token=False, checkpoints=None, spans=None):
        """`chunks` has a (start, length) for each request, or None where it sits the step out.

        `checkpoints` gives a state's number by the index of a token. `spans` go by request.
        """
        rows = [row for row, chunk in enumerate(chunks) if chunk]
        starts, lengths = zip(*(chunks[row] for row in rows), strict=True)
        token_ids = token_ids or self._chance.choices(range(self._vocabulary), k=sum(lengths))
        lasts = [end - 1 for end in accumulate(lengths)]
        sampled = range(len(token_ids)) if every_token else lasts
        tables = [self.tables[row] for row in rows]
        states = [self.states[row] for row in rows if self.states]
        copies = {token: self.states[state] for token, state in (checkpoints or {}).items()}
        how = self.block_size, self.windows, states, copies
        spans = {rows.index(row): own for row, own in (spans or {}).items() if row in rows}
        return Layout.of(token_ids, starts, lengths, tables, sampled, *how, spans=spans)

    def cache(self, heads, dtype, starts=(), layers=1):
        """Random where a token at each request's start may look, and NaN everywhere else."""
        shape = heads.cache_shape(layers, self.blocks, self.block_size)
        seen = torch.zeros(self.blocks, 1, self.block_size, 1, dtype=torch.bool)
        for table, start in zip(self.tables, starts, strict=False):
            for group, window in enumerate(self.windows):
                positions = torch.arange(first_seen(start, window), start)
                blocks = torch.tensor(table[group :: len(self.windows)])
                seen[blocks[positions // self.block_size], 0, positions % self.block_size] = True
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return noise.where(seen, torch.nan).to(dtype)


def vast_cache(device, shape, dtype):
    """On the host, pages that are never touched cost nothing."""
    if device.where.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device.where)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    memory = mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize, flags)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class _Weights:
    """The same for every back end on a device. They are rounded to `dtype`, and kept as `kept`."""

    def __init__(self, kernels, dtype, kept, formats=(None,)):
        self._formats = cycle(formats)
        self._kernels, self._dtype, self._kept = kernels, dtype, kept or dtype
        self._generator = torch.Generator(kernels.device).manual_seed(2)

    def noise(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self._kernels.device)

    def matrix(self, outputs, inputs, *, spread=None, bias=False, gated=False):
        if format := next(self._formats):
            shape = outputs * (1 + gated), inputs
            weight = random_matrix(shape, format, self._kept, self._generator)
            biases = (0.3 * self.noise(len(weight))).to(self._dtype) if bias else None
            return self._kernels.pack(weight, biases, gated=gated)
        weight = self.noise(outputs * (1 + gated), inputs).mul_(spread or inputs**-0.5)
        parts = [weight, 0.3 * self.noise(len(weight))] if bias else [weight]
        return self._kernels.pack(*(p.to(self._dtype).to(self._kept) for p in parts), gated=gated)

    def norm(self, width):
        return Norm(1 + 0.2 * self.noise(width), 1e-5)

    def rotations(self, size, scale=1.0):
        frequencies = 10_000 ** (-torch.arange(0, size, 2) / size)
        return Rotations(frequencies.to(self._kernels.device), scale, Buffer(size))


def attention_alone(
    kernels,
    dtype,
    heads,
    window=0,
    kept=None,
    sharpness=1.0,
    head_norms=False,
    scales=(1.0, 1.0),
    rotated=None,
    value_norm=False,
    sink_level=None,
    bidirectional=False,
):
    """A token's queries, keys and values are its row of a random table.

    `rotated` counts the columns that RoPE turns, if not all. Sinks are spread around `sink_level`.
    """
    weights = _Weights(kernels, dtype, kept)
    width, attended = (heads.query + 2 * heads.kv) * heads.size, Buffer(heads.query * heads.size)
    one_hot, qkv, rotations = Buffer(256), Buffer(width), weights.rotations(rotated or heads.size)
    table, identity = (
        kernels.pack(torch.eye(n, dtype=kept or dtype)) for n in (256, attended.width)
    )
    norms = (weights.norm(heads.size), weights.norm(heads.size)) if head_norms else None
    return [
        Embed(table, one_hot),
        rotations,
        Project(one_hot, weights.matrix(width, 256, spread=1), qkv),
        Attend(
            qkv=qkv,
            rotations=None if rotated == 0 else rotations.out,
            heads=heads,
            layer=0,
            out=attended,
            scale=sharpness * heads.size**-0.5,
            window=window,
            head_norms=norms,
            cache_scales=scales,
            value_norm=weights.norm(heads.size) if value_norm else None,
            sinks=None if sink_level is None else sink_level + weights.noise(heads.query),
            bidirectional=bidirectional,
        ),
        Project(attended, identity, Buffer(attended.width)),  # A result is float32.
    ]


QWEN_3_5 = Recurrence(
    Rule.DELTA, key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4
)
GRANITE_4 = Recurrence(
    Rule.MAMBA, key_heads=1, value_heads=128, key_size=128, value_size=64, taps=4
)


def recurrence_alone(kernels, dtype, shape, kept=None, first_line=0):
    """A token's inputs are its row of a random table. Memories last some tens of tokens."""
    weights = _Weights(kernels, dtype, kept)
    one_hot = Buffer(256)
    x = Buffer(shape.inputs)
    out = Buffer(shape.value_heads * shape.value_size)
    table, identity = (kernels.pack(torch.eye(n, dtype=kept or dtype)) for n in (256, out.width))
    recur = Recur(
        x=x,
        shape=shape,
        first_line=first_line,
        out=out,
        filters=0.5 * weights.noise(shape.taps, shape.channels),
        filter_bias=0.3 * weights.noise(shape.channels),
        rate=-0.05 * weights.noise(shape.value_heads).exp(),
        step_bias=weights.noise(shape.value_heads),
        skip=weights.noise(shape.value_heads) if shape.rule == Rule.MAMBA else None,
    )
    return [
        Embed(table, one_hot),
        Project(one_hot, weights.matrix(x.width, 256, spread=1), x),
        recur,
        Project(out, identity, Buffer(out.width)),
    ]


def blocks_of_state(shape, heads, dtype, layers=1, first_line=0, block_size=16):
    """In a cache whose pages `heads` fill."""
    page_lines = heads.kv * block_size * heads.size * dtype.itemsize // (4 * shape.value_size)
    return -(-(first_line + shape.lines) // (2 * layers * page_lines))


@dataclass(frozen=True)
class Decoder:
    """A Llama, or with `extras` a model that has all that any family adds."""

    heads: Heads
    hidden: int
    inner: int
    vocabulary: int
    layers: int  # in each group
    windows: tuple[int, ...] = (0,)
    extras: bool = False
    formats: tuple[Format | None, ...] = (None,)  # which the matrices take in turn

    def operations(self, kernels, dtype, kept=None):
        weights = _Weights(kernels, dtype, kept, self.formats)
        heads, extras = self.heads, self.extras
        hidden, branch, inner = Buffer(self.hidden), Buffer(self.hidden), Buffer(self.inner)
        qkv = Buffer((heads.query + 2 * heads.kv) * heads.size)
        attended = Buffer(heads.query * heads.size)
        rotations = weights.rotations(heads.size, 1.1 if extras else 1.0)
        activation = Activation.GELU if extras else Activation.SILU

        def from_hidden(out, gated=False):
            matrix = weights.matrix(out.width, self.hidden, bias=extras, gated=gated)
            return Project(hidden, matrix, out, weights.norm(self.hidden), activation=activation)

        def to_qkv():
            if len(self.formats) == 1:
                return [from_hidden(qkv)]
            widths = [count * heads.size for count in (heads.query, heads.kv, heads.kv)]
            norm = weights.norm(self.hidden)
            return [
                Project(
                    hidden, weights.matrix(n, self.hidden, bias=extras), qkv, norm, first_column=at
                )
                for n, at in zip(widths, accumulate(widths, initial=0), strict=False)
            ]

        def to_hidden(x):
            matrix = weights.matrix(self.hidden, x.width, bias=extras)
            if extras:
                return Project(x, matrix, branch), Add(branch, hidden, weights.norm(self.hidden))
            return (Project(x, matrix, hidden, accumulate=True),)

        table = weights.matrix(self.vocabulary, self.hidden, spread=1)
        operations = [Embed(table, hidden, 1.5 if extras else 1.0), rotations]
        for layer in range(self.layers):
            for group, window in enumerate(self.windows):
                norms = (weights.norm(heads.size), weights.norm(heads.size)) if extras else None
                how = heads.size**-0.5, group, window, norms
                attend = Attend(qkv, rotations.out, heads, layer, attended, *how)
                operations += [*to_qkv(), attend, *to_hidden(attended)]
                operations += [from_hidden(inner, gated=True), *to_hidden(inner)]
        last, logits = (Buffer(n, sampled_only=True) for n in (self.hidden, self.vocabulary))
        head = weights.matrix(self.vocabulary, self.hidden)
        return [
            *operations,
            KeepSampled(hidden, last),
            Project(last, head, logits, weights.norm(self.hidden)),
        ]


LLAMA_3_8B = Decoder(Heads(32, 8, 128), hidden=4096, inner=14336, vocabulary=128256, layers=32)


def row_error(actual, expected):
    """The worst row's error as a fraction of its norm. It is NaN if any number is."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@contextmanager
def never_waiting(device):
    """It fails if the host waits for the device within this."""
    if device.where.type == "cpu":
        waits = device.queue.waits
        yield
        assert device.queue.waits == waits
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
