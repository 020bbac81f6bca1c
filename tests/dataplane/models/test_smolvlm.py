"""The real SmolVLM in float32, through the real engine, against transformers' greedy tokens."""

from array import array
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.images.processors import load_processor
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.protocol.sampling import SamplingParams
from support.seeing import Seeing, transformers_model
from support.world import output_of

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNTILED = {"do_image_splitting": False}
TWO_TILES = {"size": {"longest_edge": 1024}}
TOKENS = 12
CHUNK = 48  # A span has 64 tokens.


def drawing(shape, colour):
    picture = Image.new("RGB", (480, 240), "white")
    getattr(ImageDraw.Draw(picture), shape)((150, 30, 330, 210), fill=colour)
    return picture


CIRCLE = drawing("ellipse", "red")
SQUARE = drawing("rectangle", "blue")


class Case:
    """transformers makes the prompt and the answer. Our own processor makes the spans."""

    def __init__(self, folder, model, processor, pictures, question, tuning):
        parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=pictures, return_tensors="pt", **tuning)
        self.prompt = inputs["input_ids"][0].tolist()
        with torch.no_grad():
            [whole] = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        self.answer = whole[len(self.prompt) :].tolist()
        self.words = processor.decode(self.answer)

        ours = load_processor(folder, ImageOptions(mm_processor_kwargs=tuning))
        spans = [span for picture in pictures for span in ours.process(picture).spans]
        [places] = np.nonzero(np.array(self.prompt) == model.config.image_token_id)
        starts = places[:: ours.most_span_tokens].tolist()
        self.spans = tuple(replace(s, start=at) for s, at in zip(spans, starts, strict=True))

    def submit(self, world, **fields):
        greedy = SamplingParams(temperature=0)
        return world.submit(
            self.prompt, len(self.answer), sampling=greedy, images=self.spans, **fields
        )


@pytest.fixture(scope="module")
def folder():
    return fetch_model(MODEL).folder


@pytest.fixture(scope="module")
def ask(folder):
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    return partial(Case, folder, transformers_model(folder), processor)


@pytest.fixture(scope="module")
def runner(folder):
    return Seeing(folder, dtype="float32", block_size=16, blocks=64)


def assert_chunks_end_inside(spans, runner):
    assert len(runner.encoded) == len(spans)
    for span in spans:
        assert any(span.start < end < span.end for end in runner.chunk_ends)


@pytest.mark.large
@pytest.mark.parametrize(
    ("tuning", "spans"), [(UNTILED, 1), (TWO_TILES, 3)], ids=["whole", "tiled"]
)
def test_one_picture_in_chunks_that_end_inside_it_and_on_a_resume(tuning, spans, runner, ask):
    case = ask([CIRCLE], "What colour is the circle?", tuning)
    assert len(case.spans) == spans
    assert "red" in case.words.lower()
    for given in (0, len(case.answer) // 2):
        world = runner.world(max_num_batched_tokens=CHUNK)
        output = array("i", case.answer[:given]).tobytes()
        request = case.submit(world, attempt=int(given > 0), output=output)
        world.drain()
        assert_chunks_end_inside(case.spans, runner)
        assert output_of(request) == case.answer


@pytest.mark.system
def test_several_pictures_in_chunks_that_end_inside_them_and_after_preemption(runner, ask):
    case = ask([SQUARE, CIRCLE], "What does each picture show?", UNTILED)
    world = runner.world(max_num_batched_tokens=CHUNK, max_num_seqs=1, prefix_caching=False)
    victim = case.submit(world, priority=1)
    while len(output_of(victim)) < 2:
        world.step()
    world.submit([5, 6, 7], 1)
    world.drain()
    assert victim.preemptions == 1
    assert_chunks_end_inside(case.spans, runner)
    assert output_of(victim) == case.answer
