"""What a gateway needs of the model to template, tokenize and sample for it."""

import hashlib
import io
import json
import zipfile
from dataclasses import asdict

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from kvplane.dataplane.frontend.engine_client import EngineClient
from kvplane.dataplane.frontend.grpc.vllm_engine.media import takes_images
from kvplane.dataplane.images.processor import Processor
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.text.tokenizer import Tokenizer

_CHUNK_BYTES = 1 << 20


def model_info(engine: EngineClient, ready: Ready) -> pb.GetModelInfoResponse:
    folder = engine.tokenizer.folder
    config = json.loads(engine.tokenizer.configs["config.json"])
    defaults = asdict(engine.settings.defaults)
    del defaults["max_new_tokens"]  # the node applies it
    return pb.GetModelInfoResponse(
        model_path=str(folder),
        # Not the hub's name, for which a gateway would download whatever revision is newest.
        tokenizer_path=str(folder),
        served_model_name=engine.model_name,
        is_generation=True,
        supports_vision=takes_images(engine, ready),
        max_context_length=ready.max_model_len,
        max_req_input_len=ready.max_model_len - 1,
        vocab_size=ready.vocab_size,
        model_type=config.get("model_type"),
        architectures=config.get("architectures"),
        eos_token_ids=sorted(ready.eos_token_ids | engine.tokenizer.eos_token_ids),
        pad_token_id=config.get("pad_token_id"),
        bos_token_id=config.get("bos_token_id"),
        default_sampling_params_json=json.dumps(defaults),
    )


def tokenizer_chunks(
    tokenizer: Tokenizer, processor: Processor | None = None
) -> list[common_pb2.GetTokenizerChunk]:
    """A zip of the tokenizer and template as the node uses them. Equal files give equal bytes."""
    config = json.loads(tokenizer.configs["tokenizer_config.json"])
    files: dict[str, str | bytes] = {
        **tokenizer.configs,
        "tokenizer.json": tokenizer.serialized,
        "tokenizer_config.json": json.dumps(config | {"chat_template": tokenizer.chat_template}),
    }
    if processor:
        files["preprocessor_config.json"] = json.dumps(processor.settings)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    starts = range(0, len(data), _CHUNK_BYTES)
    chunks = [common_pb2.GetTokenizerChunk(data=data[at : at + _CHUNK_BYTES]) for at in starts]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
