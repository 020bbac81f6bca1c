"""A model that takes images: the C back end against the reference."""

import torch

from kvplane.kernels.operations import Heads
from kvplane.kernels.reference.backend import ReferenceKernels
from support.cuda.images import IMAGE_STEPS, spans_for, taking_images
from support.cuda.steps import Decoder, Pool, row_error

MODEL = Decoder(Heads(3, 1, 16), hidden=40, inner=24, vocabulary=50, layers=1, windows=(20, 0))


def test_images_and_the_text_after_them(kernels):
    pool = Pool(list(map(sum, IMAGE_STEPS[-1])), windows=MODEL.windows, vocabulary=MODEL.vocabulary)
    spans = spans_for(MODEL.hidden, "cpu")
    layouts = [pool.layout(chunks, every_token=True, spans=spans) for chunks in IMAGE_STEPS]

    def run(back_end):
        program = back_end.prepare(taking_images(MODEL.operations(back_end, torch.float32)))
        cache = pool.cache(MODEL.heads, torch.float32)
        return torch.cat([program(layout, cache).clone() for layout in layouts])

    assert row_error(run(kernels), run(ReferenceKernels(torch.device("cpu")))) < 1e-4
