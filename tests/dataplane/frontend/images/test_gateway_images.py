"""What smg's protocol can say of images. test_serving_images.py has the real gateway."""

import asyncio

import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from transformers import Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil

from kvplane.dataplane.frontend.errors import ApiError, Failure
from kvplane.dataplane.frontend.grpc.vllm_engine.media import prompt_of
from kvplane.dataplane.frontend.request import GenerationRequest
from support.pictures import (
    ANYONE,
    MARKUP,
    SeeingFrontEnd,
    data_url,
    drawn,
    image_part,
    processor_settings,
    tokens_of,
)

PICTURES = [drawn(), drawn(20, 50, seed=1)]
THEIRS = {"qwen3_5": Qwen2VLImageProcessorPil, "gemma4": Gemma4ImageProcessorPil}


class Gateway:
    def __init__(self, family):
        self.front_end = SeeingFrontEnd(family)
        self.direct = self.front_end.ask(*map(image_part, PICTURES))
        self._family = family

    def tensors(self, as_bytes):
        processor = THEIRS[self._family](**processor_settings(self._family))
        raw = {"do_rescale": False, "do_normalize": False} if as_bytes else {}
        outputs = dict(processor(PICTURES, return_tensors="np", **raw))
        dtype = "uint8" if as_bytes else "float32"
        return outputs | {"pixel_values": outputs["pixel_values"].astype(dtype)}

    def send(self, tokens=None, **fields):
        tokenized = {"input_ids": tokens or tokens_of(self.direct)}
        prompt = prompt_of(pb.GenerateRequest(tokenized=tokenized, **fields))
        return asyncio.run(self.front_end.build(GenerationRequest(prompt=prompt, caller=ANYONE)))

    def unexpanded(self):
        text = f"<|user|>{MARKUP[self._family][0] * 2}<|end|><|assistant|>"
        return self.front_end.tokenizer.encode(text)


def inputs(tensors, **more):
    data = {
        name: {"shape": each.shape, "dtype": each.dtype.name, "inline": each.tobytes()}
        for name, each in tensors.items()
    }
    pixels = data.pop("pixel_values") | more
    return {"pixel_values": pixels, "model_specific_tensors": data, "mm_hashes": ["same", "same"]}


def references(pictures, modality=common_pb2.IMAGE):
    return {"items": [{"modality": modality, "url": data_url(each)} for each in pictures]}


@pytest.mark.parametrize("family", THEIRS)
def test_files_bytes_and_floats_all_give_what_a_direct_request_does(family):
    gateway = Gateway(family)
    direct = gateway.direct
    of_files = gateway.send(gateway.unexpanded(), media_refs=references(PICTURES))
    of_bytes = gateway.send(mm_inputs=inputs(gateway.tensors(as_bytes=True)))
    for each in of_files, of_bytes:
        assert (each.prompt, each.images) == (direct.prompt, direct.images)
    of_floats = gateway.send(mm_inputs=inputs(gateway.tensors(as_bytes=False)))
    assert len({span.digest for span in of_floats.images}) == 2
    for ours, wanted in zip(of_floats.images, direct.images, strict=True):
        assert (ours.start, ours.length, ours.grid) == (wanted.start, wanted.length, wanted.grid)
        pixels = (span.inputs["pixel_values"].numpy() for span in (ours, wanted))
        assert np.array_equal(*pixels)


def test_what_does_not_add_up_is_refused():
    gateway = Gateway("qwen3_5")
    good = gateway.tensors(as_bytes=False)
    pixels = good["pixel_values"]
    grids = good["image_grid_thw"]
    tokens = tokens_of(gateway.direct)
    inside = gateway.direct.images[0].start + 1

    def with_tensors(**changed):
        return {"mm_inputs": inputs(good | changed)}

    cases = [
        (with_tensors(pixel_values=pixels[:-4]), "more patches"),
        (with_tensors(pixel_values=pixels[:, :-1]), "not the inputs"),
        (with_tensors(pixel_values=pixels * np.nan), "not finite"),
        (with_tensors(image_grid_thw=grids[:1]), "more patches"),
        (with_tensors(image_grid_thw=-grids), "no picture has a grid"),
        (with_tensors(image_grid_thw=grids.astype("float32")), "not the inputs"),
        (with_tensors(image_grid_thw=grids.ravel()), "not the inputs"),
        ({"mm_inputs": inputs({"pixel_values": pixels})}, "image_grid_thw"),
        ({"mm_inputs": inputs(good, shape=[2**31, 2**31])}, "does not fill its shape"),
        ({"mm_inputs": inputs(good, dtype="object")}, "is 'object'"),
        ({"mm_inputs": {"pixel_values": {"shm": {}}}}, "transport inline"),
        (with_tensors() | {"tokens": [*tokens, 319]}, "images need it"),
        (with_tensors() | {"tokens": [*tokens[:inside], 5, *tokens[inside:]]}, "interrupt"),
        (with_tensors() | {"media_refs": references(PICTURES)}, "either"),
        ({"tokens": gateway.unexpanded(), "media_refs": references(PICTURES[:1])}, "need it 1"),
        ({"media_refs": references(PICTURES, common_pb2.VIDEO)}, "no video"),
    ]
    for fields, cause in cases:
        with pytest.raises(ApiError, match=cause) as refused:
            gateway.send(**fields)
        assert refused.value.failure is Failure.INVALID
