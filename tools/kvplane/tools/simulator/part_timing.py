"""Times a real node's drafter and encoder. A client cannot tell them apart, but the audit does."""

import base64
import io
import random
import time
from http import HTTPStatus

import aiohttp

from kvplane.contract.cost import StepCost
from kvplane.controlplane.audit.query.selection import Selection
from kvplane.controlplane.audit.store.database import reading
from kvplane.tools.simulator.real_node import NodeFailedError, RealNode, Stream
from kvplane.tools.simulator.traffic import read_traffic

# As streams and prompt tokens. A short context and a long one tell a pass from a token.
_BATCHES = ((1, 16), (4, 16), (1, 256), (2, 64), (8, 16))
_OUTPUT_TOKENS = 24
_PICTURES = 2
_PICTURE_SIDE = 448


async def exercise_drafter(node: RealNode, temperature: float, duration_s: float) -> None:
    """Many short requests, since a node tries drafting for each new one."""
    until = time.monotonic() + duration_s
    while True:
        for size, prompt_tokens in _BATCHES:
            prompt_tokens = min(prompt_tokens, node.max_model_len // 2)
            output = min(_OUTPUT_TOKENS, node.max_model_len - prompt_tokens)
            for stream in [Stream(node, prompt_tokens, output, temperature) for _ in range(size)]:
                await stream.reach(output + 1)
        if time.monotonic() >= until:
            return


async def exercise_encoder(node: RealNode) -> bool:
    """False if the node takes no such pictures."""
    async with aiohttp.ClientSession(node.url, timeout=aiohttp.ClientTimeout()) as session:
        for _ in range(_PICTURES):
            content = [{"type": "image_url", "image_url": {"url": _noise()}}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            try:
                async with session.post("/v1/chat/completions", json=body) as response:
                    if response.status == HTTPStatus.BAD_REQUEST:
                        return False
                    response.raise_for_status()
            except aiohttp.ClientError as error:
                raise NodeFailedError(f"a request broke off ({error})") from None
    return True


def recorded_cost(db: str) -> StepCost:
    """Fitted to the one epoch of this audit, as a replay would."""
    with reading(db) as database, database.transaction() as connection:
        [epoch] = Selection().epochs(connection)
        traffic = read_traffic(Selection().segments(connection, epoch))
    return traffic.node.cost if traffic else StepCost()


def _noise() -> str:
    from PIL import Image  # which only nodes need

    pixels = random.randbytes(3 * _PICTURE_SIDE**2)
    file = io.BytesIO()
    Image.frombytes("RGB", (_PICTURE_SIDE, _PICTURE_SIDE), pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
