"""A gateway's images: their URLs for the node to read, or the tensors that it has made of them.

Its hashes and its places for them are not used. The node works out both from what it is sent.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.errors import invalid
from kvplane.dataplane.frontend.images.attachments import Attachments
from kvplane.dataplane.frontend.request import Prompt, TokensAndImages, TokensAndTensors
from kvplane.dataplane.protocol.messages import Ready

ONLY_IMAGES = "This node takes no audio and no video. Leave them out."

_IMAGE = common_pb2.MODALITY_UNSPECIFIED, common_pb2.IMAGE
_DTYPES = "uint8", "uint32", "int64", "float32"
_OWN_NAMES = {"pixel_position_ids": "image_position_ids"}  # by vLLM's


def prompt_of(request: pb.GenerateRequest) -> Prompt:
    references = request.media_refs.items
    processed = request.mm_inputs if request.HasField("mm_inputs") else None
    if not (references or processed):
        return request.text if request.HasField("text") else list(request.tokenized.input_ids)
    param = "media_refs" if references else "mm_inputs"
    if (references and processed) or not request.HasField("tokenized"):
        raise invalid(param, "Images need tokenized input, and either media_refs or mm_inputs.")
    if any(item.modality not in _IMAGE for item in references or [processed]):
        raise invalid(param, ONLY_IMAGES)
    tokens = list(request.tokenized.input_ids)
    if processed is None:
        attachments = Attachments()
        return TokensAndImages(tokens, [attachments.add(item.url) for item in references])
    given = {**processed.model_specific_tensors, "pixel_values": processed.pixel_values}
    tensors = {_OWN_NAMES.get(name, name): _array(name, each) for name, each in given.items()}
    return TokensAndTensors(tokens, tensors)


def takes_images(engine: EngineClient, ready: Ready) -> bool:
    return bool(engine.settings.image_processor and ready.most_span_tokens)


def server_info(engine: EngineClient, ready: Ready) -> dict[str, Any]:
    """It asks for files if the gateway can pass them on, and else for pixels as bytes."""
    if not takes_images(engine, ready):
        return {}
    settings = engine.settings
    return {
        "mm_processor": "inprocess",
        "mm_processor_source": "default",
        "mm_media_ref_schemes": "http,https,data" if settings.allowed_media_domains else "data",
        "mm_device_do_normalize": True,
        "mm_item_limits": f"image={settings.images.limit_mm_per_prompt},video=0",
        "mm_encoder_budget": ready.most_span_tokens,
    }


def _array(name: str, tensor: pb.TensorData) -> NDArray[Any]:
    about = f"In mm_inputs, {name[:100]}"
    if tensor.WhichOneof("payload") != "inline":
        cure = "Run the gateway with --multimodal-tensor-transport inline."
        raise invalid("mm_inputs", f"{about} is not in the message. {cure}")
    if tensor.dtype not in _DTYPES:
        raise invalid("mm_inputs", f"{about} is {tensor.dtype[:40]!r}. Send one of {_DTYPES}.")
    data = tensor.inline
    shape = tuple(tensor.shape)
    if len(shape) > 5 or len(data) != math.prod(shape) * np.dtype(tensor.dtype).itemsize:
        raise invalid("mm_inputs", f"{about} does not fill its shape. Check the gateway.")
    if not data:
        raise invalid("mm_inputs", f"{about} is empty. Check the gateway.")
    return np.frombuffer(data, tensor.dtype).reshape(shape)
