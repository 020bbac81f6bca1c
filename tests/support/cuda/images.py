"""Steps with images, for every back end."""

from dataclasses import replace

import torch

from kvplane.kernels.images import AXES, Span
from kvplane.kernels.operations import Attend, Embed, EmbedImages, Rotations

IMAGE_STEPS = [
    [(0, 90), (0, 3), (0, 5)],
    [(90, 1), (3, 18), (5, 9)],
    [(91, 1), (21, 1), (14, 1)],
    [(92, 3), (22, 1), (15, 1)],
]
"""The second request has no image. The last two steps have none either, but follow them."""


def spans_for(width, device):
    """By request. The first image is longer than a window, and crosses tiles of keys and queries.

    The second touches it.
    """
    generator = torch.Generator().manual_seed(3)

    def span(start, rows, columns):
        embeddings = torch.randn(rows * columns, width, generator=generator).bfloat16()
        return Span(start, rows * columns, (rows, columns), embeddings.to(device))

    return {0: [span(3, 7, 10), span(73, 3, 2), span(85, 5, 1)], 2: [span(0, 2, 2), span(6, 2, 3)]}


def taking_images(operations):
    """As in Gemma 4, only the layers with a window are bidirectional."""
    changed = []
    for op in operations:
        if isinstance(op, Embed):
            changed += [op, EmbedImages(op.out, scale=0.7)]
        elif isinstance(op, Rotations):
            changed.append(replace(op, axes=tuple(i % AXES for i in range(len(op.frequencies)))))
        elif isinstance(op, Attend):
            changed.append(replace(op, bidirectional=bool(op.window)))
        else:
            changed.append(op)
    return changed
