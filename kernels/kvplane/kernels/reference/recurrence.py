"""Recurrent layers, a token at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvplane.kernels.layout import NO_CHECKPOINT, Indices, Layout
from kvplane.kernels.operations import UNIT_EPSILON, Recur, Rule


def recur(operation: Recur, x: Tensor, layout: Layout, cache: Tensor) -> Tensor:
    shape = operation.shape
    channels = x[:, : shape.channels]
    steps = functional.softplus(
        x[:, shape.channels :][:, : shape.value_heads] + operation.step_bias
    )
    decays = (operation.rate * steps).exp()
    strengths = x[:, -shape.value_heads :].sigmoid() if shape.rule == Rule.DELTA else steps
    out = x.new_empty(len(x), shape.value_heads, shape.value_size)
    for row, (first, end) in enumerate(pairwise(layout.row_offsets.tolist())):
        own = StateView(operation, cache, layout.state_tables[row])
        memory, recent = own.read() if layout.positions[first] else own.zeros()
        seen = torch.cat((recent, channels[first:end]))
        convolved = (seen.unfold(0, shape.taps, 1) * operation.filters.T).sum(dim=-1)
        queries, keys, values = _heads(
            operation, functional.silu(convolved + operation.filter_bias)
        )
        for index, token in enumerate(range(first, end)):
            key = keys[index, :, :, None]
            news = values[index]
            memory = memory * decays[token, :, None, None]
            if shape.rule == Rule.DELTA:
                news = news - (memory * key).sum(dim=1)
            memory = memory + key * (strengths[token, :, None] * news)[:, None]
            out[token] = (memory * queries[index, :, :, None]).sum(dim=1)
            recent = seen[index + 1 : index + shape.taps]
            if (table := layout.checkpoints[token]) != NO_CHECKPOINT:
                StateView(operation, cache, layout.state_tables[table]).write(memory, recent)
        own.write(memory, recent)
        if operation.skip is not None:
            out[first:end] += operation.skip[:, None] * values
    return out.flatten(1)


class StateView:
    """One layer's part of the state in some blocks."""

    def __init__(self, operation: Recur, cache: Tensor, table: Indices) -> None:
        self._shape = shape = operation.shape
        pages = cache.flatten(0, 1).flatten(2).view(torch.float32)
        per_page = pages.shape[-1] // shape.value_size
        self._lines = torch.unflatten(pages[..., : per_page * shape.value_size], 2, (per_page, -1))
        lines = torch.arange(shape.lines, device=cache.device) + operation.first_line
        page = lines // per_page
        blocks = torch.from_numpy(table).to(cache.device, torch.int64)
        self._places = page % len(pages), blocks[page // len(pages)], lines % per_page

    def zeros(self) -> tuple[Tensor, Tensor]:
        return self._split(self._lines.new_zeros(self._shape.lines, self._shape.value_size))

    def read(self) -> tuple[Tensor, Tensor]:
        """The memory, and the recent tokens' channels."""
        return self._split(self._lines[self._places])

    def write(self, memory: Tensor, recent: Tensor) -> None:
        """The rest of the last line is left as it is."""
        lines = self._lines[self._places]
        for part, source in zip(self._split(lines), (memory, recent), strict=True):
            part.copy_(source)
        self._lines[self._places] = lines

    def _split(self, lines: Tensor) -> tuple[Tensor, Tensor]:
        shape = self._shape
        memory = lines[: shape.memory_lines].view(shape.value_heads, shape.key_size, -1)
        recent = lines[shape.memory_lines :].flatten()[: (shape.taps - 1) * shape.channels]
        return memory, recent.view(shape.taps - 1, shape.channels)


def _heads(operation: Recur, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each with a head for every value head."""
    shape = operation.shape
    width = 2 * shape.key_heads * shape.key_size
    both = torch.unflatten(channels[:, :width], 1, (-1, shape.key_size))
    if shape.rule == Rule.DELTA:
        both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + UNIT_EPSILON)
    queries, keys = both.repeat_interleave(shape.value_heads // shape.key_heads, 1).chunk(2, 1)
    if shape.rule == Rule.DELTA:
        queries = queries * shape.key_size**-0.5
    return queries, keys, torch.unflatten(channels[:, width:], 1, (-1, shape.value_size))
