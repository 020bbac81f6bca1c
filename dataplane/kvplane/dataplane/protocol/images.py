"""The images of a prompt, as the front end hands them to the engine."""

import msgspec


class Array(msgspec.Struct, frozen=True):
    dtype: str  # as NumPy names it
    shape: tuple[int, ...]
    data: bytes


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
