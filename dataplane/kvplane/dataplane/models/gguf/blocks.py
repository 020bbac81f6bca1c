"""From the blocks of a GGUF file to the planes of `kernels/formats.py`. No weight changes value.

Each function takes bytes of shape [rows, blocks, the bytes of a block].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.integer[Any]]  # uint8, which numpy's stubs lose in arithmetic
Planes = dict[str, Bytes]
"""Each is the bytes of a plane, and has the rows as its first axis."""


def _q8_0(blocks: Bytes) -> Planes:
    scale, codes = _cut(blocks, 2)
    return {"scales": scale, "codes": codes ^ 128}  # from signed to unsigned


def _q4_0(blocks: Bytes) -> Planes:
    scale, codes = _cut(blocks, 2)
    return {"scales": scale, "codes": _in_order(codes, bits=4, run=16)}


def _q4_k(blocks: Bytes) -> Planes:
    scales, codes = _cut(blocks, 16)
    return _scales_and_minimums(scales) | {"codes": _in_order(codes, bits=4, run=32)}


def _q5_k(blocks: Bytes) -> Planes:
    scales, high_bits, codes = _cut(blocks, 16, 48)
    return _scales_and_minimums(scales) | {
        "codes": _in_order(codes, bits=4, run=32),
        "high_bits": _in_order(high_bits, bits=1, run=32),
    }


def _q6_k(blocks: Bytes) -> Planes:
    codes, high_bits, subscales, scale = _cut(blocks, 128, 192, 208)
    return {
        "codes": _in_order(codes, bits=4, run=64),
        "high_bits": _in_order(high_bits, bits=2, run=32),
        "subscales": subscales,
        "scales": scale,
    }


def _mxfp4(blocks: Bytes) -> Planes:
    exponent, codes = _cut(blocks, 1)
    # A bfloat16 has the same exponent, but its least power of two is a subnormal number.
    scale = np.maximum(exponent.astype("<u2") << 7, 1 << 6)
    return {"scales": scale.view(np.uint8), "codes": _in_order(codes, bits=4, run=16)}


TO_PLANES: dict[str, Callable[[Bytes], Planes]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}


def _cut(blocks: Bytes, *borders: int) -> list[Bytes]:
    """Each part is copied as one item, since numpy is slow to copy a few bytes at a time."""
    parts = np.split(blocks, borders, axis=-1)
    return [part.view(f"V{part.shape[-1]}").copy().view(np.uint8) for part in parts]


def _scales_and_minimums(data: Bytes) -> Planes:
    """Eight subscales and eight subminimums of 6 bits share 12 bytes.

    The first four of each have a byte, whose two spare bits are the highest of the last four.
    """
    scale, minimum, subscales, subminimums, nibbles = _cut(data, 2, 4, 8, 12)

    def all_eight(first: Bytes, low: Bytes) -> Bytes:
        return np.concatenate([first & 63, first >> 6 << 4 | low], axis=-1, dtype=np.uint8)

    return {
        "scales": scale,
        "minimums": minimum,
        "subscales": all_eight(subscales, nibbles & 15),
        "subminimums": all_eight(subminimums, nibbles >> 4),
    }


def _in_order(data: Bytes, bits: int, run: int) -> Bytes:
    """Repack fields of so many bits, so that neighbouring weights share a byte.

    In the file, the lowest fields of a run of bytes are those of the first weights, the fields
    above them those of the next weights, and so on.
    """
    per_byte = 8 // bits
    words = data.view(f"<u{per_byte}").ravel()
    lowest_fields = int.from_bytes(bytes([(1 << bits) - 1] * per_byte))
    # Multiplying by this gathers the lowest field of each byte in the word's highest byte.
    highest_byte = 8 * (per_byte - 1)
    gather = sum(1 << highest_byte - byte * (8 - bits) for byte in range(per_byte))
    fields = (words >> shift & lowest_fields for shift in range(0, 8, bits))
    packed = ((place * gather >> highest_byte).astype(np.uint8) for place in fields)
    stretches = [place.view(f"V{run // per_byte}") for place in packed]
    return np.stack(stretches, axis=-1).view(np.uint8).reshape(data.shape)
