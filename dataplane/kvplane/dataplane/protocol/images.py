"""The images of a prompt, as the front end hands them to the engine."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

CHANNELS = 3

_DTYPES = "float32", "int64"
_MOST_COPIES = 8


class Levels(msgspec.Struct, frozen=True):
    """How bytes stand for a processor's float32 values, exactly, in a quarter of the room or less.

    The bytes come in runs of one channel: red, green, blue, red, and so on.
    """

    values: bytes  # float32: what each of the 256 bytes stands for, in each channel
    run: int
    copies: int = 1  # of each run, for a processor that makes a picture into equal frames


class Array(msgspec.Struct, frozen=True, weakref=True):
    dtype: str  # as NumPy names it
    shape: tuple[int, ...]
    data: bytes
    levels: Levels | None = None

    @staticmethod
    def of(array: NDArray[Any]) -> "Array":
        return Array(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())

    @property
    def is_whole(self) -> bool:
        """Whether `numpy` would succeed, and give no more than a few times what it is given."""
        if self.dtype not in _DTYPES or min(self.shape, default=1) < 1 or len(self.shape) > 4:
            return False
        size = math.prod(self.shape)
        itemsize = np.dtype(self.dtype).itemsize
        if (levels := self.levels) is None:
            return len(self.data) == size * itemsize
        return (
            len(levels.values) == CHANNELS * 256 * itemsize
            and 0 < levels.copies <= _MOST_COPIES
            and len(self.data) * levels.copies == size
            and levels.run > 0
            and len(self.data) % (CHANNELS * levels.run) == 0
        )

    def numpy(self) -> NDArray[Any]:
        """A new array, as the processor gave it."""
        if self.levels is None:
            return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()
        values = np.frombuffer(self.levels.values, self.dtype).reshape(CHANNELS, -1)
        runs = np.frombuffer(self.data, np.uint8).reshape(-1, CHANNELS, 1, self.levels.run)
        whole = np.empty((len(runs), CHANNELS, self.levels.copies, self.levels.run), self.dtype)
        for channel in range(CHANNELS):
            whole[:, channel] = values[channel].take(runs[:, channel])
        return whole.reshape(self.shape)


class ImageSpan(msgspec.Struct, frozen=True):
    """Tokens of a prompt whose embeddings the encoder gives, in one piece of work.

    A picture that its processor cuts into tiles has a span for each.
    """

    start: int
    length: int
    digest: bytes  # of all that the encoder is given
    inputs: dict[str, Array]  # by the names of transformers' processor
    grid: tuple[int, ...] = ()  # its tokens' rows and columns, if positions follow them

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def input_bytes(self) -> int:
        return sum(len(array.data) for array in self.inputs.values())
