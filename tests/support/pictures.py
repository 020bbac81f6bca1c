"""Pictures that tests draw, and a tokenizer and a front end for each family that takes them."""

import asyncio
import base64
import io
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from kvplane.contract.settings import DEFAULT_CLASSES
from kvplane.dataplane.frontend.auth.caller import identify
from kvplane.dataplane.frontend.auth.credentials import Rights
from kvplane.dataplane.frontend.http.openai.chat import ChatBody, ChatModel
from kvplane.dataplane.frontend.http.openai.parsing import parse
from kvplane.dataplane.frontend.images.reader import ImageReader
from kvplane.dataplane.frontend.preparing import Preparer
from kvplane.dataplane.frontend.settings import ApiSettings
from kvplane.dataplane.frontend.submission import SubmissionBuilder
from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.images.processors import load_processor
from kvplane.dataplane.protocol.messages import Ready
from kvplane.dataplane.text.tokenizer import Tokenizer
from kvplane.dataplane.text.tool_formats import find_tool_style

ANYONE = identify(Rights(), ())
# What the template writes for an image, and the special tokens. The image's own comes last.
MARKUP = {
    "idefics3": (
        "<image>",
        {
            "end_of_utterance_token": "<end_of_utterance>",
            "global_image_token": "<global-img>",
            "fake_image_token": "<fake_token_around_image>",
            "image_token": "<image>",
        },
    ),
    "gemma3": (
        "<start_of_image>",
        {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
    ),
    # Not as the checkpoints spell them, so that tokenizer_config.json must be heeded.
    "gemma4": (
        "<|photo|>",
        {
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "boi_token": "<|photo>",
            "eoi_token": "<photo|>",
            "image_token": "<|photo|>",
        },
    ),
    "qwen3_5": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
            "image_token": "<|image_pad|>",
        },
    ),
}
# As real ones do, it trims each part, and shows the images of a user alone.
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text | trim }}"
    "{% elif message.role == 'user' %}PLACEHOLDER{% endif %}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Each channel has its own, so that a mistake in their order shows.
UNEVEN = {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def drawn(width=40, height=30, seed=0):
    """Noise, in which no two rotations or crops are alike."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def in_base64(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{in_base64(picture)}"


def image_part(given):
    """Of a picture, a file or a URL."""
    url = given if isinstance(given, str) else data_url(given)
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def seeing_tokenizer(family):
    """transformers' own, with the ids that the tiny models of `support.seeing` have."""
    from transformers import PreTrainedTokenizerFast

    from support.tiny_model import EOS, IMAGE_TOKEN, byte_tokenizer

    placeholder, tokens = MARKUP[family]
    fast = byte_tokenizer(IMAGE_TOKEN + 1 - len(tokens)).backend_tokenizer
    fast.add_special_tokens(list(tokens.values()))
    return PreTrainedTokenizerFast(
        tokenizer_object=fast,
        eos_token=EOS,
        pad_token=EOS,
        extra_special_tokens=tokens,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
    )


@cache
def _tokenizer_of(family):
    with TemporaryDirectory() as folder:
        seeing_tokenizer(family).save_pretrained(folder)
        return Tokenizer(Path(folder))


def processor_settings(family):
    from support.seeing import PROCESSORS

    return PROCESSORS[family] | UNEVEN


class SeeingFrontEnd:
    """All that comes before the engine."""

    def __init__(self, family="qwen3_5", *, tuning=None, most_images=100, ready=None, **settings):
        self.tokenizer = _tokenizer_of(family)
        options = ImageOptions(mm_processor_kwargs=tuning, limit_mm_per_prompt=most_images)
        files = {
            "config.json": {"model_type": family},
            "preprocessor_config.json": processor_settings(family),
            "processor_config.json": {"image_seq_len": 16, "image_seq_length": 16},
        }
        with TemporaryDirectory() as folder:
            for name, fields in files.items():
                Path(folder, name).write_text(json.dumps(fields))
            self.processor = load_processor(Path(folder), options)
        self.settings = replace(
            ApiSettings(images=options, image_processor=self.processor), **settings
        )
        limits = {"max_model_len": 4000, "most_span_tokens": 1000} | (ready or {})
        self.ready = Ready(
            vocab_size=320,
            eos_token_ids=frozenset(),
            block_size=16,
            kv_blocks=1000,
            max_num_seqs=4,
            classes=DEFAULT_CLASSES,
            **limits,
        )
        preparer = Preparer(self.settings.queue)
        reader = ImageReader(self.processor, self.tokenizer, self.settings, preparer)
        self.builder = SubmissionBuilder(
            ["m"], self.tokenizer, self.ready, self.settings, preparer, images=reader
        )
        self._model = ChatModel(self.tokenizer, find_tool_style(self.tokenizer, None))

    def request(self, body, kind=ChatBody):
        return parse(kind, json.dumps(body).encode()).chat_request(self._model, ANYONE)

    async def build(self, request):
        [submission] = await self.builder.build([request], self.builder.check(request))
        return submission

    def submit(self, body, kind=ChatBody):
        return asyncio.run(self.build(self.request(body, kind)))

    def ask(self, *parts, **fields):
        return self.submit({"messages": [user(*parts)]} | fields)

    def text_of(self, submission):
        return self.tokenizer.decode(tokens_of(submission), skip_special_tokens=False)


def tokens_of(submission):
    return memoryview(submission.prompt).cast("i").tolist()


def digests_of(submission):
    return [span.digest for span in submission.images]
