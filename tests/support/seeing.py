"""Prompts with pictures of noise for the tiny models of SEEING, and their logits."""

import hashlib
import json
import operator
import random
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from kvplane.dataplane.protocol.images import Array, ImageSpan
from kvplane.dataplane.protocol.sampling import SamplingParams
from kvplane.dataplane.runner.interface import RowImage
from support.recorded_logits import Recording, world_of
from support.tiny_model import IMAGE_TOKEN, SEEING, build_tiny_model
from support.world import output_of

PATCH = 4
SQUARE = 32
KERNEL = 3  # Gemma 4's token is so many patches wide
MERGE = 2  # and Qwen's
GRIDS = [(3, 5), (4, 2), (2, 7)]  # in tokens, for the families that keep a picture's shape
PROCESSORS = {
    "idefics3": {"max_image_size": {"longest_edge": SQUARE}, "size": {"longest_edge": 2 * SQUARE}},
    "gemma3": {"size": {"height": SQUARE, "width": SQUARE}},
    "gemma4": {"patch_size": PATCH, "max_soft_tokens": 70},
    "qwen3_5": {"patch_size": PATCH, "size": {"shortest_edge": 64, "longest_edge": 1024}},
}


def build_seeing_model(folder, name, **overrides):
    arguments = SEEING[name] | overrides
    build_tiny_model(folder, **arguments)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[_kind(name)]))
    if _kind(name) in ("idefics3", "gemma3"):
        length = "image_seq_len" if _kind(name) == "idefics3" else "image_seq_length"
        (folder / "processor_config.json").write_text(json.dumps({length: 16}))
    return folder


def _kind(name):
    model_type = SEEING[name]["model_type"].removesuffix("_moe").removesuffix("_unified")
    return "idefics3" if model_type == "smolvlm" else model_type


@dataclass
class Prompt:
    tokens: list[int]
    spans: list[ImageSpan]

    @property
    def images(self):
        return [RowImage(("", span.digest, span.length), span) for span in self.spans]


def prompt_of(name, pictures, text=7):
    """Each picture is a seed for its pixels. There are `text` tokens around each."""
    words = random.Random(text)
    prompt = Prompt(tokens=words.choices(range(4, 300), k=text), spans=[])
    for place, seed in enumerate(pictures):
        span = _span(_kind(name), seed, GRIDS[place % len(GRIDS)], start=len(prompt.tokens))
        prompt.spans.append(span)
        prompt.tokens += [IMAGE_TOKEN] * span.length + words.choices(range(4, 300), k=text)
    return prompt


def _span(kind, seed, grid, start):
    noise = np.random.default_rng(seed)
    length = grid[0] * grid[1]
    if kind == "gemma4":
        rows, columns = (side * KERNEL for side in grid)
        inputs = {
            "pixel_values": noise.random((rows * columns, 3 * PATCH**2), np.float32),
            "image_position_ids": np.array([(x, y) for y in range(rows) for x in range(columns)]),
        }
    elif kind == "qwen3_5":
        inputs = {
            "pixel_values": noise.standard_normal((length * MERGE**2, 6 * PATCH**2), np.float32),
            "image_grid_thw": np.array([1, grid[0] * MERGE, grid[1] * MERGE]),
        }
    else:
        length = 16
        inputs = {"pixel_values": noise.standard_normal((3, SQUARE, SQUARE), np.float32)}
    return ImageSpan(
        start=start,
        length=length,
        digest=hashlib.sha256(inputs["pixel_values"].tobytes()).digest(),
        inputs={name: Array.of(values) for name, values in inputs.items()},
        grid=grid if kind == "qwen3_5" else (),
    )


def transformers_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def their_logits(model, tokens, spans):
    ids = torch.tensor([tokens])
    is_image = (ids == IMAGE_TOKEN).long()
    inputs = _their_inputs(model.config.model_type, spans, is_image) if spans else {}
    if spans and model.config.model_type == "gemma4_unified":
        # Its forward would make other masks than these, which are those of the rest of Gemma 4.
        inputs["attention_mask"] = model.create_masks_for_generate(
            config=model.config,
            inputs_embeds=torch.empty(1, len(tokens), 0),
            attention_mask=None,
            cache=None,
            position_ids=None,
            mm_token_type_ids=is_image,
        )
    with torch.no_grad():
        return model(input_ids=ids, use_cache=False, **inputs).logits[0]


def _their_inputs(model_type, spans, is_image):
    def each(name):
        return [torch.from_numpy(span.inputs[name].numpy()) for span in spans]

    pixels = each("pixel_values")
    if model_type in ("idefics3", "smolvlm"):
        return {"pixel_values": torch.stack(pixels)[None]}
    if model_type == "gemma3":
        return {"pixel_values": torch.stack(pixels), "token_type_ids": is_image}
    if model_type.startswith("qwen3_5"):
        return {
            "pixel_values": torch.cat(pixels),
            "image_grid_thw": torch.stack(each("image_grid_thw")),
            "mm_token_type_ids": is_image,
        }
    positions = each("image_position_ids")
    if model_type == "gemma4_unified":
        pixels, positions = zip(*map(_joined_patches, pixels, positions), strict=True)
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "pixel_values": pad(pixels, batch_first=True),
        "image_position_ids": pad(positions, batch_first=True, padding_value=-1),
        "mm_token_type_ids": is_image,
    }


def _joined_patches(patches, positions):
    """The picture is put together, and then cut into a square for each token."""
    columns, rows = (positions[-1] + 1).tolist()
    picture = torch.empty(rows * PATCH, columns * PATCH, 3)
    for patch, (x, y) in zip(patches, (positions * PATCH).tolist(), strict=True):
        picture[y : y + PATCH, x : x + PATCH] = patch.view(PATCH, PATCH, 3)
    side = KERNEL * PATCH
    places = [(x, y) for y in range(rows // KERNEL) for x in range(columns // KERNEL)]
    squares = [picture[y * side :, x * side :][:side, :side].flatten() for x, y in places]
    return torch.stack(squares), torch.tensor(places)


def submit(world, prompt, tokens, **fields):
    """transformers would take an image's token in the output for a picture."""
    sampling = SamplingParams(temperature=0, logit_bias=((IMAGE_TOKEN, -100.0),))
    return world.submit(
        prompt.tokens, tokens, sampling=sampling, images=tuple(prompt.spans), **fields
    )


class Seeing(Recording):
    """It also notes the digest of each span that it encodes, and where each chunk ends."""

    def __init__(self, folder, blocks=400, **options):
        super().__init__(folder, **options)
        self.blocks = blocks
        self.allocate(blocks)

    def world(self, **settings):
        """A node that has just started."""
        self._worker.encoder.outputs.clear()
        self.encoded = []
        self.chunk_ends = []
        room = self.encoder_room
        sizes = {
            "encoder_budget": room.budget,
            "encoder_cache": room.cache,
            "whole_spans": room.vision.whole_spans,
        }
        return world_of(self, **sizes | settings)

    def forward(self, batch):
        self.encoded += [image.span.digest for image in batch.encodes]
        self.chunk_ends += map(operator.add, batch.starts, batch.lengths)
        super().forward(batch)


def largest_error(model, world):
    """Of any row of logits, from transformers' for the nearest request."""
    theirs = [
        their_logits(model, request.account.tokens.tolist(), request.submission.images)
        for request in world.requests
    ]
    assert len(world.model.seen) >= sum(len(output_of(request)) for request in world.requests) > 0
    return max(
        min((each[position] - ours).abs().max() for each in theirs if position < len(each))
        for position, ours in world.model.seen
    )
