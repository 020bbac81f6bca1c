"""The longest pause of text streams beside a burst of images, against one call of the encoder.

The call is timed first, in this process, on as many tokens as a step may encode by default. Any
further flags, each with its value, go to `kvplane serve`.

    python benchmarks/image_pause.py [--max-num-encoder-input-tokens 2048]
"""

import argparse
import asyncio
import base64
import io
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import servers
from PIL import Image

from kvplane.dataplane.images.options import ImageOptions
from kvplane.dataplane.models.weights.source import fetch_model
from kvplane.dataplane.runner.interface import Batch, RowImage
from kvplane.dataplane.runner.model_runner import ModelRunner

QUIET_TOKENS = 30
CALLS = 3


def encoder_call_s(folder, processor_kwargs):
    images = ImageOptions(mm_processor_kwargs=processor_kwargs)
    runner = ModelRunner(folder, device="cpu", images=images)
    room = runner.encoder_room
    image = RowImage(("", b"", room.budget), room.vision.blank(room.budget))
    times = []
    for _ in range(1 + CALLS):
        began = time.perf_counter()
        runner.forward(Batch(encodes=[image]))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def question_about_noise(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(384, 768, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


async def stream_text(client, arrivals):
    body = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    body |= {"return_token_ids": True}  # or a token with no text would look like a pause
    async with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line:
                arrivals.append(time.perf_counter())
    raise SystemExit("A text stream ended before the burst did.")


async def one_round(client, streams, questions):
    """The streams' usual gap, their longest pause during the burst, and the burst's length."""
    arrivals = [[] for _ in range(streams)]

    async def more_tokens(count):
        goals = [len(each) + count for each in arrivals]
        while any(len(each) < goal for each, goal in zip(arrivals, goals, strict=True)):
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as tasks:
        texts = [tasks.create_task(stream_text(client, each)) for each in arrivals]
        await more_tokens(QUIET_TOKENS)
        began = time.perf_counter()
        posts = (client.post("/v1/chat/completions", json=each) for each in questions)
        for response in await asyncio.gather(*posts):
            response.raise_for_status()
        burst = time.perf_counter() - began
        await more_tokens(1)
        for text in texts:
            text.cancel()
    gaps = [(later, later - earlier) for each in arrivals for earlier, later in pairwise(each)]
    usual = statistics.median(gap for at, gap in gaps if at < began)
    return usual, max(gap for at, gap in gaps if at >= began), burst


async def report(server, args, call):
    async with httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as client:
        print(f"One encoder call takes {1000 * call:.0f} ms.")
        print(f"{'Usual gap, ms':>14}{'Longest pause, ms':>19}{'In calls':>10}{'Burst, s':>10}")
        for number in range(args.rounds):
            seeds = range(number * args.images, (number + 1) * args.images)
            questions = [question_about_noise(seed) for seed in seeds]
            usual, pause, burst = await one_round(client, args.streams, questions)
            print(f"{1000 * usual:>14.0f}{1000 * pause:>19.0f}{pause / call:>10.2f}{burst:>10.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--images", type=int, default=4, help="in a burst, each in a request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mm-processor-kwargs", default="{}")
    args, flags = parser.parse_known_args()
    folder = fetch_model(args.model).folder
    call = encoder_call_s(folder, json.loads(args.mm_processor_kwargs))
    options = dict(zip(flags[::2], flags[1::2], strict=True))
    options["--mm-processor-kwargs"] = args.mm_processor_kwargs
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.kvplane(folder, Path(scratch), options) as server,
    ):
        asyncio.run(report(server, args, call))


if __name__ == "__main__":
    main()
