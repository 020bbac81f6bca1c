"""Sampling noise as a pure function of (seed, position), the same on every device."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def exponential_noise(
    seeds: Sequence[int], positions: Sequence[int], count: int
) -> NDArray[np.float32]:
    """`count` positive draws from the unit exponential distribution, for each seed and position."""
    by_seed = _mix(np.array(seeds, np.uint64) + GOLDEN_RATIO)
    keys = _mix(by_seed + np.array(positions, np.uint64) * GOLDEN_RATIO)
    bits = _mix(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    noise: NDArray[np.float32] = (-np.log(uniform)).astype(np.float32)
    return noise


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: every input bit reaches every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
