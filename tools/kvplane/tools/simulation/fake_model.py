"""A model that computes nothing, and stops each request at a set length."""

from kvplane.dataplane.engine.executor import Batch, Sampling

FILLER, END = 0, 1
STOP_TOKENS = frozenset({END})


def stopping_at(length: int | None) -> Sampling:
    """The fake model ends a request when it has `length` tokens, prompt included.

    The length travels as the seed, which no snapshot holds, so no policy can see it.
    """
    return Sampling(seed=length or 0)


class FakeModel:
    def __init__(self) -> None:
        self._tokens: list[int] = []

    def submit(self, batch: Batch) -> None:
        rows = zip(batch.starts, batch.lengths, batch.sampling, strict=True)
        self._tokens = [
            END if start + length + 1 == sampling.seed else FILLER
            for start, length, sampling in rows
            if sampling is not None
        ]

    def collect(self) -> list[int]:
        return self._tokens
